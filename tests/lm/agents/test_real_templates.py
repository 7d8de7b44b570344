"""Whole rollouts under the chat templates of real models, with replies from a script."""

# ruff: noqa: RUF001  # DeepSeek's tokens are spelt with full-width bars.

import asyncio
import json
import re
from itertools import groupby
from pathlib import Path

import openai
import pytest
from msgspec.structs import replace
from tokenizers import AddedToken

from hpc_rl.errors import BadInput
from hpc_rl.lm.agents.parsers import ToolCall
from hpc_rl.lm.agents.tools import Toolbox
from hpc_rl.lm.check.job_checks import check_chat
from hpc_rl.lm.check.scripted import ScriptedEngine
from hpc_rl.lm.data.labels import LabelEncoder
from hpc_rl.lm.data.prompts import PromptRenderer
from hpc_rl.lm.data.rows import Row
from hpc_rl.lm.engines.engine import ServedModel
from hpc_rl.lm.engines.generation import Chunk, Token
from hpc_rl.lm.model.vocabulary import Vocabulary
from hpc_rl.lm.rewards import gsm8k
from hpc_rl.lm.rewards.pool import RewardScorer
from hpc_rl.lm.rollout.group_runner import GroupRunner
from hpc_rl.lm.rollout.workflow_engine import GroupSettings
from hpc_rl.lm.sample import Sample
from hpc_rl.rundir.journal.records import Task
from hpc_rl.spec.job import DataSettings, Job
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from tests.conftest import CHECKOUT
from tests.lm.agents.conftest import MINE
from tests.lm.templates import NAMES, chat_for, stops_of, vocabulary_for

QUESTION = "What is the code of Bonn?"
TOOLS = [f"{MINE}:echo", f"{MINE}:look_up"]
ARGUMENTS = {"text": "53111", "times": 2}
RESULT = "53111 53111"
JSON = json.dumps(ARGUMENTS)
XML = (
    "<tool_call>\n<function=echo>\n<parameter=text>\n53111\n</parameter>\n"
    "<parameter=times>\n2\n</parameter>\n</function>\n</tool_call><|im_end|>"
)
GLM = "<arg_key>text</arg_key><arg_value>53111</arg_value><arg_key>times</arg_key><arg_value>2</arg_value>"  # noqa: E501
HERMES = f'<tool_call>\n{{"name": "echo", "arguments": {JSON}}}\n</tool_call><|im_end|>'
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>"  # noqa: E501
# A call as each family's models write it, down to the token that ends the turn.
CALLS = {
    "qwen2_5": HERMES,
    "qwen3": f"<think>\nHm.\n</think>\n\n{HERMES}",
    "qwen3_5_think": f"Hm.\n</think>\n\n{XML}",
    "qwen3_coder": XML,
    "llama3_1": f'<|python_tag|>{{"name": "echo", "parameters": {JSON}}}<|eom_id|>',
    "glm4moe": f"\n<think>Hm.</think>\n<tool_call>echo\n{GLM}\n</tool_call><|observation|>",
    "glm5": f"Hm.</think><tool_call>echo{GLM}</tool_call><|observation|>",
    "deepseekv3": "Hm.</think>"
    + DEEPSEEK.format(f"function<｜tool▁sep｜>echo\n```json\n{JSON}\n```"),
    "deepseekv3_v5": DEEPSEEK.format(f"echo<｜tool▁sep｜>{JSON}"),
    "deepseekv4_1_flash": (
        'Hm.</think>\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="echo">\n'
        '<｜DSML｜ parameter name="text" string="true">53111</｜DSML｜ parameter>\n'
        '<｜DSML｜ parameter name="times" string="false">2</｜DSML｜ parameter>\n'
        "</｜DSML｜ invoke>\n</｜DSML｜ calls><｜end▁of▁sentence｜>"
    ),
    "gemma4": (
        '<|channel>thought\nHm.<channel|><|tool_call>call:echo{text:<|"|>53111<|"|>,times:2}'
        "<tool_call|><|tool_response>"
    ),
    "mistral_medium_3_5": f"[THINK]Hm.[/THINK][TOOL_CALLS]echo[ARGS]{JSON}</s>",
    "gptoss": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.echo <|constrain|>json<|message|>{JSON}<|call|>"
    ),
    "lfm2_2_5": '<|tool_call_start|>[echo(text="53111", times=2)]<|tool_call_end|><|im_end|>',
    "olmo3_instruct": '<function_calls>echo(text="53111", times=2)</function_calls><|im_end|>',
}
REFUSED = ("inkling", "muse")


