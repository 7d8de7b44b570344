"""A chat whose turns are appended to one sample. What the model wrote is never tokenized again."""

import copy
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol, Self

from hpc_rl.lm.agents.chat_format import ChatFormat, calls_in
from hpc_rl.lm.agents.parsers import ToolCall
from hpc_rl.lm.agents.tool_support import call_as_dict, call_id
from hpc_rl.lm.data.prompts import checked_messages
from hpc_rl.lm.model.chat_template import Message, Tools
from hpc_rl.lm.model.reasoning import ReasoningMarks, answer_start, split_reasoning
from hpc_rl.lm.sample import Sample, SampleError, Status
from hpc_rl.spec.sections.rollout import Sampling

Listener = Callable[[str], Awaitable[None]]


class TokenSource(Protocol):
    """The part of a workflow's `engine` that a conversation uses. See `WorkflowEngine`."""

    chat: ChatFormat
    sampling: Sampling
    call_numbers: Iterator[int]

    async def generate(self, sample: Sample, **sampling: Any) -> Sample: ...

    def stream(self, sample: Sample, **sampling: Any) -> AsyncGenerator[str, None]: ...

    def insert(self, sample: Sample, tokens: Sequence[int]) -> None: ...

    def room_for(self, sample: Sample) -> float: ...


class Reply(NamedTuple):
    """The assistant's turn."""

    message: Message
    # What is wrong with a tool call that could not be read. It stays in the message's content.
    parse_error: str | None = None


