"""The interface of an engine, the rules that all engines share, and how one is built."""

import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from msgspec.structs import replace

from hpc_rl.cluster.resources import takes_turns
from hpc_rl.errors import RunError
from hpc_rl.lm.engines.generation import (
    NO_RECORDING,
    Chunk,
    Generation,
    GrowingResponse,
    Recording,
    SampledTokens,
    SamplingAborted,
    check_finite,
)
from hpc_rl.lm.engines.text_stream import Decode, StopFinder, TextStream
from hpc_rl.lm.model.shape import is_classifier
from hpc_rl.lm.model.vocabulary import Vocabulary
from hpc_rl.lm.sample import Sample
from hpc_rl.rollout.replica.node_group import NodeGroup
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from hpc_rl.spec.sections.trainer import Precision
from hpc_rl.weights.broadcast.group_spec import GroupMember

# No engine uses the last positions of the context, since the strictest (SGLang) refuses to.
_CONTEXT_MARGIN = 6
_SAMPLING_RETRIES = 2


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """The facts about the starting model, and how it is to run, on which all engines agree."""

    folder: Path
    trust_remote_code: bool
    # Its model_type.
    kind: str
    vocabulary: Vocabulary
    vocabulary_size: int
    # None for a model without positions, such as Mamba.
    context_length: int | None
    # Layers, and experts a token, which are 0 in a dense model.
    routing_shape: tuple[int, int]
    device: str
    dtype: str
    # A reward model, which scores a sequence and generates nothing.
    is_classifier: bool = False

    @classmethod
    def read(cls, folder: Path, precision: Precision, trust_remote_code: bool = False) -> Self:
        import torch
        from transformers import AutoConfig, AutoTokenizer

        whole = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        config = whole.get_text_config()
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        # Counting devices, unlike asking whether one is available, leaves CUDA uninitialised.
        device = "cuda" if torch.cuda.device_count() else "cpu"
        automatic = "bfloat16" if device == "cuda" else "float32"
        return cls(
            folder=folder,
            trust_remote_code=trust_remote_code,
            kind=whole.model_type,
            vocabulary=Vocabulary.read(folder, config, tokenizer),
            vocabulary_size=config.vocab_size,
            context_length=getattr(config, "max_position_embeddings", None),
            routing_shape=(
                getattr(config, "num_hidden_layers", 0),
                getattr(config, "num_experts_per_tok", None) or 0,
            ),
            device=device,
            dtype=automatic if precision == "auto" else precision,
            is_classifier=is_classifier(whole),
        )


class EnginePlacement(NamedTuple):
    """Which replica an engine belongs to, and what it may use there."""

    replica: int = 0
    ports: range = ClusterSettings().port_range
    # Only for a replica that spans nodes.
    node_group: NodeGroup | None = None


_FIRST_REPLICA = EnginePlacement()


class Backlog(NamedTuple):
    """How many generations wait for room in an engine."""

    waiting: int = 0
    # Any number that changes while the engine works.
    progress: int = 0