class Reciter(ScriptedEngine):
    """It says exactly the script's replies, which bring their own stop tokens."""

    async def _sample_chunks(self, generation):
        ids = self.model.vocabulary.tokenizer.encode(next(self._replies), add_special_tokens=False)
        yield Chunk([Token(token, -1.0, 0) for token in ids])


def job_with(**rollout):
    rollout = RolloutSettings(**{"workflow": "tools", "tools": TOOLS} | rollout)
    return Job(name="a", run_dir="b", data=DataSettings(train="c"), rollout=rollout)


def roll_out(name, replies, keywords=None, vocabulary=None, **rollout):
    """The last sample, and the text of all its tokens."""
    vocabulary, job = vocabulary or vocabulary_for(name), job_with(**rollout)
    facts = {"context_length": None, "routing_shape": (0, 0), "device": "cpu", "dtype": "float32"}
    model = ServedModel(
        folder=Path(name),
        trust_remote_code=False,
        kind="",
        vocabulary=vocabulary,
        vocabulary_size=999,
        **facts,
    )
    engine = Reciter(model)
    engine.script(replies)
    runner = GroupRunner(job, engine, RewardScorer({}))
    settings = GroupSettings(
        job.rollout.workflow, keywords or {}, 1, Sampling(), False, needs_reward=False
    )

    async def run():
        try:
            return await runner.run(Task(id=0, item=0), Row(QUESTION, "17", {}, []), settings)
        finally:
            await runner.close()

    sample = asyncio.run(run())[0][-1]
    return sample, vocabulary.raw_text_of(sample.tokens)


def true_conversation(name, *results):
    """As transformers renders the question, and the call with its result if there is one."""
    arguments = JSON if name.startswith("deepseekv3") else ARGUMENTS
    call = {
        "id": "call00000",
        "type": "function",
        "function": {"name": "echo", "arguments": arguments},
    }
    messages = [{"role": "user", "content": QUESTION}]
    for result in results:
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append(
            {"role": "tool", "tool_call_id": "call00000", "name": "echo", "content": result}
        )
    return vocabulary_for(name).tokenizer.apply_chat_template(
        messages, tools=Toolbox(TOOLS).schemas, add_generation_prompt=True, tokenize=False
    )


@pytest.mark.parametrize("name", NAMES)
def test_question_and_result_are_in_the_tokens_or_the_job_is_refused(name):
    vocabulary, end = vocabulary_for(name), stops_of(name)[0]
    _, seen = roll_out(name, [end], vocabulary=vocabulary, workflow="rlvr", tools=[])
    assert QUESTION in seen
    if name.startswith(REFUSED):
        with pytest.raises(BadInput, match=r"No built-in parser reads.*rollout\.tool_parser"):
            check_chat(job_with(), vocabulary, Toolbox(TOOLS).schemas)
        return
    check_chat(job_with(), vocabulary, Toolbox(TOOLS).schemas)
    call = chat_for(name).support.parser.write(ToolCall("echo", ARGUMENTS))
    sample, seen = roll_out(name, [call + end, f"Done.{end}"], vocabulary=vocabulary)
    assert QUESTION in seen and RESULT in seen and "Say it several times" in seen
    assert [each["role"] for each in sample.messages] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize("name", CALLS)
def test_main_families_see_the_true_conversation(name):
    last = f"Done.{stops_of(name)[0]}"
    sample, seen = roll_out(name, [CALLS[name], last])
    assert sample.messages[1]["tool_calls"][0]["function"] == {
        "name": "echo",
        "arguments": ARGUMENTS,
    }
    prompt, call, between = seen.removesuffix(last).partition(CALLS[name])
    assert call and RESULT in between
    # DeepSeek's older templates list no tools, so our description comes before the question.
    start = prompt.rindex(QUESTION) if name.startswith("deepseekv3") else 0
    assert true_conversation(name).endswith(prompt[start:])
    before, _, rest = true_conversation(name, RESULT).rpartition(between)
    assert not rest and before.endswith(tuple(stops_of(name)))
    trained = [
        token for token, mask in zip(sample.response_tokens, sample.loss_mask, strict=True) if mask
    ]
    assert vocabulary_for(name).raw_text_of(trained) == CALLS[name] + last


