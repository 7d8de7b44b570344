"""The `engine` that a workflow is given: the replica's engine, as one rollout sees it."""

import copy
import hashlib
import itertools
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from typing import TYPE_CHECKING, Any

import msgspec

from hpc_rl.lm.agents.conversation import Conversation
from hpc_rl.lm.agents.endpoint import AgentSession
from hpc_rl.lm.engines.generation import NO_RECORDING, Recording, recording_for, top_k_error
from hpc_rl.lm.model.chat_template import Message, Tools
from hpc_rl.lm.rollout.workflow_rules import WorkflowRuleError
from hpc_rl.lm.sample import Sample
from hpc_rl.spec.sections.rollout import Sampling
from hpc_rl.stats import Count, Distribution, Mean

if TYPE_CHECKING:
    from hpc_rl.lm.rollout.group_runner import GroupSettings
    from hpc_rl.lm.rollout.workshop import Workshop


class WorkflowEngine:
    """What a workflow generates with. It keeps the rollout's token budget and random numbers."""

    def __init__(
        self, shop: "Workshop", recipe: "GroupSettings", first: Sample, stream: str
    ) -> None:
        """`stream` names the rollout's random numbers. No other rollout of the run has it."""
        self.tokenizer = shop.engine.model.tokenizer
        self.toolbox = shop.toolbox
        self.chat = shop.chat
        self.settings = shop.settings
        self.sampling = recipe.sampling
        self.is_eval = recipe.is_eval
        self.group_size = recipe.group_size
        self.replay = self._replay_for(self.sampling)
        self.tokens_left = self.settings.max_rollout_tokens or math.inf
        # Numbers the rollout's tool calls, over all its conversations.
        self.call_numbers = itertools.count()
        self._shop = shop
        self._data = recipe.data
        self._needs_reward = recipe.needs_reward
        self._first = copy.deepcopy(first)
        self._stream = stream
        self._calls = itertools.count()
        # The prompts that are known to render to each list of tokens.
        self._prompts = {tuple(first.tokens): [self._first.prompt]}

    async def generate(self, sample: Sample, **sampling: Any) -> Sample:
        """Extend the sample's response. Keywords replace the job's `sampling` for this call."""
        settings, seed = self._begin(sample, sampling)
        before = sample.response_length
        await self._shop.engine.generate(sample, settings, seed, self._replay_for(settings))
        self.tokens_left -= sample.response_length - before
        return sample

    async def stream(self, sample: Sample, **sampling: Any) -> AsyncGenerator[str, None]:
        """As `generate`, yielding text as it comes. Leaving the loop ends the generation there."""
        settings, seed = self._begin(sample, sampling)
        length = sample.response_length
        pieces = self._shop.engine.stream(sample, settings, seed, self._replay_for(settings))
        async with aclosing(pieces):
            async for piece in pieces:
                self.tokens_left -= sample.response_length - length
                length = sample.response_length
                yield piece
                if sample.response_length != length:
                    raise WorkflowRuleError(
                        "a sample can't be extended while it streams. Break first"
                    )
        self.tokens_left -= sample.response_length - length

    def insert(self, sample: Sample, tokens: Sequence[int]) -> None:
        """Append tokens that are not trained, at the expense of the rollout's budget."""
        sample.append_response_tokens(tokens, trainable=False)
        self.tokens_left -= len(tokens)

    def room_for(self, sample: Sample) -> float:
        """The tokens that the rollout's budget and the model's context leave it."""
        return min(self.tokens_left, self._shop.engine.room_after(sample.tokens))

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens, other than marks around reasoning and the job's stop strings."""
        return self._shop.engine.text_of(tokens, self.sampling.stop)

    def conversation(
        self, sample: Sample, messages: Sequence[Message] = (), tools: Tools | None = None
    ) -> Conversation:
        """A chat that starts with these messages, or else with the sample's prompt."""
        if sample.response_length:
            raise WorkflowRuleError("a conversation must start from a sample with no response")
        messages = messages or self._shop.messages_of(sample, self._data)
        return Conversation(self, sample, messages, tools or [])

    def endpoint(self) -> AbstractAsyncContextManager[AgentSession]:
        """An address and a key for OpenAI's API, at which calls become samples of this rollout."""
        return self._shop.endpoint.session(self, self._first)

    async def score(self, sample: Sample) -> float | None:
        """Give the sample its reward now, unless it has one."""
        await self._shop.score([sample], self._needs_reward)
        return sample.reward

    def record(self, name: str, value: float | Count | Mean | Distribution) -> None:
        """Report a figure. Plain numbers are averaged."""
        self._shop.record(f"eval/{name}" if self.is_eval else name, value)

    def _begin(self, sample: Sample, sampling: dict[str, Any]) -> tuple[Sampling, int]:
        """Make the sample ready to generate. Returns the settings and the seed."""
        if not isinstance(sample, Sample):
            raise WorkflowRuleError(
                f"engine.generate takes a Sample, not a {type(sample).__name__}"
            )
        settings = self._settings(sampling)
        self._update_prompt_tokens(sample)
        for name in ("index", "rollout_id", "group_index"):
            if getattr(sample, name) is None:
                setattr(sample, name, getattr(self._first, name))
        call = f"{self._stream}/{next(self._calls)}"
        return settings, int.from_bytes(hashlib.sha256(call.encode()).digest()[:8])

    def _settings(self, changes: dict[str, Any]) -> Sampling:
        try:
            settings = msgspec.convert(msgspec.structs.asdict(self.sampling) | changes, Sampling)
        except msgspec.ValidationError as error:
            known = ", ".join(Sampling.__struct_fields__)
            raise WorkflowRuleError(f"engine.generate takes {known}. {error}") from None
        if not self.is_eval and (fault := top_k_error(self.settings, settings)):
            raise WorkflowRuleError(fault)
        budget = min(settings.max_new_tokens, self.tokens_left)
        return msgspec.structs.replace(settings, max_new_tokens=int(budget))

    def _replay_for(self, sampling: Sampling) -> Recording:
        return NO_RECORDING if self.is_eval else recording_for(self.settings, sampling)

    def _update_prompt_tokens(self, sample: Sample) -> None:
        """Render a new or changed prompt. Tokens that the workflow chose itself are left alone."""
        rendered_from = self._prompts.get(tuple(sample.prompt_tokens))
        if sample.tokens and (rendered_from is None or sample.prompt in rendered_from):
            return
        if sample.response_length:
            raise WorkflowRuleError(
                "a prompt can't change once it has a response. Make a new Sample, or add to "
                "this one with append_response_tokens"
            )
        sample.tokens = self._shop.tokens_of(sample, self._data)
        self._prompts.setdefault(tuple(sample.tokens), []).append(copy.deepcopy(sample.prompt))
