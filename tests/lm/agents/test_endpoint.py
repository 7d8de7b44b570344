"""The endpoint, as the real `openai` client sees it."""

import asyncio
import os
import select
import socket
import sys
import threading

import openai
import pytest

from hpc_rl.rollout.actor import ActorBroken, ContractError
from tests.lm.agents.conftest import MINE
from tests.lm.engines.models import reference_logprobs

AGENT = {"workflow": "agent", "agent": f"{MINE}:calling"}
QUESTION, MORE = ({"role": "user", "content": text} for text in ("2+3?", "Go on."))
ADD = '<tool_call>{"name":"add","arguments":{"b":3,"a":2}}</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def using_client(body):
    """A sync agent that hands `body` its client's function for a completion."""

    def agent(sample, base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            return body(
                lambda *messages, **options: client.chat.completions.create(
                    model="any", messages=messages, **options
                )
            )

    return agent


def said(completion):
    return completion.choices[0].message


def test_calls_that_extend_a_conversation_are_one_sample_of_the_very_ids(bench, model):
    def body(ask):
        messages = [QUESTION]
        for _ in range(3):
            answers.append(ask(*messages, temperature=0, max_tokens=12))
            messages += [said(answers[-1]), MORE]

    answers = []
    [sample] = bench(**AGENT).within(using_client(body))
    pairs = zip(reference_logprobs(model, sample), sample.loss_mask, strict=True)
    assert sample.logprobs == pytest.approx([each * trained for each, trained in pairs], abs=2e-4)
    assert (sum(sample.loss_mask), sample.rollout_id, sample.group_index) == (36, 5, 5)
    assert any("\N{REPLACEMENT CHARACTER}" in said(each).content for each in answers[:2])
    assert (sample.response, sample.label) == (said(answers[-1]).content, "5")
    assert answers[-1].usage.total_tokens == len(sample.tokens)
    assert answers[-1].choices[0].finish_reason == "length"


def test_other_calls_are_siblings_that_share_the_outcomes_reward(bench):
    def body(ask):
        first = said(ask(QUESTION))
        ask(MORE)
        ask(QUESTION, {"role": "assistant", "content": "edited"}, MORE)
        ask(QUESTION, first, MORE)

    replica = bench(**AGENT).script("a", "b", "c", "the end")
    samples = replica.within(using_client(body))
    trained = [replica.texts(sample)[1].replace("<|im_end|>", ".") for sample in samples]
    assert trained == ["b.", "c.", "a.the end."]
    assert {(sample.rollout_id, sample.reward) for sample in samples} == {(5, len("the end"))}


def test_several_choices_are_siblings_and_any_can_be_continued(bench):
    def body(ask):
        ask(QUESTION, ask(QUESTION, n=2).choices[1].message, MORE)

    replica = bench(**AGENT).script("a", "b", "c")
    trained = [replica.texts(sample)[1] for sample in replica.within(using_client(body))]
    assert trained == ["a<|im_end|>", "b<|im_end|>c<|im_end|>"]


@pytest.mark.parametrize("streamed", [False, True])
def test_an_async_agent_calls_a_tool_within_one_sample(bench, streamed):
    async def agent(sample, base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

            async def ask(*messages):
                options = {"model": "any", "messages": messages, "tools": TOOLS}
                if not streamed:
                    return (await client.chat.completions.create(**options)).choices[0]
                async with client.chat.completions.stream(**options) as stream:
                    return (await stream.get_final_completion()).choices[0]

            choice = await ask(QUESTION)
            [call] = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            assert (call.function.name, call.function.arguments) == ("add", '{"b": 3, "a": 2}')
            result = {"role": "tool", "tool_call_id": call.id, "content": "5"}
            return "Final: " + (await ask(QUESTION, choice.message, result)).message.content

    replica = bench(**AGENT).script(ADD, "five")
    [sample] = replica.within(agent)
    seen, trained = replica.texts(sample)
    assert trained == f"{ADD}<|im_end|>five<|im_end|>"
    assert "<tool_response>\n5\n</tool_response>" in seen
    assert sample.response == "Final: five"


def test_a_stream_comes_in_pieces_and_never_shows_a_stop_string(bench):
    def body(ask):
        options = {"stream": True, "stream_options": {"include_usage": True}}
        chunks.extend(ask(QUESTION, stop=["STOP"], **options))

    chunks, replica = [], bench(**AGENT).script("café STO STOP never")
    [sample] = replica.within(using_client(body))
    *pieces, end, usage = chunks
    assert len(pieces) > 3
    assert "".join(each.choices[0].delta.content for each in pieces) == "café STO "
    assert (end.choices[0].finish_reason, usage.usage.completion_tokens) == ("stop", 14)
    assert replica.texts(sample)[1] == "café STO STOP"


def test_what_an_agent_heard_before_it_hung_up_is_kept(bench):
    def body(ask):
        with ask(QUESTION, stream=True) as stream:
            heard.append(next(stream).choices[0].delta.content)

    heard = []
    [sample] = bench(**AGENT, max_new_tokens=900).within(using_client(body))
    assert sample.response.startswith(heard[0])
    assert sample.response_length < 900


@pytest.mark.parametrize("version", [0, 10])
def test_the_first_completion_carries_the_engines_version(bench, version):
    replica = bench(**AGENT, max_new_tokens=2)
    if version:
        replica.run(replica.actor.engine.set_version(version))
    [sample] = replica.within(using_client(lambda ask: ask(QUESTION).system_fingerprint))
    assert (sample.versions, sample.response) == ([version] * 2, f"version-{version}")


def test_each_rollout_has_a_thread_and_a_key_of_its_own_that_ends_with_it(bench):
    def agent(sample, base_url, api_key):
        keys[api_key] = base_url
        everyone.wait(60)
        question = {"role": "user", "content": str(sample.rollout_id)}
        return using_client(lambda ask: ask(question) and None)(sample, base_url, api_key)

    def refused(api_key, base_url):
        with pytest.raises(openai.AuthenticationError):
            using_client(lambda ask: ask(QUESTION))(None, base_url, api_key)

    # More than the threads that asyncio lends on a small machine.
    keys, everyone = {}, threading.Barrier(12)
    replica = bench(**AGENT, group_size=12, max_new_tokens=1)
    samples = replica.within(agent)
    assert [sample.messages[0]["content"] for sample in samples] == list(map(str, range(60, 72)))
    assert len(keys) == 12
    replica.run(asyncio.to_thread(refused, *keys.popitem()))


def test_a_request_that_can_not_be_trained_on_is_refused_with_the_reason(bench):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}

    def body(ask):
        with pytest.raises(openai.BadRequestError, match=r"response_format.* not supported"):
            ask(QUESTION, response_format={"type": "json_object"})
        with pytest.raises(openai.BadRequestError, match=r"text messages.*messages\[0\]"):
            ask(picture)
        with pytest.raises(openai.BadRequestError, match="no room for a reply"):
            ask({"role": "user", "content": "long " * 300}, stream=True)
        ask(QUESTION)

    assert len(bench(**AGENT, max_new_tokens=1).within(using_client(body))) == 1


def test_an_agent_that_runs_out_of_budget_is_scored_as_far_as_it_got(bench):
    def body(ask):
        while True:
            ask(QUESTION)

    samples = bench(**AGENT, max_new_tokens=4, max_rollout_tokens=10).within(using_client(body))
    assert [sample.response_length for sample in samples] == [4, 4, 2]


def test_an_agent_may_return_its_reward(bench):
    body = using_client(lambda ask: ask(QUESTION) and {"right": 1, "polite": 0.5})
    [sample] = bench(**AGENT, max_new_tokens=1, reward=None).within(body)
    assert (sample.reward, sample.reward_parts) == (1.5, {"right": 1, "polite": 0.5})


@pytest.mark.parametrize(
    ("body", "rule"),
    [(lambda ask: "5", "must call the base_url"), (lambda ask: ask(QUESTION), "must return its")],
)
def test_an_agents_mistake_names_it_and_the_task(bench, body, rule):
    with pytest.raises(ContractError, match=f"on task 5 .*mine.py:calling {rule}"):
        bench(**AGENT, max_new_tokens=1).within(using_client(body))


def test_an_agent_can_not_hide_a_dead_engine(bench):
    def body(ask):
        with pytest.raises(openai.InternalServerError):
            ask(QUESTION)

    replica = bench(**AGENT)
    replica.actor.engine._decoder.network.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ActorBroken):
        replica.within(using_client(body))