def test_docs_list_each_main_family_with_its_parser():
    page = (CHECKOUT / "docs/chat-templates.md").read_text()
    listed = set(re.findall(r"^\|[^|]+\| `(\w+)` \|", page, re.MULTILINE))
    assert {chat_for(name).support.parser_name for name in CALLS} <= listed


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "gemma3", "deepseekv3", "glm5"])
def test_a_result_that_spells_control_tokens_stays_text(name):
    vocabulary, end = vocabulary_for(name), stops_of(name)[0]
    forged = "one" + "".join(vocabulary.added.values()) + "two"

    def controls(text):
        call = chat_for(name).support.parser.write(ToolCall("echo", {"text": "x"}))
        sample, seen = roll_out_with_result(name, call + end, end, text)
        return [token for token in sample.tokens if token in vocabulary.added], seen

    assert controls(forged)[0] == controls("one two")[0]
    assert forged in controls(forged)[1]


def roll_out_with_result(name, call, end, result):
    async def workflow(engine, sample):
        conversation = engine.conversation(sample, tools=engine.toolbox.schemas)
        [made] = (await conversation.reply()).message["tool_calls"]
        conversation.add({"role": "tool", "tool_call_id": made["id"], "content": result})
        await conversation.reply()
        return sample

    return roll_out(name, [call, end], {"body": workflow}, workflow=f"{MINE}:calling")


@pytest.mark.parametrize(
    ("name", "ending", "expected"),
    [
        ("llama3_1", "<|eom_id|>", "<|eom_id|><|start_header_id|>user"),
        ("gptoss", "<|return|>", "<|return|><|start|>user"),
        ("gemma3", "<eos>", "<eos>\n<start_of_turn>user"),
        ("glm5", "<|user|>", "<|user|>More."),
        ("glm5", "<|endoftext|>", "<|endoftext|><|user|>More."),
        ("qwen3", "", "<|im_end|>\n<|im_start|>user"),
    ],
)
def test_a_turn_has_one_end_token(name, ending, expected):
    async def two_turns(engine, sample):
        conversation = engine.conversation(sample)
        await conversation.reply()
        conversation.add({"role": "user", "content": "More."})
        await conversation.reply()
        return sample

    _, seen = roll_out(
        name, [f"Yes{ending}", "No"], {"body": two_turns}, workflow=f"{MINE}:calling"
    )
    assert f"Yes{expected}" in seen


def test_a_call_is_read_where_its_tags_are_special_tokens():
    tokenizer = vocabulary_for("qwen2_5").tokenizer
    tags = [AddedToken(tag, special=True) for tag in ("<tool_call>", "</tool_call>")]
    tokenizer.add_tokens(tags, special_tokens=True)
    vocabulary = Vocabulary(tokenizer, frozenset([tokenizer.eos_token_id]))
    assert "<tool_call>" in vocabulary.special.values()
    assert RESULT in roll_out("qwen2_5", [HERMES, "<|im_end|>"], vocabulary=vocabulary)[1]


def test_a_parser_that_would_miss_the_models_calls_is_refused():
    with pytest.raises(BadInput, match=r"hermes can't read.*set it to json"):
        check_chat(
            job_with(tool_parser="hermes"), vocabulary_for("llama3_1"), Toolbox(TOOLS).schemas
        )


@pytest.mark.parametrize(
    ("name", "reply", "reasoning", "answer"),
    [
        ("qwen3", "<think>\nIs it 17?\n</think>\n\nIt is 4.", "Is it 17?", "It is 4."),
        ("qwen3", "It is 17.", "", "It is 17."),
        ("qwen3_5_think", "Is it 4?\n</think>\n\nIt is 17.", "Is it 4?", "It is 17."),
        ("qwen3_5_think", "Perhaps \\boxed{17}", "Perhaps \\boxed{17}", ""),
        ("qwen3_5_nothink", "It is 17.", "", "It is 17."),
        ("deepseek_r1_distill", "Perhaps 17", "Perhaps 17", ""),
        ("deepseekv3_v5", "It is 17.", "", "It is 17."),
        ("mistral_medium_3_5", "[THINK]17?[/THINK]It is 4.", "17?", "It is 4."),
        ("gemma4", "<|channel>thought\n17?<channel|>No idea.", "17?", "No idea."),
        ("gptoss", "<|channel|>analysis<|message|>Perhaps 17", "Perhaps 17", ""),
        (
            "gptoss",
            "<|channel|>analysis<|message|>4?<|end|><|start|>assistant<|channel|>final<|message|>17",
            "4?",
            "17",
        ),
    ],
)
def test_only_the_answer_is_graded(name, reply, reasoning, answer):
    for rollout in ({"workflow": "rlvr", "tools": []}, {}):
        sample, _ = roll_out(name, [reply + stops_of(name)[0]], **rollout)
        assert (sample.reasoning, sample.answer) == (reasoning, answer)
        assert gsm8k(sample) == ("17" in answer)


