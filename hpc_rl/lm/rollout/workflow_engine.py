"""The `engine` argument of a workflow: the replica's engine, as one rollout sees it."""

import copy
import hashlib
import itertools
import math
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from hpc_rl.lm.agents.chat_format import ChatFormat
from hpc_rl.lm.agents.conversation import Conversation
from hpc_rl.lm.agents.endpoint import Endpoint
from hpc_rl.lm.agents.session import AgentSession
from hpc_rl.lm.agents.tools import Toolbox
from hpc_rl.lm.data.prompts import PromptRenderer
from hpc_rl.lm.data.rows import Row
from hpc_rl.lm.engines.engine import Engine
from hpc_rl.lm.engines.generation import NO_RECORDING, Recording, recording_for, top_k_error
from hpc_rl.lm.envs.environments import Environments
from hpc_rl.lm.model.chat_template import Message, Tools
from hpc_rl.lm.rewards.pool import RewardScorer
from hpc_rl.lm.rewards.scores import as_score
from hpc_rl.lm.rollout.engine_queue import EngineQueue, Ticket
from hpc_rl.lm.rollout.progress import RolloutRecord
from hpc_rl.lm.rollout.workflow_rules import RuleError, require_rewards
from hpc_rl.lm.sample import Sample
from hpc_rl.spec.sections.data import DataSettings
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from hpc_rl.stats import Count, Distribution, Mean, Stats, merge


class GroupSettings(NamedTuple):
    """The settings of one group, which may differ from task to task."""

    workflow: str
    workflow_kwargs: dict[str, Any]
    group_size: int
    sampling: Sampling
    is_eval: bool
    filter: str | None = None
    # If false, a sample that nothing scores keeps None as its reward.
    needs_reward: bool = True
    # The settings of the row's named data set. None stands for the job's `data` section.
    data: DataSettings | None = None

    def for_row(self, row: Row, data: DataSettings) -> "GroupSettings":
        """With the settings of the row's data set. `hpc-rl eval` may use the training sets."""
        sets = (self.is_eval and data.sets("eval")) or data.sets("train")
        if not row.dataset:
            return self
        return self._replace(data=replace(sets[row.dataset].settings, train=None, eval=None))


class WorkflowMetrics:
    """What a replica's workflows have passed to `engine.record`."""

    def __init__(self) -> None:
        self._stats: Stats = {}

    def record(self, name: str, value: float | Count | Mean | Distribution) -> None:
        if not isinstance(value, Count | Mean | Distribution):
            try:
                value = Mean(as_score(value))
            except ValueError:
                rule = f"the metric {name} must be a finite number, not {value!r}"
                raise RuleError(rule) from None
        if type(self._stats.get(name, value)) is not type(value):
            raise RuleError(f"the metric {name} must always be of one kind")
        self._stats = merge([self._stats, {name: value}])

    def take(self) -> Stats:
        """All that has been recorded since the last call."""
        stats, self._stats = self._stats, {}
        return stats


class SharedParts(NamedTuple):
    """What all the rollouts of a replica share."""

    settings: RolloutSettings
    engine: Engine
    queue: EngineQueue
    rewards: RewardScorer
    toolbox: Toolbox
    chat: ChatFormat
    endpoint: Endpoint
    metrics: WorkflowMetrics
    environments: Environments | None


