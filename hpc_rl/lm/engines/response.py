"""Adding sampled tokens to a sample, each in a time that doesn't grow with the response."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from hpc_rl.lm.generation import Token
from hpc_rl.lm.sample import Sample


class GrowingResponse:
    """Extends a sample in place for one generation. The sample is whole after every call."""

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
        if not all(math.isfinite(token.logprob) for token in tokens):
            raise RuntimeError("The model's output is not finite: its weights may have diverged.")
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
        """Those of this generation's first tokens."""
        self._sample.versions[self._start : self._start + len(versions)] = versions


class _GrowingArray:
    """An int32 array with room at its end. The views that it has given out never change."""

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