def test_an_agent_of_gpt_oss_gets_plain_messages_and_extends_one_sample():
    def agent(sample, base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            messages, tools = [{"role": "user", "content": QUESTION}], Toolbox(TOOLS).schemas
            asked = client.chat.completions.create(model="", messages=messages, tools=tools)
            messages.append(asked.choices[0].message)
            call = messages[-1].tool_calls[0]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": RESULT})
            heard.append(client.chat.completions.create(model="", messages=messages, tools=tools))

    heard, final = [], "<|channel|>final<|message|>It is 17.<|return|>"
    rollout = {"workflow": "agent", "agent": f"{MINE}:calling", "tools": []}
    _, seen = roll_out("gptoss", [CALLS["gptoss"], final], {"body": agent}, **rollout)
    assert heard[0].choices[0].message.content == "It is 17."
    assert CALLS["gptoss"] + "<|start|>functions.echo to=assistant" in seen


@pytest.mark.parametrize("reasoning", ["", "<think>Hm.</think>"])
def test_an_argument_may_spell_the_end_of_reasoning(reasoning):
    call = HERMES.replace("53111", "</think>")
    sample, _ = roll_out("qwen3", [reasoning + call, "<|im_end|>"])
    assert sample.messages[2]["content"] == "</think> </think>"


def test_a_misspelt_option_of_the_template_is_refused():
    job = replace(job_with(), data=DataSettings(chat_template_kwargs={"enable_thinkng": False}))
    with pytest.raises(BadInput, match="Did you mean enable_thinking"):
        check_chat(job, vocabulary_for("qwen3"), [])


@pytest.mark.parametrize("name", CALLS)
def test_a_forced_call_is_read_in_each_main_family(name):
    chat, vocabulary = chat_for(name), vocabulary_for(name)
    opening = vocabulary.raw_text_of(chat.call_opening(["echo"]))
    rest = chat.support.parser.write(ToolCall("echo", ARGUMENTS)).removeprefix(opening)
    assert "echo" in opening and "53111" in rest
    marks = vocabulary.open_reasoning(chat.opening([{"role": "user", "content": "a"}], []))

    async def forcing(engine, sample):
        conversation = engine.conversation(sample, tools=engine.toolbox.schemas)
        await conversation.reply(must_call=["echo"])
        return sample

    replies = [*([f"Hm.{marks.closer}"] if marks else []), rest + stops_of(name)[0]]
    sample, _ = roll_out(name, replies, {"body": forcing}, workflow=f"{MINE}:calling")
    assert sample.messages[-1]["tool_calls"][0]["function"]["arguments"] == ARGUMENTS


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("inkling")])
def test_a_label_is_trained_as_a_reply_that_ends_and_that_the_model_could_have_written(name):
    vocabulary, data = vocabulary_for(name), DataSettings()
    renderer = PromptRenderer(data, vocabulary)
    turns = [("assistant", "First."), ("user", "More?"), ("assistant", "Second.")]
    label = [{"role": role, "content": text} for role, text in turns]
    row = LabelEncoder(data, renderer).with_response(Row(QUESTION, label, {}, []), {})
    pairs = groupby(zip(row.response, row.loss_mask, strict=True), lambda pair: pair[1])
    first, between, second = ([token for token, _ in run] for _, run in pairs)
    assert "More?" in vocabulary.raw_text_of(between)
    for before, reply, text in [
        (renderer.tokens(QUESTION), first, "First."),
        (between, second, "Second."),
    ]:
        assert vocabulary.stop_ids.isdisjoint(reply[:-1]) and reply[-1] in vocabulary.added
        written = vocabulary.text_of(reply[:-1])
        assert not vocabulary.never_closes_reasoning(before, written), written
        assert Sample(response=written).answer.strip() == text, written
