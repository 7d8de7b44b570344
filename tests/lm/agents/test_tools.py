"""The `tools` workflow, its parsers, and the tokens that a conversation becomes."""

import shutil

import pytest
from transformers import AutoConfig, AutoTokenizer

from hpc_rl.errors import BadInput
from hpc_rl.lm.agents.tools import Toolbox
from hpc_rl.lm.check.job_checks import check_chat, check_model
from hpc_rl.lm.model.vocabulary import Vocabulary
from hpc_rl.spec.job import DataSettings, Job
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.stats import metrics_of
from tests.lm.agents.conftest import MINE
from tests.lm.engines.models import reference_logprobs

TOOLS = {"workflow": "tools", "tools": [f"{MINE}:add", f"{MINE}:look_up"]}
ADD = '<tool_call>{"name":"add","arguments":{"a":2,"b":3}}</tool_call>'
KNOWS_TOOLS = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>"
    "{% endfor %}<|im_start|>assistant: "
)


def call(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def test_only_the_models_own_words_are_trained_and_the_tools_are_described(bench):
    replica = bench(**TOOLS).script(f"Well. {ADD}", "It is 5.")
    [sample] = replica.samples()
    seen, trained = replica.texts(sample)
    assert trained == f"Well. {ADD}<|im_end|>It is 5.<|im_end|>"
    assert seen.endswith(
        f"2+3?<|im_end|>\n<|im_start|>assistant\nWell. {ADD}<|im_end|>\n"
        "<|im_start|>user\n<tool_response>\n5\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\nIt is 5.<|im_end|>"
    )
    assert '{"name": "add", "description": "The sum."' in seen
    assert (sample.response, sample.status, sample.reward) == ("It is 5.", "completed", 8)
    assert [each["role"] for each in sample.messages] == ["user", "assistant", "tool", "assistant"]
    assert metrics_of(replica.actor.take_stats()) == {"turns": 2, "tool_error_rate": 0}


def test_a_template_that_knows_tools_is_left_to_show_them(bench, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(KNOWS_TOOLS)
    both = ADD + call("look_up", '{"city": "Oslo"}')
    replica = bench(folder, **TOOLS, tool_parser="hermes").script(both, "5")
    assert replica.texts(*replica.samples())[0] == (
        f"[add][look_up]<|im_start|>user: 2+3?<|im_end|><|im_start|>assistant: {both}<|im_end|>"
        '<|im_start|>tool: 5<|im_end|><|im_start|>tool: {"degrees": 3}<|im_end|>'
        "<|im_start|>assistant: 5<|im_end|>"
    )


def test_sampled_ids_that_text_can_not_hold_stay_as_they_were(bench, model):
    async def three_turns(engine, sample):
        conversation = engine.conversation(sample)
        for _ in range(2):
            await conversation.reply()
            conversation.add({"role": "user", "content": "Go on."})
        await conversation.reply()
        return sample

    replica = bench(max_new_tokens=20)
    [sample] = replica.within(three_turns)
    seen, _ = replica.texts(sample)
    assert replica.actor.engine.model.vocabulary.tokenizer.encode(seen) != sample.tokens
    assert seen.count("<|im_end|>\n<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant") == 2
    pairs = zip(reference_logprobs(model, sample), sample.loss_mask, strict=True)
    assert sample.logprobs == pytest.approx([each * trained for each, trained in pairs], abs=2e-4)
    assert sum(sample.loss_mask) == 60


def test_the_model_is_shown_its_mistakes_and_goes_on(bench):
    shown = {
        call("look_up", '{"city": "Rome"}'): "Error: KeyError: 'Rome'",
        call("add", '{"a": "two"}'): "Error: Wrong arguments for add: Expected `int`",
        call("sum", "{}"): "Error: There is no tool sum. Use add, look_up.",
        call("add", "{2, 3}"): "Error: The tool call can't be read",
    }
    replica = bench(**TOOLS)
    for parse_error, error in shown.items():
        [sample] = replica.script(parse_error, "Sorry.").samples()
        assert error in replica.texts(sample)[0]
        assert sample.response == "Sorry."
    assert metrics_of(replica.actor.take_stats())["tool_error_rate"] == 1


def test_the_budget_holds_over_all_turns_with_tool_output_counted(bench):
    [whole] = bench(**TOOLS).script(ADD, "It is 5.").samples()
    [cut] = (
        bench(**TOOLS, max_rollout_tokens=whole.response_length - 4)
        .script(ADD, "It is 5.")
        .samples()
    )
    assert (cut.tokens, cut.response, cut.status) == (whole.tokens[:-4], "It is", "truncated")
    [early] = bench(**TOOLS, max_rollout_tokens=len(ADD) + 5).script(ADD).samples()
    assert (early.loss_mask, early.status) == ([1] * (len(ADD) + 1), "truncated")


def test_a_model_that_never_answers_is_stopped_at_max_turns(bench):
    [sample] = bench(**TOOLS).script(ADD, ADD).samples(max_turns=2)
    assert (sample.status, sum(sample.loss_mask)) == ("truncated", 2 * (len(ADD) + 1))


def test_a_tool_is_described_by_its_signature_and_docstring():
    properties = {"a": {"type": "integer"}, "b": {"type": "integer", "default": 0}}
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    function = {"name": "add", "description": "The sum.", "parameters": parameters}
    assert Toolbox([f"{MINE}:add"]).schemas == [{"type": "function", "function": function}]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["takes_anything"], "words is variadic positional"),
        (["add", "add"], "two functions named add"),
        (["Literal"], "is not a function"),
    ],
)
def test_a_tool_that_a_model_could_not_call_is_refused(names, message):
    with pytest.raises(BadInput, match=message):
        Toolbox([f"{MINE}:{name}" for name in names])


