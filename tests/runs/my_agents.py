"""The user's file of the trials with agents, tools and fan-out."""

import copy
import json

from hpc_rl.lm.agents.parsers import Hermes, ToolCall
from hpc_rl.lm.rollout.workflows import tools


def note(name, value):
    with open(f"{name}.jsonl", "a") as file:
        file.write(json.dumps(value) + "\n")


def count_letters(text: str) -> int:
    return len(text)


class EveryReplyIsACall(Hermes):
    """A random model writes no JSON."""

    def parse(self, reply, tools):
        return "", [ToolCall("count_letters", {"text": reply})]


async def by_turns(engine, sample):
    """One turn; four with a tool's output between them; or two streamed from the endpoint."""
    if sample.index % 3 == 0:
        return await engine.generate(sample)
    if sample.index % 3 == 1:
        return await tools(engine, sample, max_turns=4)
    from openai import AsyncOpenAI

    async with (
        engine.endpoint() as session,
        AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client,
    ):
        messages = []
        for _ in range(2):
            messages.append({"role": "user", "content": sample.prompt})
            stream = await client.chat.completions.create(
                model="any", messages=messages, stream=True, stop=list("abcdefghijklm")
            )
            pieces = [chunk.choices[0].delta.content or "" async for chunk in stream]
            messages.append({"role": "assistant", "content": "".join(pieces)})
    return session.samples


def in_parts(sample):
    results = sum(message["role"] == "tool" for message in sample.messages)
    note("scored", {"results": results, "routed": sample.routed_experts is not None})
    return {"odd": sample.index % 2, "results": results / 10}


async def fan_out(engine, sample):
    note("called", [sample.group_index, sample.index])
    await engine.generate(sample)
    return [copy.deepcopy(sample) for _ in range(1 + sample.index % 3)]


def chatty_agent(sample, base_url, api_key):
    """It knows nothing of hpc-rl. Its reward is the share of its characters that are ASCII."""
    from openai import OpenAI

    messages, written = [], ""
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for question in (sample.prompt, "More."):
            messages.append({"role": "user", "content": question})
            reply = (
                client.chat.completions.create(model="any", messages=messages).choices[0].message
            )
            messages.append(reply)
            written += reply.content
    return sum(map(str.isascii, written)) / max(len(written), 1)
