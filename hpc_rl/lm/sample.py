"""`Sample`, a prompt with the tokens that were sampled for it, and the encoding of a group."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from itertools import groupby
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from hpc_rl.lm.model.reasoning import split_reasoning

# The version of a token that no weights made, such as a tool's output.
NO_VERSION = -1
# The name in `Sample.token_data` under which a job with a teacher keeps its log-probabilities.
TEACHER_LOGPROBS = "teacher_logprobs"

_ARRAYS = {
    "tokens": "<i4",
    "loss_mask": "u1",
    "logprobs": "<f4",
    "versions": "<i4",
    "temperatures": "<f4",
}
_RECORDED_ARRAYS = ("kept_ids", "kept_offsets", "routed_experts")
_MAX_DEPTH = 32


class SampleError(ValueError):
    """Data added to a sample that does not fit it. In a workflow, that breaks a rule."""


class Status(StrEnum):
    """How a sample's last generation ended."""

    PENDING = "pending"
    COMPLETED = "completed"
    TRUNCATED = "truncated"
    ABORTED = "aborted"


_STATUS_AFTER = {"stop": Status.COMPLETED, "length": Status.TRUNCATED, "abort": Status.ABORTED}


@dataclass(kw_only=True, slots=True, eq=False)
class Sample:
    """A prompt, its response, and all that the trainer needs to know about how it was sampled."""

    # The row's values as given: text or chat messages, its answer, and its other columns.
    prompt: Any = ""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)

    # Text for rewards and for people. Training uses only the tokens.
    response: str = ""
    # The prompt opened the reasoning and the response never closed it, which its text can't show.
    only_reasoning: bool = False
    # The whole conversation, if the sample was made turn by turn.
    messages: list[dict[str, Any]] = field(default_factory=list)
    reward: float | None = None
    # Named parts of the reward, which are only reported.
    reward_parts: dict[str, float] = field(default_factory=dict)
    # What the reward returned besides numbers, such as the answer that it found.
    reward_notes: dict[str, Any] = field(default_factory=dict)
    # What `add_reward` was given, each with the response's length then. `reward` includes them.
    turn_rewards: list[tuple[int, float]] = field(default_factory=list)
    status: Status = Status.PENDING
    # It counts towards its group's advantages, but none of its tokens is trained.
    removed: bool = False

    # The prompt, then the response.
    tokens: list[int] = field(default_factory=list)
    response_length: int = 0
    # One entry for each token of the response.
    loss_mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    # The temperature of each log-probability. Where it is 0, the trainer uses the job's.
    temperatures: list[float] = field(default_factory=list)
    # By name, more numbers for each token of the response. A loss gets them as `actions.data`.
    token_data: dict[str, list[float]] = field(default_factory=dict)

    # The ids that top-k, top-p and min-p kept at each token of the response, as int32: those of
    # token n are `kept_ids[kept_offsets[n] : kept_offsets[n + 1]]`. Unless that set is empty, the
    # token's log-probability is normalised over it.
    kept_ids: np.ndarray | None = None
    kept_offsets: np.ndarray | None = None
    # The recorded routing, as int32: [tokens - 1, layers, experts a token].
    routed_experts: np.ndarray | None = None

    # `index` counts the run's rollouts. Siblings share a `rollout_id`, a task a `group_index`.
    index: int | None = None
    rollout_id: int | None = None
    group_index: int | None = None

    def __post_init__(self) -> None:
        # A stream extends these in place, so a copy that is made meanwhile must have its own.
        for name in _ARRAYS:
            setattr(self, name, list(getattr(self, name)))
        self.token_data = dict(self.token_data)

    def __copy__(self) -> Self:
        return replace(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sample):
            return NotImplemented
        return all(
            (np.array_equal if item.name in _RECORDED_ARRAYS else operator.eq)(
                getattr(self, item.name), getattr(other, item.name)
            )
            for item in fields(self)
        )

    @property
    def reasoning(self) -> str:
        """What the response has between marks such as <think> and </think>."""
        return self.response.strip() if self.only_reasoning else split_reasoning(self.response)[0]

    @property
    def answer(self) -> str:
        """What follows the reasoning. It is empty if the reasoning never ended."""
        return "" if self.only_reasoning else split_reasoning(self.response)[1]

    @property
    def prompt_tokens(self) -> list[int]:
        return self.tokens[: len(self.tokens) - self.response_length]

    @property
    def response_tokens(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.response_length :]

    @property
    def version(self) -> int | None:
        """The version of the oldest weights that made any of the response."""
        return min((version for version in self.versions if version != NO_VERSION), default=None)

    @property
    def longest_turn(self) -> int:
        """The length of the longest unbroken run of trained tokens."""
        return max(
            (len(list(run)) for trained, run in groupby(self.loss_mask) if trained), default=0
        )

    def add_reward(self, reward: float) -> None:
        """Reward the turn that has just ended. Only the tokens so far get credit for it."""
        if not math.isfinite(reward := float(reward)):
            raise SampleError(f"A turn's reward must be a finite number, not {reward}.")
        if 1 not in self.loss_mask:
            raise SampleError("A turn's reward needs a turn. Call add_reward after generating.")
        earlier = self.turn_rewards
        if earlier and 1 not in self.loss_mask[earlier[-1][0] :]:
            earlier, reward = earlier[:-1], earlier[-1][1] + reward
        self.turn_rewards = [*earlier, (self.response_length, reward)]

    def aligned_temperatures(self) -> list[float]:
        """A temperature for each response token, even if the response was built or cut by hand."""
        if len(self.temperatures) == self.response_length:
            return self.temperatures
        used = set(self.temperatures) - {0}
        if len(used) > 1:
            raise SampleError(
                f"temperatures needs an entry for each of the {self.response_length} response "
                f"tokens, since they differ, but has {len(self.temperatures)}."
            )
        return [max(used, default=0.0)] * self.response_length

    def append_response_tokens(
        self,
        tokens: Sequence[int],
        logprobs: Sequence[float] | None = None,
        *,
        trainable: bool = True,
        version: int = NO_VERSION,
        temperature: float = 0.0,
        finish_reason: str | None = None,
        streaming: bool = False,
        kept_ids: ArrayLike | None = None,
        kept_offsets: ArrayLike | None = None,
        routed_experts: ArrayLike | None = None,
    ) -> None:
        """Extend the response, and every list that has an entry for each of its tokens.

        `temperature` is that of the log-probabilities, if it is not the job's.
        `finish_reason` (stop, length or abort) sets the status, unless more chunks are `streaming`.
        The kept sets are those of the new tokens, and `routed_experts` those of the whole sequence.
        """
        count = len(tokens)
        if logprobs is not None and not trainable:
            raise SampleError("Tokens that are not trainable take no log-probabilities.")
        if logprobs is None:
            if trainable and count:
                raise SampleError(
                    "Trainable tokens need their log-probabilities. For tokens that the model "
                    "did not sample, pass trainable=False."
                )
            logprobs = [0.0] * count
        if len(logprobs) != count:
            raise SampleError(f"{count} tokens came with {len(logprobs)} log-probabilities.")
        if finish_reason is not None and finish_reason not in _STATUS_AFTER:
            raise SampleError(f"finish_reason is stop, length or abort, not {finish_reason!r}.")
        if kept_ids is not None and not trainable:
            raise SampleError("Tokens that are not trainable take no kept sets.")
        temperatures = self.aligned_temperatures()
        kept = self._kept_after(count, kept_ids, kept_offsets)
        self.routed_experts = self._experts_after(count, trainable, routed_experts)
        self.kept_ids, self.kept_offsets = kept

        # New lists, so that whoever holds the old ones sees no change.
        self.tokens = [*self.tokens, *tokens]
        self.loss_mask = [*self.loss_mask, *[int(trainable)] * count]
        self.logprobs = [*self.logprobs, *logprobs]
        self.versions = [*self.versions, *[version] * count]
        self.temperatures = [*temperatures, *[temperature] * count]
        self.response_length += count
        if finish_reason is not None and not streaming:
            self.status = _STATUS_AFTER[finish_reason]

    def _kept_after(
        self, count: int, ids: ArrayLike | None, offsets: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
        if ids is None and offsets is None and self.kept_ids is None:
            return None, None
        old_ids, old_offsets = _ragged(self.response_length, self.kept_ids, self.kept_offsets)
        ids, offsets = _ragged(count, ids, offsets)
        return np.append(old_ids, ids), np.append(old_offsets, offsets[1:] + old_offsets[-1])

    def _experts_after(
        self, count: int, trainable: bool, experts: ArrayLike | None
    ) -> np.ndarray | None:
        if experts is not None:
            experts, rows = np.asarray(experts, np.int32), len(self.tokens) + count - 1
            if experts.ndim != 3 or len(experts) != rows:
                raise SampleError(
                    f"routed_experts must have the shape ({rows}, layers, experts a token), "
                    f"not {experts.shape}."
                )
            return experts
        if self.routed_experts is None or (trainable and count):
            return None
        # No trained token follows these rows yet, so any experts will do.
        return np.pad(self.routed_experts, [(0, count), (0, 0), (0, 0)], mode="edge")


def _ragged(
    count: int, ids: ArrayLike | None, offsets: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """The kept sets of `count` tokens. With none given, they are empty."""
    ids = np.asarray([] if ids is None else ids, np.int32)
    offsets = np.asarray([0] * (count + 1) if offsets is None else offsets, np.int32)
    if not are_offsets(offsets, count, len(ids)):
        raise SampleError(
            f"kept_offsets for {count} tokens must be {count + 1} numbers that rise from 0 to "
            f"{len(ids)}, the number of kept_ids."
        )
    return ids, offsets


def are_offsets(offsets: np.ndarray, sets: int, ids: int) -> bool:
    if offsets.shape != (sets + 1,):
        return False
    return bool(offsets[0] == 0 and offsets[-1] == ids and (np.diff(offsets) >= 0).all())


def encode_group(samples: Sequence[Sample]) -> bytes:
    """Encode as msgpack with raw arrays. An object that msgpack can't hold becomes its text."""
    return msgspec.msgpack.encode([_record_of(sample) for sample in samples])


def encode_for_reading(samples: Sequence[Sample]) -> bytes:
    """For a group that is never trained on. It leaves out the numbers that each token has."""
    empty: dict[str, Any] = dict.fromkeys(_ARRAYS, ()) | dict.fromkeys(_RECORDED_ARRAYS)
    bare = [replace(each, **empty, token_data={}) for each in samples]
    for copy, sample in zip(bare, samples, strict=True):
        copy.versions = sorted(set(sample.versions))
    return encode_group(bare)


def decode_group(data: bytes) -> list[Sample]:
    return [_sample_of(record) for record in msgspec.msgpack.decode(data)]


def _record_of(sample: Sample) -> dict[str, Any]:
    record = {item.name: getattr(sample, item.name) for item in fields(Sample)}
    for name, dtype in _ARRAYS.items():
        record[name] = np.asarray(record[name], dtype).tobytes()
    record["token_data"] = {k: np.asarray(v, "<f4").tobytes() for k, v in sample.token_data.items()}
    for name in _RECORDED_ARRAYS:
        if record[name] is not None:
            array = np.asarray(record[name], "<i4")
            # The smallest type that fits. Its width follows from the number of bytes.
            is_small = array.size and 0 <= array.min() <= array.max() < 2**16
            small = "u1" if is_small and array.max() < 2**8 else "<u2"
            record[name] = [array.shape, (array.astype(small) if is_small else array).tobytes()]
    return {name: _plain(value) for name, value in record.items()}


def _sample_of(record: dict[str, Any]) -> Sample:
    for name, dtype in _ARRAYS.items():
        record[name] = np.frombuffer(record.get(name, b""), dtype).tolist()
    for name in _RECORDED_ARRAYS:
        if record.get(name) is not None:
            shape, data = record[name]
            dtype = {1: "u1", 2: "<u2"}.get(len(data) // max(math.prod(shape), 1), "<i4")
            record[name] = np.frombuffer(data, dtype).reshape(shape).astype(np.int32)
    data = record.get("token_data", {}).items()
    record["token_data"] = {name: np.frombuffer(each, "<f4").tolist() for name, each in data}
    record["turn_rewards"] = list(map(tuple, record.get("turn_rewards", [])))
    record["status"] = Status(record["status"])
    return Sample(**record)


def survives_encoding(sample: Sample) -> bool:
    """Whether the user's own values would come back from `decode_group` as they are."""

    def is_plain(value: Any, depth: int) -> bool:
        if type(value) in (list, dict):
            items = [*value, *value.values()] if type(value) is dict else value
            has_plain_keys = type(value) is list or all(type(key) in (str, int) for key in value)
            return has_plain_keys and depth > 0 and all(is_plain(v, depth - 1) for v in items)
        is_small = type(value) is int and -(2**63) <= value < 2**64
        return is_small or value is None or type(value) in (str, float, bool, bytes)

    own = [sample.prompt, sample.label, sample.metadata, sample.messages, sample.reward_notes]
    return is_plain(own, _MAX_DEPTH)


def _plain(value: Any, parents: tuple[int, ...] = ()) -> Any:
    if id(value) in parents or len(parents) > _MAX_DEPTH:
        return "..."
    path = (*parents, id(value))
    match value:
        case np.ndarray() | np.generic():
            return _plain(value.tolist(), path)
        case None | bool() | bytes():
            return value
        case float():
            return float(value)
        case int() if -(2**63) <= value < 2**64:
            return int(value)
        case Mapping():
            return {
                _plain(key if isinstance(key, int) else str(key)): _plain(item, path)
                for key, item in value.items()
            }
        case list() | tuple() | set() | frozenset():
            return [_plain(item, path) for item in value]
    return str(value).encode(errors="replace").decode()
