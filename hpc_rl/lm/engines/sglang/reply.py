"""Reading the `meta_info` of SGLang's replies to /generate."""

import base64
from typing import Any

import numpy as np

from hpc_rl.lm.engines.generation import Chunk, Generation, Token
from hpc_rl.lm.engines.sglang.client import SGLangError
from hpc_rl.lm.engines.text_stream import StopFinder


class ReplyReader:
    """Reads one generation's replies in order. Each has its new tokens, or all of them so far.

    What the server sampled after a stop string is left out.
    """

    def __init__(
        self,
        generation: Generation,
        version: int,
        routing_shape: tuple[int, int],
        stop_finder: StopFinder,
        keeps_version: bool = False,
    ) -> None:
        """`keeps_version` is for a request with an adapter, which no update reaches."""
        self._keeps_version = keeps_version
        self._generation = generation
        self._routing_shape = routing_shape
        self._stop_finder = stop_finder
        # How many tokens have been returned, and those that have been read since.
        self._given = 0
        self._held: list[Token] = []
        # Only the last reply says which weights made each token. Until then this is a lower bound.
        self._version = version

    def read(self, meta: dict[str, Any]) -> Chunk:
        finish = meta["finish_reason"]
        if not self._stop_finder.found:
            if finish and finish["type"] == "abort":
                raise SGLangError(f"SGLang aborted the generation: {finish.get('message')}")
            self._held = self._up_to_stop_string(self._new_tokens(meta))
        if finish:
            return self._last_chunk(meta)
        if self._stop_finder.found:
            return Chunk([])
        self._given += len(self._held)
        if not self._keeps_version:
            self._version = int(meta["weight_version"])
        return Chunk(self._held)

    def _new_tokens(self, meta: dict[str, Any]) -> list[Token]:
        if not (count := meta["completion_tokens"] - self._given):
            return []
        newest = slice(-count, None)
        logprobs, ids, _ = zip(*meta["output_token_logprobs"][newest], strict=True)
        kept: list[Any] = [None] * count
        if self._generation.recording.kept_sets:
            kept = kept_sets_in(meta, newest)
            logprobs = meta.get("output_token_sampling_logprobs", logprobs)[newest]
        # JSON has no NaN, so the server sends null.
        return [
            Token(token, float("nan") if logprob is None else logprob, self._version, own)
            for token, logprob, own in zip(ids, logprobs, kept, strict=True)
        ]

    def _up_to_stop_string(self, tokens: list[Token]) -> list[Token]:
        for count, token in enumerate(tokens, 1):
            if self._stop_finder.add(token.id):
                return tokens[:count]
        return tokens

    def _last_chunk(self, meta: dict[str, Any]) -> Chunk:
        given, length = self._given, self._given + len(self._held)
        versions = [
            self._version if self._keeps_version else int(span["version"])
            for span in meta["weight_versions"]
            for _ in range(span["start"], span["end"])
        ]
        tokens = [
            token._replace(version=version)
            for token, version in zip(self._held, versions[given:length], strict=True)
        ]
        return Chunk(tokens, self._experts(meta, length), versions[:given], self._stop_finder.found)

    def _experts(self, meta: dict[str, Any], length: int) -> np.ndarray | None:
        """The routed experts of the prompt and of `length` new tokens."""
        # A request that is aborted during a weight update has lost them with its cache.
        is_lost = meta["finish_reason"]["type"] == "abort" and "routed_experts" not in meta
        if is_lost or not self._generation.recording.routing:
            return None
        before = len(self._generation.tokens) - 1
        shape = (before + meta["completion_tokens"], *self._routing_shape)
        return routed_experts_in(meta, shape)[: before + length]


def int32_array(value: str | list[int]) -> np.ndarray:
    """Read a JSON list, or base64 of little-endian bytes."""
    numbers = np.frombuffer(base64.b64decode(value), "<i4") if isinstance(value, str) else value
    return np.array(numbers, np.int32)


def kept_sets_in(meta: dict[str, Any], which: slice = slice(None)) -> list[np.ndarray]:
    """SGLang sends a list for each token, and patched builds of it one ragged array."""
    if "output_token_sampling_mask" in meta:
        return list(map(int32_array, meta["output_token_sampling_mask"][which]))
    if "top_p_token_ids" in meta:
        offsets = int32_array(meta["top_p_token_offsets"])
        return np.split(int32_array(meta["top_p_token_ids"]), offsets[1:-1])[which]
    raise SGLangError("SGLang did not say which tokens it kept.")


def routed_experts_in(meta: dict[str, Any], shape: tuple[int, ...]) -> np.ndarray:
    if "routed_experts" not in meta:
        raise SGLangError(
            "SGLang reported no routed experts: it needs --enable-return-routed-experts."
        )
    experts = int32_array(meta["routed_experts"])
    if experts.size != np.prod(shape):
        raise SGLangError(f"SGLang reported {experts.size} routed experts for the shape {shape}.")
    return experts.reshape(shape)
