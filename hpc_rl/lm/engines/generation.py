"""A request to an engine, the tokens that it returns, and how they are added to a sample."""

import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from hpc_rl.lm.sample import Sample
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling

# All engines keep these two limits, which come from SGLang. Below this temperature it takes the
# likeliest token, and reports log-probabilities at temperature 1.
GREEDY_BELOW = 1e-6
# It reports kept tokens only under a top-k, and fails if ties take their number past 4096.
MAX_KEPT_TOKENS = 2048


class Recording(NamedTuple):
    """Which of the sampler's choices to record, so that the trainer can repeat them."""

    # The ids that top-k, top-p and min-p left to choose from.
    kept_sets: bool = False
    routing: bool = False


NO_RECORDING = Recording()


def recording_for(rollout: RolloutSettings, sampling: Sampling) -> Recording:
    leaves_out_tokens = sampling.top_p < 1 or sampling.min_p > 0 or sampling.top_k is not None
    return Recording(rollout.top_p_replay and leaves_out_tokens, rollout.routing_replay)


def top_k_error(rollout: RolloutSettings, sampling: Sampling) -> str | None:
    """Why the kept tokens of this sampling can't be recorded, or None if they can."""
    if rollout.top_p_replay and (sampling.top_k or 0) > MAX_KEPT_TOKENS:
        return (
            f"top_k is {sampling.top_k}, but at most {MAX_KEPT_TOKENS} kept tokens can be "
            "recorded for the trainer. Lower it, or set rollout.top_p_replay: false."
        )
    return None


class Generation(NamedTuple):
    """One request to an engine: to continue `tokens`."""

    tokens: list[int]
    sampling: Sampling
    seed: int = 0
    recording: Recording = NO_RECORDING
    # Whether each token is wanted as soon as it is sampled.
    streaming: bool = False
    # Where generations wait for room, the higher one goes first. It is at most 0.
    priority: int = 0
    # Whether its tokens are wanted now and then, so that another replica can go on from them.
    is_watched: bool = False
    # How many of the last `tokens` it has sampled itself, in an earlier request.
    sampled: int = 0

    def after(self, tokens: Sequence["Token"]) -> "Generation":
        """The request for the rest, once it has sampled these. It needs other random numbers."""
        left = self.sampling.max_new_tokens - len(tokens)
        return self._replace(
            tokens=[*self.tokens, *(token.id for token in tokens)],
            sampling=replace(self.sampling, max_new_tokens=left),
            seed=self.seed + len(tokens),
            sampled=len(tokens),
        )

    @property
    def is_greedy(self) -> bool:
        return self.sampling.temperature < GREEDY_BELOW or self.sampling.top_k == 1

    @property
    def temperature(self) -> float:
        """The temperature of its log-probabilities, which is 1 for greedy sampling."""
        return 1.0 if self.is_greedy else self.sampling.temperature

    @property
    def top_k(self) -> int | None:
        """The most tokens that it chooses among."""
        if self.is_greedy:
            return 1
        return self.sampling.top_k or (MAX_KEPT_TOKENS if self.recording.kept_sets else None)


class SamplingAborted(Exception):
    """The engine gave up on a generation because of what it drew. Another draw may succeed."""


class Token(NamedTuple):
    """A sampled token, and the version of the weights that sampled it."""

    id: int
    # After temperature. It is normalised over `kept` if that is given, and else over all ids.
    logprob: float
    version: int
    kept: np.ndarray | None = None


def check_finite(tokens: Sequence[Token]) -> None:
    if not all(math.isfinite(token.logprob) for token in tokens):
        raise RuntimeError("The model's output is not finite: its weights may have diverged.")


class SampledTokens:
    """One generation's tokens so far, in a form that is quick to save at any moment."""

    def __init__(self, saved: Sequence[bytes] = (b"",) * 5) -> None:
        self._columns: list[array[Any]] = list(map(array, "ifiii", saved))
        self._ids, self._logprobs, self.versions, self._kept_sizes, self._kept_ids = self._columns

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            self._ids.append(token.id)
            self._logprobs.append(token.logprob)
            self.versions.append(token.version)
            if token.kept is not None:
                self._kept_sizes.append(len(token.kept))
                self._kept_ids.frombytes(token.kept.astype(np.intc).tobytes())

    def tokens(self) -> list[Token]:
        kept: list[Any] = [None] * len(self)
        if self._kept_sizes:
            kept = np.split(np.array(self._kept_ids, np.int32), np.cumsum(self._kept_sizes)[:-1])
        return list(map(Token, self._ids, self._logprobs, self.versions, kept))

    def saved(self) -> list[bytes]:
        return [column.tobytes() for column in self._columns]


class Chunk(NamedTuple):
    """The next tokens of a generation."""

    tokens: list[Token]
    # In the last chunk: the experts of the whole sequence, under the newest weights that saw it.
    routed_experts: np.ndarray | None = None
    # In the last chunk: the exact versions of earlier tokens, if those had only lower bounds.
    earlier_versions: Sequence[int] = ()
    # In the last chunk: whether the last token completed a stop string.
    at_stop_string: bool = False


class GrowingResponse:
    """Appends one generation's tokens to a sample in place, in constant time for each.

    The sample is consistent after every call.
    """

    def __init__(self, sample: Sample, temperature: float) -> None:
        # This gives it new lists, which nobody else holds.
        sample.append_response_tokens([])
        self._sample = sample
        self._temperature = temperature
        self._start = sample.response_length
        self._kept_ids = _GrowingArray([] if sample.kept_ids is None else sample.kept_ids)
        offsets = sample.kept_offsets
        self._kept_offsets = _GrowingArray([0] * (self._start + 1) if offsets is None else offsets)

    def add_tokens(self, tokens: Sequence[Token]) -> None:
        check_finite(tokens)
        sample = self._sample
        for token in tokens:
            sample.tokens.append(token.id)
            sample.loss_mask.append(1)
            sample.logprobs.append(token.logprob)
            sample.versions.append(token.version)
            sample.temperatures.append(self._temperature)
            sample.response_length += 1
            sample.routed_experts = None
            if token.kept is not None or sample.kept_ids is not None:
                sample.kept_ids = self._kept_ids.extend([] if token.kept is None else token.kept)
                sample.kept_offsets = self._kept_offsets.extend([len(sample.kept_ids)])

    def add_text(self, piece: str) -> None:
        # CPython extends a string in place only while a local variable alone holds it.
        text, self._sample.response = self._sample.response, ""
        text += piece
        self._sample.response = text

    def correct_versions(self, versions: Sequence[int]) -> None:
        """Replace the versions of this generation's first tokens."""
        self._sample.versions[self._start : self._start + len(versions)] = versions


class _GrowingArray:
    """An int32 array with spare room at its end. The views that it has returned never change."""

    def __init__(self, values: ArrayLike) -> None:
        self._store = np.asarray(values, np.int32)
        self._size = len(self._store)

    def extend(self, values: Sequence[int] | np.ndarray) -> np.ndarray:
        """Returns all the values so far."""
        start, self._size = self._size, self._size + len(values)
        if self._size > len(self._store):
            old, self._store = self._store, np.empty(self._size * 3 // 2, np.int32)
            self._store[:start] = old[:start]
        self._store[start : self._size] = values
        return self._store[: self._size]