class WorkflowEngine:
    """The `engine` that one rollout's workflow is given. It keeps its token budget and seeds."""

    def __init__(
        self,
        shared: SharedParts,
        group: GroupSettings,
        renderer: PromptRenderer,
        first: Sample,
        seed: str,
        ticket: Ticket,
        task_seed: int,
        record: RolloutRecord | None = None,
    ) -> None:
        """`first` is the sample that the workflow starts from. No other rollout has this `seed`."""
        self.tokenizer = shared.engine.model.vocabulary.tokenizer
        self.toolbox = shared.toolbox
        self.chat = shared.chat
        self.environments = shared.environments
        # The same for all the rollouts of a group. No evaluation has one of training's.
        self.task_seed = task_seed
        self.settings = shared.settings
        self.sampling = group.sampling
        self.is_eval = group.is_eval
        self.group_size = group.group_size
        self.recording = self._recording_for(self.sampling)
        self.tokens_left = self.settings.max_rollout_tokens or math.inf
        # Numbers the rollout's tool calls, over all its conversations.
        self.call_numbers: Iterator[int] = itertools.count()
        self._shared = shared
        self._engine = shared.engine
        self._renderer = renderer
        self._needs_reward = group.needs_reward
        self._first = copy.deepcopy(first)
        self._seed = seed
        self._ticket = ticket
        self._record = record
        self._calls = itertools.count()
        # The prompts that are known to render to each list of tokens.
        self._prompts = {tuple(first.tokens): [self._first.prompt]}

    async def generate(self, sample: Sample, **sampling: Any) -> Sample:
        """Extend the sample's response. Keywords replace the job's `sampling` for this call."""
        settings, seed = self._begin(sample, sampling)
        before = sample.response_length
        recording, priority = self._recording_for(settings), self._ticket.priority
        so_far = self._record.tokens_for(sample.tokens, settings) if self._record else None
        with self._shared.queue.generating(self._ticket):
            await self._engine.generate(sample, settings, seed, recording, priority, so_far)
        self._note_output()
        self.tokens_left -= sample.response_length - before
        return sample

    async def stream(self, sample: Sample, **sampling: Any) -> AsyncGenerator[str, None]:
        """As `generate`, yielding text as it comes. Leaving the loop ends the generation there."""
        settings, seed = self._begin(sample, sampling)
        length = sample.response_length
        recording, priority = self._recording_for(settings), self._ticket.priority
        self._note_output()
        pieces = self._engine.stream(sample, settings, seed, recording, priority)
        with self._shared.queue.generating(self._ticket):
            async with aclosing(pieces):
                async for piece in pieces:
                    self.tokens_left -= sample.response_length - length
                    length = sample.response_length
                    yield piece
                    if sample.response_length != length:
                        raise RuleError("a sample can't be extended while it streams. Break first")
        self.tokens_left -= sample.response_length - length

    def insert(self, sample: Sample, tokens: Sequence[int]) -> None:
        """Append tokens that are not trained, at the expense of the rollout's budget."""
        sample.append_response_tokens(tokens, trainable=False)
        self.tokens_left -= len(tokens)

    def room_for(self, sample: Sample) -> float:
        """The tokens that the rollout's budget and the model's context leave it."""
        return min(self.tokens_left, self._engine.room_after(sample.tokens))

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, with no special tokens but reasoning marks and the job's stop strings."""
        return self._engine.text_of(tokens, self.sampling.stop)

    def conversation(
        self, sample: Sample, messages: Sequence[Message] = (), tools: Tools | None = None
    ) -> Conversation:
        """A chat that starts with these messages, or else with the sample's prompt."""
        if sample.response_length:
            raise RuleError("a conversation must start from a sample with no response")
        if not messages:
            messages = self._renderer.messages(sample.prompt, self._renderer.columns_of(sample))
            if messages[-1]["role"] == "assistant":
                raise RuleError("a conversation begins a new reply, so it can't continue a prefill")
        return Conversation(self, sample, messages, tools or [])

    def opening_with(self, text: str, sample: Sample) -> list[Message]:
        """The system messages of the sample's prompt, and then this text as the user's."""
        return [*self._renderer.system_messages(sample.prompt), {"role": "user", "content": text}]

    def endpoint(self) -> AbstractAsyncContextManager[AgentSession]:
        """An address and a key for an agent's client, whose calls become this rollout's samples."""
        return self._shared.endpoint.session(self, self._first)

    async def score(self, sample: Sample) -> float | None:
        """Give the sample its reward now, unless it has one."""
        await self._shared.rewards.score([sample])
        if self._needs_reward:
            require_rewards([sample])
        return sample.reward

    def record(self, name: str, value: float | Count | Mean | Distribution) -> None:
        """Report a metric. Plain numbers are averaged."""
        self._shared.metrics.record(f"eval/{name}" if self.is_eval else name, value)

    def _note_output(self) -> None:
        if self._record:
            self._record.has_output = True

    def _begin(self, sample: Sample, sampling: dict[str, Any]) -> tuple[Sampling, int]:
        """Make the sample ready to generate. Returns the settings and the seed."""
        if not isinstance(sample, Sample):
            raise RuleError(f"engine.generate takes a Sample, not a {type(sample).__name__}")
        settings = self._settings(sampling)
        self._update_prompt_tokens(sample)
        for name in ("index", "rollout_id", "group_index"):
            if getattr(sample, name) is None:
                setattr(sample, name, getattr(self._first, name))
        call = f"{self._seed}/{next(self._calls)}"
        return settings, int.from_bytes(hashlib.sha256(call.encode()).digest()[:8])

    def _settings(self, changes: dict[str, Any]) -> Sampling:
        try:
            settings = msgspec.convert(msgspec.structs.asdict(self.sampling) | changes, Sampling)
        except msgspec.ValidationError as error:
            known = ", ".join(Sampling.__struct_fields__)
            raise RuleError(f"engine.generate takes {known}. {error}") from None
        if not self.is_eval and (problem := top_k_error(self.settings, settings)):
            raise RuleError(problem)
        budget = min(settings.max_new_tokens, self.tokens_left)
        return msgspec.structs.replace(settings, max_new_tokens=int(budget))

    def _recording_for(self, sampling: Sampling) -> Recording:
        return NO_RECORDING if self.is_eval else recording_for(self.settings, sampling)

    def _update_prompt_tokens(self, sample: Sample) -> None:
        """Render a new or changed prompt. Tokens that the workflow chose itself are left alone."""
        rendered_from = self._prompts.get(tuple(sample.prompt_tokens))
        if sample.tokens and (rendered_from is None or sample.prompt in rendered_from):
            return
        if sample.response_length:
            raise RuleError(
                "a prompt can't change once it has a response. Make a new Sample, or add to "
                "this one with append_response_tokens"
            )
        sample.tokens = self._renderer.tokens(sample.prompt, self._renderer.columns_of(sample))
        self._prompts.setdefault(tuple(sample.tokens), []).append(copy.deepcopy(sample.prompt))
