"""What a served model's replica runs in place of an actor that takes tasks."""

import asyncio
import secrets
from functools import cache
from pathlib import Path

import msgspec

from hpc_rl.lm.data.prompts import PromptRenderer, checked_messages
from hpc_rl.lm.engines.engine import Engine, EnginePlacement, engine_for
from hpc_rl.lm.model.chat_template import ChatTemplate
from hpc_rl.lm.sample import Sample, Status
from hpc_rl.lm.served.client import Call, ChatCall, LogprobsCall, ScoreCall
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.data import DataSettings


class ServedActor:
    """An engine whose weights never change, and the calls that it answers."""

    # Made by `start`.
    _engine: Engine

    def __init__(self, job: Job, model: Path) -> None:
        """`job` is a `served_job`."""
        assert job.data
        self._job = job
        self._model = model
        self._template_options = job.data.chat_template_kwargs
        self._template_for = cache(self._new_template)

    @property
    def device(self) -> str:
        return self._engine.model.device

    async def start(self) -> None:
        placement = EnginePlacement(ports=self._job.cluster.port_range)
        self._engine = await asyncio.to_thread(engine_for, self._job, self._model, placement)
        await self._engine.start()

    async def answer(self, data: bytes) -> bytes:
        call: Call = msgspec.msgpack.decode(data, type=Call)
        if self._engine.model.is_classifier != isinstance(call, ScoreCall):
            raise ValueError(
                "It is a reward model, so call its score()."
                if self._engine.model.is_classifier
                else "score() needs a model for sequence classification. Call its chat()."
            )
        match call:
            case ChatCall():
                return msgspec.msgpack.encode(await self._chat(call))
            case ScoreCall():
                return msgspec.msgpack.encode(await self._engine.classify(self._whole_chat(call)))
            case LogprobsCall(tokens, start):
                return msgspec.msgpack.encode(await self._engine.logprobs(tokens, start))

    async def close(self) -> None:
        if hasattr(self, "_engine"):
            await self._engine.close()

    async def _chat(self, call: ChatCall) -> str:
        vocabulary = self._engine.model.vocabulary
        if vocabulary.tokenizer.chat_template:
            template = self._template_for(msgspec.json.encode(call.template_options))
            given = call.messages
            messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
            tokens = template.encode(template.render_prompt(checked_messages(messages)))
        else:
            tokens = self._plain_tokens(call.messages)
        sample = Sample(tokens=tokens)
        await self._engine.generate(sample, call.sampling, secrets.randbits(63))
        if sample.status == Status.TRUNCATED and sample.reasoning and not sample.answer:
            # An empty verdict would pass for a "no".
            raise ValueError(
                f"It was still reasoning after {sample.response_length} tokens. Raise "
                "max_new_tokens, or turn its reasoning off in chat_template_kwargs."
            )
        return sample.answer

    def _whole_chat(self, call: ScoreCall) -> list[int]:
        if isinstance(call.messages, str):
            # With its special tokens, at which an encoder reads off its score.
            return list(self._engine.model.vocabulary.tokenizer.encode(call.messages))
        template = self._template_for(b"{}")
        messages = checked_messages(call.messages)
        return template.encode(template.render(messages, add_generation_prompt=False))

    def _plain_tokens(self, text: object) -> list[int]:
        if not isinstance(text, str):
            raise ValueError("It has no chat template, so give it a text and not messages.")
        return PromptRenderer(DataSettings(chat=False), self._engine.model.vocabulary).tokens(text)

    def _new_template(self, options: bytes) -> ChatTemplate:
        own = msgspec.json.decode(options)
        return ChatTemplate(self._engine.model.vocabulary, self._template_options | own)