class Conversation:
    """A chat of the model's turns and others' messages, appended to one sample."""

    def __init__(
        self, engine: TokenSource, sample: Sample, messages: Sequence[Message], tools: Tools
    ) -> None:
        self.sample = sample
        # The one of the caller's stop strings that ended the last reply.
        self.stop_string: str | None = None
        self._engine = engine
        self._chat = chat = engine.chat
        self._vocabulary = chat.template.vocabulary
        self._tools = tools
        sample.messages = checked_messages(list(messages))
        sample.tokens = chat.opening(sample.messages, tools)

    def add(self, *messages: Message) -> bool:
        """Append untrained messages after a reply. False if they leave no room for another."""
        sample, new = self.sample, checked_messages(list(messages))
        if sample.messages[-1]["role"] != "assistant":
            raise SampleError("Messages are added after a reply. Give add() all of them at once.")
        tokens = self._chat.continuation(sample.messages, new, self._tools, sample.tokens[-1])
        if len(tokens) >= self._engine.room_for(sample):
            sample.status = Status.TRUNCATED
            return False
        self._engine.insert(sample, tokens)
        sample.messages = [*sample.messages, *new]
        return True

    async def reply(
        self,
        stop: Sequence[str] | str = (),
        listener: Listener | None = None,
        max_calls: int | None = None,
        must_call: Sequence[str] = (),
        **sampling: Any,
    ) -> Reply:
        """Sample the assistant's turn, which becomes the sample's `response`, less any `stop`.

        With `must_call`, the start of a call to one of those tools is written for the model.
        """
        sample, start = self.sample, len(self.sample.tokens)
        stop = [stop] if isinstance(stop, str) else stop
        sampling["stop"] = [*self._engine.sampling.stop, *stop]
        if must_call:
            await self._generate_call(must_call, sampling)
        elif listener and not self._vocabulary.has_special_reasoning:
            await self._stream(stop, listener, sampling)
        else:
            await self._engine.generate(sample, **sampling)
        tokens, shown = sample.tokens[start:], self._vocabulary.ids_in("".join(sampling["stop"]))
        whole = self._vocabulary.text_of(tokens, shown)
        sample.response = _cut_at_stop(stop, whole)
        sample.only_reasoning = self._vocabulary.never_closes_reasoning(
            sample.tokens[:start], sample.response
        )
        stops = (each for each in stop if whole.startswith(each, len(sample.response)))
        self.stop_string = next(stops, None)
        reply = Reply(self._message(sample.response))
        if self._tools and max_calls != 0 and sample.status == Status.COMPLETED:
            text = self._vocabulary.text_of(tokens, shown | self._chat.support.call_tokens)
            opened = self._vocabulary.open_reasoning(sample.tokens[:start])
            reply = self._with_calls(_cut_at_stop(stop, text), opened, max_calls) or reply
        sample.messages = [*sample.messages, reply.message]
        return reply

    def is_prefix_of(self, messages: Sequence[Message], tools: Tools) -> bool:
        """Whether `messages` begin with this whole conversation, and have more."""
        own = self.sample.messages
        if tools != self._tools or len(messages) <= len(own):
            return False
        return all(_comparable(a) == _comparable(b) for a, b in zip(own, messages, strict=False))

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked.sample = copy.copy(self.sample)
        return forked

    async def _generate_call(self, names: Sequence[str], sampling: dict[str, Any]) -> None:
        """The written start is not trained. Reasoning that the prompt has opened comes first."""
        sample, engine = self.sample, self._engine
        if marks := self._vocabulary.open_reasoning(sample.tokens):
            await engine.generate(sample, **sampling | {"stop": [marks.closer]})
            if self._vocabulary.open_reasoning(sample.tokens):
                return
        opening = self._chat.call_opening(names)
        if len(opening) < engine.room_for(sample):
            engine.insert(sample, opening)
        await engine.generate(sample, **sampling)

    async def _stream(
        self, stop: Sequence[str], listener: Listener, sampling: dict[str, Any]
    ) -> None:
        # Hold back text that may turn out to begin a stop string.
        held, unsure = "", max(map(len, stop), default=1) - 1
        self.sample.response = ""
        async with aclosing(self._engine.stream(self.sample, **sampling)) as pieces:
            async for piece in pieces:
                held += piece
                if (sure := len(held) - unsure) > 0 and _cut_at_stop(stop, held) == held:
                    await listener(held[:sure])
                    held = held[sure:]
        if rest := _cut_at_stop(stop, held):
            await listener(rest)

    def _message(self, text: str) -> Message:
        """The assistant's message. Reasoning between special tokens gets a field of its own."""
        if not self._vocabulary.has_special_reasoning:
            return {"role": "assistant", "content": text}
        reasoning, answer = (text, "") if self.sample.only_reasoning else split_reasoning(text)
        apart = {"reasoning_content": reasoning} if reasoning else {}
        return {"role": "assistant", "content": answer, **apart}

    def _with_calls(
        self, text: str, opened: ReasoningMarks | None, limit: int | None
    ) -> Reply | None:
        # A call that the model only drafts while it reasons is not made.
        start = answer_start(text, opened)
        try:
            prose, calls = self._chat.support.parser.parse(text[start:], self._tools)
        except (ValueError, RecursionError) as error:
            parse_error = f"The tool call can't be read: {str(error).splitlines()[0].rstrip('.')}."
            return Reply(self._message(self.sample.response), parse_error)
        if not calls:
            return None
        listed = [call_as_dict(ToolCall(*call), self._new_id()) for call in calls[:limit]]
        return Reply(self._message((text[:start] + prose).strip()) | {"tool_calls": listed})

    def _new_id(self) -> str:
        """A call id that neither the rollout nor the messages that it began with have used."""
        calls = (call for each in self.sample.messages for call in each.get("tool_calls") or [])
        taken = {call.get("id") for call in calls}
        return next(each for each in map(call_id, self._engine.call_numbers) if each not in taken)


def _cut_at_stop(stop: Sequence[str], text: str) -> str:
    return text[: min((at for each in stop if (at := text.find(each)) >= 0), default=len(text))]


def _comparable(message: Message) -> tuple[object, ...]:
    """What to compare of a message: agents change fields and trim text when they send it back."""
    return message["role"], (message.get("content") or "").strip(), calls_in(message)