@pytest.mark.parametrize(
    ("settings", "template", "message"),
    [
        ({"routing_replay": True}, None, "needs a mixture of experts"),
        ({"agent": "mine.py:agent"}, None, "has no chat template"),
        (TOOLS, "{{ messages[-1].content }}", "leaves out earlier replies"),
    ],
)
def test_a_model_that_can_not_do_what_is_asked_is_refused(model, settings, template, message):
    job = Job(
        name="a", run_dir="b", data=DataSettings(train="c"), rollout=RolloutSettings(**settings)
    )
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = template
    with pytest.raises(BadInput, match=message):
        check_model(job, AutoConfig.from_pretrained(model))
        check_chat(job, Vocabulary(tokenizer, frozenset()), Toolbox(job.rollout.tools).schemas)


def test_a_model_that_sglang_would_serve_wrongly_is_refused():
    job = Job(
        name="a",
        run_dir="b",
        data=DataSettings(train="c"),
        rollout=RolloutSettings(backend="sglang"),
    )
    check_model(job, AutoConfig.for_model("qwen3_moe"))
    with pytest.raises(BadInput, match="has dense layers"):
        check_model(job, AutoConfig.for_model("qwen3_moe", mlp_only_layers=[0]))


def test_a_call_that_is_only_drafted_in_the_reasoning_is_not_made(bench):
    thinking = f"<think>{call('look_up', '{}')} No: <tool_call> to add.</think>{ADD}"
    [sample] = bench(**TOOLS).script(thinking, "5").samples()
    assert [each["content"] for each in sample.messages if each["role"] == "tool"] == ["5"]


def test_two_calls_in_a_reply_pass_a_template_that_takes_only_one(bench, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    strict = (
        "{% for message in messages if (message.tool_calls or []) | length > 1 %}"
        "{{ raise_exception('One call at a time.') }}{% endfor %}"
    )
    (folder / "chat_template.jinja").write_text(strict + KNOWS_TOOLS)
    [sample] = bench(folder, **TOOLS, tool_parser="hermes").script(ADD + ADD, ADD, "5").samples()
    assert sum(each["role"] == "tool" for each in sample.messages) == 3
