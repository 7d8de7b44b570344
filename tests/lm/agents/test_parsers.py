"""Each built-in parser, on text."""

import pytest

from hpc_rl.lm.agents.parsers import PARSERS, ToolCall, resolve_parser

SCHEMAS = {
    "zip": {"type": "string"},
    "n": {"type": "integer"},
    "exact": {"type": "boolean"},
    "city": {"type": ["string", "null"]},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "tags": {"type": "array"},
    "grade": {"enum": ["1", "2"]},
    "room": {"$ref": "#/$defs/Room"},
    "options": {"type": "object"},
}
PARAMETERS = {"properties": SCHEMAS, "$defs": {"Room": {"type": "string"}}}
TOOLS = [{"function": {"name": "find", "parameters": PARAMETERS}}]
CALL = ToolCall(
    "find",
    {"zip": '12 "é"\nNone', "n": 3, "exact": False, "city": None, "options": {"a": [1.5, "b"]}},
)


def xml(**texts):
    arguments = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=find>\n{arguments}</function>\n</tool_call>"


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_reads_what_it_writes_and_leaves_prose_alone(name):
    parser = resolve_parser(name)
    assert parser.parse(parser.write(CALL), TOOLS) == ("", [CALL])
    assert parser.parse(parser.write(ToolCall("now", {})), TOOLS)[1] == [ToolCall("now", {})]
    assert parser.parse("Set x to={5}.", TOOLS) == ("Set x to={5}.", [])


@pytest.mark.parametrize("name", PARSERS)
def test_half_a_call_is_a_mistake_and_no_answer(name):
    parser = resolve_parser(name)
    written = parser.write(CALL)
    with pytest.raises(ValueError):
        parser.parse(written[: written.index("exact") + 2], TOOLS)


@pytest.mark.parametrize("name", sorted(PARSERS.keys() - {"json", "gpt_oss"}))
def test_several_calls_are_read_in_order(name):
    parser, calls = resolve_parser(name), [CALL, ToolCall("find", {"n": 4})]
    assert parser.parse("Wait." + "".join(map(parser.write, calls)), TOOLS) == ("Wait.", calls)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("exact", "False", False),
        ("exact", "true", True),
        ("city", "None", None),
        ("city", "null", None),
        ("city", "10115", "10115"),
        ("zip", "None", "None"),
        ("zip", "  007 ", "  007 "),
        ("limit", "None", None),
        ("limit", "5", 5),
        ("tags", "[True, None, 's']", [True, None, "s"]),
        ("grade", "2", "2"),
        ("room", "101", "101"),
        ("n", "three", "three"),
    ],
)
def test_bare_values_are_typed_by_the_schema(key, text, value):
    glm = f"<tool_call>find<arg_key>{key}</arg_key><arg_value>{text}</arg_value></tool_call>"
    for name, reply in (("qwen_xml", xml(**{key: text})), ("glm", glm)):
        found = resolve_parser(name).parse(reply, TOOLS)[1][0].arguments[key]
        assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("which", [0, 1])
def test_an_argument_that_is_not_closed_is_a_mistake(which):
    parts = xml(zip="1", n="2").split("</parameter>")
    reply = parts[0] + "</parameter>" * which + parts[1] + "</parameter>" * (1 - which) + parts[2]
    with pytest.raises(ValueError, match="</parameter> is missing"):
        resolve_parser("qwen_xml").parse(reply, TOOLS)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("mistral", '[TOOL_CALLS][{"name": "find", "arguments": {"n": 3}, "id": "abc"}]'),
        ("mistral", '[TOOL_CALLS]find[CALL_ID]a1B2c3D4e[ARGS]{"n": 3}'),
        ("gpt_oss", ' to=functions.find<|channel|>commentary json<|message|>{"n": 3}'),
        ("hermes", '<tool_call>{"name": "find", "arguments": "{\\"n\\": 3}"}'),
    ],
)
def test_other_spellings_of_a_form_are_read(name, reply):
    assert resolve_parser(name).parse(reply, TOOLS) == ("", [ToolCall("find", {"n": 3})])


def test_a_call_that_gpt_oss_only_speaks_of_is_not_made():
    reply = "<|channel|>analysis<|message|>I could send to=functions.find {}"
    assert resolve_parser("gpt_oss").parse(reply, TOOLS) == (reply, [])


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen_xml", '<tool_call>{"name": "find", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "find", "args": {"n": 3}}</tool_call>'),
    ],
)
def test_a_call_in_another_form_is_a_mistake_and_no_answer(name, reply):
    with pytest.raises(ValueError):
        resolve_parser(name).parse(reply, TOOLS)
