"""Continuous batching: each step either admits requests or gives every running one a token."""

from collections.abc import Iterator, Mapping
from random import Random
from typing import Any

import numpy as np
import torch

from hpc_rl.lm.engines.generation import Generation, Token
from hpc_rl.lm.engines.text_stream import StopFinder
from hpc_rl.lm.engines.torch.adapter import ServedAdapter
from hpc_rl.lm.engines.torch.batch import DecodeBatch, has_plain_cache
from hpc_rl.lm.engines.torch.network import RoutingRecorder
from hpc_rl.lm.engines.torch.sampler import sample_tokens
from hpc_rl.lm.model.lora_merge import AdapterFiles

# Padded tokens in one pass over prompts. It bounds the memory of activations and masks.
_PREFILL_TOKENS = 2048


class DecodeRequest:
    """A generation, and the decoder's progress with it."""

    def __init__(self, generation: Generation, stop_finder: StopFinder) -> None:
        self.generation = generation
        self.stop_finder = stop_finder
        self.random = Random(generation.seed)
        self.sampled: list[Token] = []
        # The experts that each forward pass chose, since the request was last prefilled.
        self.experts: list[np.ndarray] = []
        # Any thread may set it, to cancel.
        self.done = False

    @property
    def tokens(self) -> tuple[int, ...]:
        return (*self.generation.tokens, *(token.id for token in self.sampled))


class Decoder:
    """Runs requests in batches. Between steps, a request's cache has all tokens but its last."""

    def __init__(
        self,
        network: Any,
        stop_ids: frozenset[int],
        max_sequences: int,
        routing: RoutingRecorder | None,
    ) -> None:
        self.network = network
        self.steps = 0
        self._adapter = ServedAdapter(network)
        self._version = 0
        self._routing = routing
        self._stop_ids = stop_ids
        self._max_sequences = max_sequences
        self._plain = has_plain_cache(network)
        self._queued: list[DecodeRequest] = []
        # One batch, unless the model's caches can't be joined: then one for each prompt.
        self._running: dict[DecodeBatch, list[DecodeRequest]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._running or self._queued)

    @property
    def waiting(self) -> int:
        return len(self._queued)

    @torch.inference_mode()
    def step(self, arrived: list[DecodeRequest]) -> list[DecodeRequest]:
        """Returns the requests that finished, and those whose new token is wanted at once."""
        self._queued = [request for request in self._queued + arrived if not request.done]
        self._queued.sort(key=lambda request: -request.generation.priority)
        self._drop_done()
        self.steps += 1
        if admitted := self._admit():
            return self._prefill(admitted)
        updated = []
        for batch, requests in self._running.items():
            batch.advance([request.sampled[-1].id for request in requests])
            self._record_routing([[request] for request in requests], prefill=False)
            updated += self._sample(batch, requests)
        return updated

    @torch.no_grad()
    def replace_weights(self, weights: Mapping[str, torch.Tensor], version: int) -> None:
        own = self.network.state_dict()
        for name, value in weights.items():
            own[name].copy_(value)
        self._adapter.remove()
        self._begin_version(version)

    def replace_adapter(self, adapter: AdapterFiles, version: int) -> None:
        self._adapter.replace(adapter)
        self._begin_version(version)

    def set_version(self, version: int) -> None:
        self._version = version

    def _begin_version(self, version: int) -> None:
        """Running requests go back to the head of the queue for a prefill."""
        self._queued[:0] = [request for batch in self._running.values() for request in batch]
        self._running = {}
        self._version = version

    def _drop_done(self) -> None:
        for batch, requests in list(self._running.items()):
            if rows := [row for row, request in enumerate(requests) if not request.done]:
                batch.select(rows)
                self._running[batch] = [requests[row] for row in rows]
            else:
                del self._running[batch]

    def _admit(self) -> list[list[DecodeRequest]]:
        """Take requests off the queue in order, those with equal tokens together."""
        room = self._max_sequences - sum(map(len, self._running.values()))
        admitted: list[list[DecodeRequest]] = []
        width = 0
        for same_prompt in self._queued_by_prompt() if room else ():
            width = max(width, len(same_prompt[0].tokens))
            too_wide = not self._plain or width * (len(admitted) + 1) > _PREFILL_TOKENS
            if len(same_prompt) > room or (admitted and too_wide):
                break
            admitted.append(same_prompt)
            room -= len(same_prompt)
        taken = {request for same_prompt in admitted for request in same_prompt}
        self._queued = [request for request in self._queued if request not in taken]
        return admitted

    def _queued_by_prompt(self) -> Iterator[list[DecodeRequest]]:
        by_tokens: dict[tuple[int, ...], list[DecodeRequest]] = {}
        # What lies further back can't be admitted in this step.
        for request in self._queued[: 2 * self._max_sequences]:
            by_tokens.setdefault(request.tokens, []).append(request)
        for same_prompt in by_tokens.values():
            for start in range(0, len(same_prompt), self._max_sequences):
                yield same_prompt[start : start + self._max_sequences]

    def _prefill(self, admitted: list[list[DecodeRequest]]) -> list[DecodeRequest]:
        batch = DecodeBatch(
            self.network, [same_prompt[0].tokens for same_prompt in admitted], self._plain
        )
        self._record_routing(admitted, prefill=True)
        batch.select([row for row, same_prompt in enumerate(admitted) for _ in same_prompt])
        requests = [request for same_prompt in admitted for request in same_prompt]
        updated = self._sample(batch, requests)
        if self._plain and self._running:
            [running] = self._running
            running.join(batch)
            self._running[running] += requests
        else:
            self._running[batch] = requests
        return updated

    def _record_routing(self, rows: list[list[DecodeRequest]], prefill: bool) -> None:
        """`rows` holds the requests that share each row of the last pass."""
        if self._routing:
            for same_prompt, experts in zip(rows, self._routing.last_pass(len(rows)), strict=True):
                for request in same_prompt:
                    if prefill:
                        request.experts = [experts[-len(request.tokens) :]]
                    else:
                        request.experts.append(experts)

    def _sample(self, batch: DecodeBatch, requests: list[DecodeRequest]) -> list[DecodeRequest]:
        generations = [request.generation for request in requests]
        uniforms = [request.random.random() for request in requests]
        tokens = sample_tokens(batch.logits, generations, uniforms, self._version)
        for request, token in zip(requests, tokens, strict=True):
            request.sampled.append(token)
            full = len(request.sampled) == request.generation.sampling.max_new_tokens
            if request.stop_finder.add(token.id) or full or token.id in self._stop_ids:
                request.done = True
        return [
            each
            for each in requests
            if each.done or each.generation.streaming or each.generation.is_watched
        ]