PROGRAM = """
import openai
client = openai.OpenAI(timeout=20, max_retries=0)
[model] = client.models.list()
client.chat.completions.create(model=model.id, messages=[{"role": "user", "content": "Hi"}])
"""


def test_a_whole_program_finds_the_endpoint_in_its_environment_past_a_proxy(bench, monkeypatch):
    async def workflow(engine, sample):
        async with engine.endpoint() as session:
            environment = os.environ | session.environment
            child = await asyncio.create_subprocess_exec(
                sys.executable, "-c", PROGRAM, env=environment
            )
            assert await child.wait() == 0
        return session.samples

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "")
        [sample] = bench(max_new_tokens=3).within(workflow)
        assert select.select([proxy], [], [], 0)[0] == []
    assert (sample.messages[0]["content"], sample.response_length) == ("Hi", 3)


def test_call_ids_are_unique_in_a_rollout_whose_history_is_trimmed(bench):
    def body(ask):
        for _ in range(3):
            ids.extend(call.id for call in said(ask(QUESTION, tools=TOOLS)).tool_calls)

    ids = []
    bench(**AGENT).script(ADD + ADD, ADD, ADD).within(using_client(body))
    assert len(set(ids)) == len(ids) == 4


def test_an_agent_that_asks_for_one_call_at_a_time_gets_one(bench):
    def body(ask):
        first = said(ask(QUESTION, tools=TOOLS, parallel_tool_calls=False))
        [call] = first.tool_calls
        ask(QUESTION, first, {"role": "tool", "tool_call_id": call.id, "content": "5"}, tools=TOOLS)

    [sample] = bench(**AGENT).script(ADD + ADD, "5").within(using_client(body))
    assert [each["role"] for each in sample.messages] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize(
    "option",
    [
        {"continue_final_message": True},
        {"add_generation_prompt": False},
        {"chat_template_kwargs": {"add_generation_prompt": False}},
        {"repetition_penalty": 1.1},
        {"guided_choice": ["a"]},
        {"stop_token_ids": [5]},
    ],
)
def test_an_option_that_would_change_the_reply_is_refused(bench, option):
    def body(ask):
        with pytest.raises(openai.BadRequestError, match=r"[Ll]eave it out"):
            ask(QUESTION, extra_body=option)
        # This template has no use for it, so it changes nothing.
        ask(QUESTION, extra_body={"chat_template_kwargs": {"enable_thinking": False}})

    bench(**AGENT).script("5").within(using_client(body))
