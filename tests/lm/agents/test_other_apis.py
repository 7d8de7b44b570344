"""/v1/responses, /v1/messages and a forced call, as real clients and the Agents SDK see them."""

import agents
import anthropic
import openai
import pytest

from tests.lm.agents.test_endpoint import ADD, AGENT, QUESTION, TOOLS, said, using_client

SCHEMA = {"type": "object"}
ROLES = ["system", "user", "assistant", "tool", "assistant"]


def calculator(**settings):
    @agents.function_tool
    def add(a: int, b: int) -> int:
        return a + b

    settings = agents.ModelSettings(**settings)
    return agents.Agent(name="a", instructions="Add.", tools=[add], model_settings=settings)


@pytest.mark.parametrize("streams", [False, True])
def test_an_agents_sdk_run_is_one_sample(bench, streams):
    async def agent(sample, base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            if not streams:
                return (
                    await agents.Runner.run(calculator(), "2+3?", run_config=config)
                ).final_output
            result = agents.Runner.run_streamed(calculator(), "2+3?", run_config=config)
            assert [event async for event in result.stream_events()]
            return result.final_output

    replica = bench(**AGENT).script(f"Hm. {ADD}", "It is 5.")
    [sample] = replica.within(agent)
    assert [each["role"] for each in sample.messages] == ROLES
    assert (sample.messages[3]["content"], sample.response) == ("5", "It is 5.")
    assert replica.texts(sample)[1].replace("<|im_end|>", "|") == f"Hm. {ADD}|It is 5.|"


def test_responses_stream_text_continue_by_id_and_refuse_what_cannot_be_trained(bench):
    def agent(sample, base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            with client.responses.stream(model="any", input="2+3?") as stream:
                pieces = [
                    each.delta for each in stream if each.type == "response.output_text.delta"
                ]
                first = stream.get_final_response()
            assert pieces == list("five") and first.output_text == "five"
            second = client.responses.create(
                model="any", input="Sure?", previous_response_id=first.id, max_output_tokens=2
            )
            assert (second.output_text, second.usage.output_tokens) == ("Ye", 2)
            assert second.incomplete_details.reason == "max_output_tokens"
            for wrong in (
                {"text": {"format": {"type": "json_object"}}},
                {"tools": [{"type": "web_search"}]},
                {"tool_choice": "required"},
                {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            ):
                with pytest.raises(openai.BadRequestError):
                    client.responses.create(**{"model": "any", "input": "a"} | wrong)

    [sample] = bench(**AGENT).script("five", "Yes").within(agent)
    assert [each["content"] for each in sample.messages] == ["2+3?", "five", "Sure?", "Ye"]


@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_client_holds_a_chat_with_tools(bench, streams):
    def agent(sample, base_url, api_key):
        def ask(**options):
            options |= {"model": "any", "max_tokens": 99, "system": "Add.", "messages": messages}
            if not streams:
                return client.messages.create(**options)
            with client.messages.stream(**options) as stream:
                return stream.get_final_message()

        messages, tools = [QUESTION], [{"name": "add", "input_schema": SCHEMA}]
        with anthropic.Anthropic(base_url=base_url, api_key=api_key) as client:
            first = ask(tools=tools)
            text, call = first.content
            assert (first.stop_reason, text.text, call.input) == (
                "tool_use",
                "Hm.",
                {"a": 2, "b": 3},
            )
            result = {"type": "tool_result", "tool_use_id": call.id, "content": "5"}
            messages += [{"role": "assistant", "content": first.content}]
            messages += [{"role": "user", "content": [result]}]
            last = ask(tools=tools, tool_choice={"type": "none"}, stop_sequences=[" Bye"])
            assert (last.stop_reason, last.stop_sequence) == ("stop_sequence", " Bye")
            assert last.usage.output_tokens == len("It is 5. Bye")
            messages.append({"role": "assistant", "content": "A prefill"})
            with pytest.raises(anthropic.BadRequestError, match="prefilled"):
                ask()
        with anthropic.Anthropic(base_url=base_url, api_key="wrong") as client:  # noqa: SIM117
            with pytest.raises(anthropic.AuthenticationError):
                ask()
        return last.content[0].text

    [sample] = bench(**AGENT).script(f"Hm. {ADD}", "It is 5. Bye now").within(agent)
    assert ([each["role"] for each in sample.messages], sample.response) == (ROLES, "It is 5.")


OTHER = [{"type": "function", "function": {"name": "sub", "parameters": SCHEMA}}]


@pytest.mark.parametrize(
    ("choice", "written"),
    [
        ("required", 'add", "arguments": {"a": 2}}</tool_call>'),
        ({"type": "function", "function": {"name": "add"}}, '"a": 2}}</tool_call>'),
    ],
)
def test_a_forced_call_is_begun_for_the_model_and_only_its_own_part_is_trained(
    bench, choice, written
):
    def body(ask):
        answer = ask(QUESTION, tools=TOOLS + OTHER, tool_choice=choice)
        [call] = said(answer).tool_calls
        assert (call.function.name, call.function.arguments) == ("add", '{"a": 2}')
        assert answer.system_fingerprint == "version-0"
        result = {"role": "tool", "tool_call_id": call.id, "content": "2"}
        ask(QUESTION, said(answer), result, tools=TOOLS + OTHER)
        with pytest.raises(openai.BadRequestError, match="not in tools"):
            ask(QUESTION, tool_choice=choice)

    replica = bench(**AGENT).script(written, "2")
    [sample] = replica.within(using_client(body))
    seen, trained = replica.texts(sample)
    assert trained == f"{written}<|im_end|>2<|im_end|>"
    assert 'assistant\n<tool_call>\n{"name": "add", "arguments": {"a": 2}}</tool_call>' in seen


def test_a_model_that_calls_an_unknown_tool_is_scored_and_not_tried_again(bench):
    async def agent(sample, base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            await agents.Runner.run(calculator(), "2+3?", run_config=config)

    [sample] = bench(**AGENT).script(ADD.replace("add", "sum")).within(agent)
    assert sample.status == "truncated" and sample.reward is not None
