"""The interface of an engine, and the rules that hold whichever one runs."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from hpc_rl.lm.engines.model import ServedModel
from hpc_rl.lm.engines.text_stream import TextStream
from hpc_rl.lm.generation import NO_REPLAY, Chunk, Generation, Replay, Token
from hpc_rl.lm.sample import Sample
from hpc_rl.spec.rollout import Sampling
from hpc_rl.weights.meeting import Seat

# SGLang refuses a prompt that reaches into the last six positions, so no engine uses them.
CONTEXT_MARGIN = 6


class Engine(ABC):
    """No method blocks the event loop. An engine that has died raises ActorBroken."""

    def __init__(self, model: ServedModel) -> None:
        self.model = model
        # For how long updates have held up generation.
        self.pause_seconds = 0.0

    @property
    def address(self) -> str | None:
        """The host and port of its server, which has /metrics."""
        return None

    @abstractmethod
    async def start(self) -> None:
        """Serve the starting model as version 0. Raises RunError if it can't do what is asked."""

    @abstractmethod
    async def load(self, folder: Path, version: int, *, partial: bool = False) -> None:
        """Serve the weights in a `transformers` folder. A paused engine stays paused.

        Running generations go on from their tokens, with nothing cached from the old weights.
        After an OSError, such as for a folder that has gone, the old weights still serve.
        A `partial` folder has only some of the tensors, under the model's own names.
        """

    @abstractmethod
    async def meet(self, seat: Seat) -> None:
        """Be in a broadcast's group. Raises Interrupted."""

    @abstractmethod
    async def receive(self, seat: Seat, version: int) -> None:
        """Raises Interrupted. Either way, generations may wait for a `commit` or a `load`."""

    @abstractmethod
    async def commit(self, version: int, seal: str) -> None:
        """Serve what was received, as `load` would. Raises Damaged."""

    @abstractmethod
    async def probe(self) -> Sequence[float]:
        """What `score_probe` gives for the weights that are served."""

    @abstractmethod
    async def sleep(self) -> None:
        """Give the GPU's memory back until the next `load`. No generation is running."""

    @abstractmethod
    async def set_version(self, version: int) -> None:
        """Later tokens carry this version. The weights stay as they are."""

    @abstractmethod
    async def pause(self) -> None:
        """Running and new generations wait for `resume`."""

    @abstractmethod
    async def resume(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def _continue(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        """Sample up to and including a stop token. Closing or cancelling frees the request."""

    async def generate(
        self, sample: Sample, sampling: Sampling, seed: int = 0, replay: Replay = NO_REPLAY
    ) -> Sample:
        """Extend the sample's response in place, until it ends or fills its budget or context."""
        generation = self._plan(sample, sampling, seed, replay, streaming=False)
        last = Chunk([])
        if generation:
            [last] = [chunk async for chunk in self._continue(generation)]
        _append(sample, last.tokens)
        self._finish(sample, last, generation)
        return sample

    async def stream(
        self, sample: Sample, sampling: Sampling, seed: int = 0, replay: Replay = NO_REPLAY
    ) -> AsyncGenerator[str, None]:
        """As `generate`, yielding the text. The sample holds only the tokens that were yielded."""
        generation = self._plan(sample, sampling, seed, replay, streaming=True)
        start, last, text = sample.response_length, Chunk([]), TextStream(self.text_of)
        if generation:
            async with aclosing(self._continue(generation)) as chunks:
                async for last in chunks:
                    if last.earlier_versions:
                        sample.versions = [*sample.versions[:start], *last.earlier_versions]
                    for token in last.tokens:
                        _append(sample, [token])
                        if piece := text.add(token.id):
                            sample.response += piece
                            yield piece
        self._finish(sample, last, generation)
        if piece := text.rest():
            yield piece

    async def record_routing(self, sample: Sample) -> None:
        """Give the sample its routed experts, by one more pass over its tokens."""
        generation = Generation(
            sample.tokens[:-1], Sampling(max_new_tokens=1), replay=Replay(routing=True)
        )
        [chunk] = [chunk async for chunk in self._continue(generation)]
        sample.append_response_tokens([], routed_experts=chunk.routed_experts)

    def room_after(self, tokens: Sequence[int]) -> float:
        return (self.model.context_length or math.inf) - CONTEXT_MARGIN - len(tokens)

    def text_of(self, tokens: Sequence[int]) -> str:
        return self.model.vocabulary.text_of(tokens)

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.pause_seconds += time.perf_counter() - began

    def _plan(
        self, sample: Sample, sampling: Sampling, seed: int, replay: Replay, streaming: bool
    ) -> Generation | None:
        """None if there is no room for a token."""
        self._check(sample)
        budget = int(min(sampling.max_new_tokens, self.room_after(sample.tokens)))
        if budget < 1:
            return None
        within_context = replace(sampling, max_new_tokens=budget)
        return Generation(list(map(int, sample.tokens)), within_context, seed, replay, streaming)

    def _check(self, sample: Sample) -> None:
        if not sample.tokens:
            raise ValueError("The prompt is empty, so there is nothing to generate from.")
        # One such id would bring down the whole batch.
        if min(sample.tokens) < 0 or max(sample.tokens) >= self.model.vocabulary_size:
            raise ValueError(f"Token ids must be from 0 to {self.model.vocabulary_size - 1}.")
        if self.room_after(sample.prompt_tokens) < 1:
            raise ValueError(
                f"A prompt of {len(sample.prompt_tokens)} tokens leaves no room for a response in "
                f"the model's context of {self.model.context_length}. Set data.max_prompt_tokens."
            )

    def _finish(self, sample: Sample, last: Chunk, generation: Generation | None) -> None:
        stopped = generation and sample.tokens[-1] in self.model.stop_ids
        sample.append_response_tokens(
            [], finish_reason="stop" if stopped else "length", routed_experts=last.routed_experts
        )
        sample.response = self.text_of(sample.response_tokens)
        sample.only_reasoning = self.model.vocabulary.never_closes_reasoning(
            sample.prompt_tokens, sample.response
        )


def _append(sample: Sample, tokens: list[Token]) -> None:
    if not all(math.isfinite(token.logprob) for token in tokens):
        raise RuntimeError("The model's output is not finite: its weights may have diverged.")
    for version, span in groupby(tokens, key=lambda token: token.version):
        ids, logprobs, _, sets = zip(*span, strict=True)
        replayed = sets[0] is not None
        sample.append_response_tokens(
            ids,
            logprobs,
            version=version,
            kept_ids=np.concatenate(sets) if replayed else None,
            kept_offsets=np.cumsum([0, *map(len, sets)]) if replayed else None,
        )