class Engine(ABC):
    """An inference engine: it samples tokens, and its weights can be replaced while it does.

    No method blocks the event loop. An engine that has died raises ActorBroken.
    """

    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self._pause_seconds = 0.0

    @property
    def address(self) -> str | None:
        """The host and port of its server, which has /metrics."""
        return None

    @abstractmethod
    async def start(self) -> None:
        """Serve the starting model as version 0. Raises RunError if it can't do what is asked."""

    @abstractmethod
    async def load(self, folder: Path, version: int) -> None:
        """Serve the weights in a `transformers` folder. A paused engine stays paused.

        Running generations go on from their tokens, with nothing cached from the old weights.
        After an OSError, such as for a folder that has gone, the old weights still serve.
        """

    @abstractmethod
    async def load_adapter(self, folder: Path, version: int) -> None:
        """As `load`, for the starting model with the LoRA adapter in `folder`/adapter.

        Running generations may end with the old adapter, and their tokens then have its version.
        """

    @abstractmethod
    async def backlog(self) -> Backlog: ...

    @abstractmethod
    async def join_group(self, member: GroupMember) -> None:
        """Join a weight broadcast's group. Raises BroadcastFailed."""

    @abstractmethod
    async def receive(self, member: GroupMember, version: int) -> None:
        """Receive a broadcast. Generations may then wait for a `commit` or a `load`.

        That holds too if it raises BroadcastFailed.
        """

    @abstractmethod
    async def commit(self, version: int, seal: str) -> None:
        """Serve what was received, as `load` would. Raises Damaged."""

    @abstractmethod
    async def probe(self) -> Sequence[float]:
        """What `score_probe` gives for the weights that are served. A paused engine answers too."""

    @abstractmethod
    async def sleep(self) -> None:
        """Give the GPU's memory back until the next `load`. No generation is running."""

    @abstractmethod
    async def set_version(self, version: int) -> None:
        """Give later tokens this version. The weights stay as they are."""

    @abstractmethod
    async def pause(self) -> None:
        """Make running and new generations wait for `resume`."""

    @abstractmethod
    async def resume(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def _sample_chunks(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        """Sample up to and including a stop token, or the token that `_stop_finder` finds.

        Closing or cancelling frees the request.
        """

    @abstractmethod
    async def _token_logprobs(self, tokens: list[int], start: int) -> list[float]: ...

    @abstractmethod
    async def _classify(self, tokens: list[int]) -> list[float]: ...

    async def logprobs(self, tokens: list[int], start: int) -> list[float]:
        """At temperature 1, the log-probability of each token from position `start` on."""
        self._check_whole(tokens)
        if not 0 < start < len(tokens):
            raise ValueError(f"start must be from 1 to {len(tokens) - 1}, not {start}.")
        return _finite(await self._token_logprobs(tokens, start))

    async def classify(self, tokens: list[int]) -> list[float]:
        """The logits of a model for sequence classification."""
        self._check_whole(tokens)
        return _finite(await self._classify(tokens))

    async def generate(
        self,
        sample: Sample,
        sampling: Sampling,
        seed: int = 0,
        recording: Recording = NO_RECORDING,
        priority: int = 0,
        so_far: SampledTokens | None = None,
    ) -> Sample:
        """Extend the sample's response in place, until it ends or fills its budget or context.

        It goes on from the tokens in `so_far`, and adds the new ones there as they come.
        """
        asked = Generation([], sampling, seed, recording, False, priority, so_far is not None)
        generation, last = self._plan(sample, asked), Chunk([])
        if generation:
            last = await self._sample_to_the_end(generation, so_far)
            GrowingResponse(sample, generation.temperature).add_tokens(last.tokens)
        self._finish(sample, sampling, last, generation)
        return sample

    async def stream(
        self,
        sample: Sample,
        sampling: Sampling,
        seed: int = 0,
        recording: Recording = NO_RECORDING,
        priority: int = 0,
    ) -> AsyncGenerator[str, None]:
        """As `generate`, yielding the text. The sample holds only the tokens that were yielded."""
        generation = self._plan(sample, Generation([], sampling, seed, recording, True, priority))
        last, text = Chunk([]), TextStream(self._decoder_for(sampling.stop))
        if generation:
            response = GrowingResponse(sample, generation.temperature)
            async with aclosing(self._sample_chunks(generation)) as chunks:
                async for last in chunks:
                    response.correct_versions(last.earlier_versions)
                    for token in last.tokens:
                        response.add_tokens([token])
                        if piece := text.add(token.id):
                            response.add_text(piece)
                            yield piece
        self._finish(sample, sampling, last, generation)
        if text.rest:
            yield text.rest

    async def record_routing(self, sample: Sample) -> None:
        """Give the sample its routed experts, by one more pass over its tokens."""
        generation = Generation(
            sample.tokens[:-1], Sampling(max_new_tokens=1), recording=Recording(routing=True)
        )
        [chunk] = [chunk async for chunk in self._sample_chunks(generation)]
        sample.append_response_tokens([], routed_experts=chunk.routed_experts)

    def take_pause_seconds(self) -> float:
        """For how long weight updates have held up generation since the last call."""
        seconds, self._pause_seconds = self._pause_seconds, 0.0
        return seconds

    def room_after(self, tokens: Sequence[int]) -> float:
        return (self.model.context_length or math.inf) - _CONTEXT_MARGIN - len(tokens)

    def text_of(self, tokens: Sequence[int], stop: Sequence[str] = ()) -> str:
        """Decode tokens. A special token is shown only if it is part of a stop string."""
        return self._decoder_for(stop)(tokens)

    def _decoder_for(self, stop: Sequence[str]) -> Decode:
        vocabulary = self.model.vocabulary
        named = {token for each in stop for token in vocabulary.ids_in(each)}
        return partial(vocabulary.text_of, keep=named - vocabulary.stop_ids)

    def _stop_finder(self, generation: Generation) -> StopFinder:
        stop, start = generation.sampling.stop, len(generation.tokens) - generation.sampled
        # Many tokenizers drop the space of a token that has none before it.
        before = generation.tokens[start - 1 : start]
        finder = StopFinder(stop, TextStream(self._decoder_for(stop), before))
        for token in generation.tokens[start:]:
            finder.add(token)
        return finder

    @contextmanager
    def _timing_pause(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._pause_seconds += time.perf_counter() - began

    async def _sample_to_the_end(self, whole: Generation, so_far: SampledTokens | None) -> Chunk:
        """All of a generation as one chunk. One aborted draw would otherwise cost its group."""
        tokens, retries = so_far.tokens() if so_far else [], _SAMPLING_RETRIES
        while True:
            rest, last = whole.after(tokens), Chunk([])
            at_stop_string = bool(tokens) and self._stop_finder(rest).found
            has_stopped = tokens and tokens[-1].id in self.model.vocabulary.stop_ids
            if at_stop_string or has_stopped or rest.sampling.max_new_tokens < 1:
                return Chunk(tokens, at_stop_string=at_stop_string)
            try:
                async for last in self._sample_chunks(rest):
                    check_finite(last.tokens)
                    tokens += last.tokens
                    if so_far is not None:
                        so_far.add(last.tokens)
            except SamplingAborted:
                if (retries := retries - 1) < 0:
                    raise
                continue
            for place, version in enumerate(last.earlier_versions, rest.sampled):
                if tokens[place].version != version:
                    tokens[place] = tokens[place]._replace(version=version)
            return last._replace(tokens=tokens, earlier_versions=())

    def _plan(self, sample: Sample, asked: Generation) -> Generation | None:
        """The request with this sample's tokens, or None if there is no room for another."""
        self._check(sample)
        budget = int(min(asked.sampling.max_new_tokens, self.room_after(sample.tokens)))
        if budget < 1:
            return None
        within_context = replace(asked.sampling, max_new_tokens=budget)
        return asked._replace(tokens=list(map(int, sample.tokens)), sampling=within_context)

    def _check_whole(self, tokens: list[int]) -> None:
        if self.room_after(tokens) < 0:
            raise ValueError(
                f"{len(tokens)} tokens are too many for the model's context of "
                f"{self.model.context_length}."
            )
        self._check(Sample(tokens=tokens, response_length=max(0, len(tokens) - 1)))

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

    def _finish(
        self, sample: Sample, sampling: Sampling, last: Chunk, generation: Generation | None
    ) -> None:
        stopped = generation and (
            last.at_stop_string or sample.tokens[-1] in self.model.vocabulary.stop_ids
        )
        sample.append_response_tokens(
            [], finish_reason="stop" if stopped else "length", routed_experts=last.routed_experts
        )
        tokens, special = sample.response_tokens, self.model.vocabulary.special
        # The stop strings of earlier calls stay in the response.
        shown = [special[n] for n in special.keys() & set(tokens) if special[n] in sample.response]
        sample.response = self.text_of(tokens, [*sampling.stop, *shown])
        sample.only_reasoning = self.model.vocabulary.never_closes_reasoning(
            sample.prompt_tokens, sample.response
        )


def _finite(values: list[float]) -> list[float]:
    if not all(value is not None and math.isfinite(value) for value in values):
        raise RuntimeError("The model's output is not finite.")
    return values


def engine_for(job: Job, folder: Path, placement: EnginePlacement) -> Engine:
    """As `build_engine`, with the server options that suit the job."""
    description, is_trained = parse_backend(job.rollout.backend).description, job.is_trained
    model_type = json.loads((folder / "config.json").read_bytes()).get("model_type", "")
    options = description.default_options(job, model_type, takes_turns(job), is_trained)
    rollout = replace(job.rollout, server_args=options | job.rollout.server_options)
    return build_engine(folder, rollout, job.trainer.precision, job.trust_remote_code, placement)


def build_engine(
    folder: Path,
    rollout: RolloutSettings,
    precision: Precision,
    trust_remote_code: bool = False,
    placement: EnginePlacement = _FIRST_REPLICA,
) -> Engine:
    """The engine that `rollout.backend` names, not yet started. Slow: call it in a thread."""
    if rollout.servers and placement.replica >= len(rollout.servers):
        raise RunError(f"Replica {placement.replica} has no URL in rollout.servers. Add one.")
    model = ServedModel.read(folder, precision, trust_remote_code)
    description = parse_backend(rollout.backend).description
    engine: Engine = description.build(model, rollout, placement)
    return engine
