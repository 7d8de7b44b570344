"""The engine that uses an SGLang server: one that it starts, or one of `rollout.servers`."""

import asyncio
import dataclasses
import math
import os
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from hpc_rl.errors import RunError
from hpc_rl.host.addresses import allow_many_connections
from hpc_rl.lm.engines.engine import Backlog, Engine, EnginePlacement, ServedModel
from hpc_rl.lm.engines.generation import (
    NO_RECORDING,
    Chunk,
    Generation,
    SamplingAborted,
    recording_for,
)
from hpc_rl.lm.engines.sglang import KEY_VARIABLE
from hpc_rl.lm.engines.sglang.adapters import LoadedAdapter, ServerAdapters
from hpc_rl.lm.engines.sglang.client import BroadcastClient, SGLangClient, SGLangError
from hpc_rl.lm.engines.sglang.coverage import weight_checksums
from hpc_rl.lm.engines.sglang.reply import ReplyReader
from hpc_rl.lm.engines.sglang.server import PortTaken, SGLangServer, server_options
from hpc_rl.lm.model.lora_merge import ADAPTER, merge_adapter
from hpc_rl.lm.model.probe import probe_tokens
from hpc_rl.lm.sample import Sample
from hpc_rl.rollout.actor import ActorBroken
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from hpc_rl.weights.broadcast.group_spec import GroupMember

_START_ATTEMPTS = 5
_BEST_EFFORT_TIMEOUT_S = 2
_IDLE_WITHIN_S = 60
# Tokens in each event of a stream that is read only to find stop strings. Fewer events cost less,
# but up to this many tokens are sampled after the stop string.
_STOP_INTERVAL = 8
# Likewise for a generation that is watched. A preemption loses up to this many of its tokens.
_WATCH_INTERVAL = 16
# On a GPU, other kernels report the kept tokens than sample, and they may disagree at the edge.
_KEPT_SET_MISMATCH = "outside its captured sampling support"
# The server keeps metrics for each priority that it has seen, so they go round. When they do, new
# requests go first for a few steps.
_PRIORITIES = 64
_BACKLOG_KEYS = ("num_waiting_reqs", "num_used_tokens")


class SGLangEngine(Engine):
    """An engine that sends its generations to an SGLang server."""

    server: SGLangClient

    def __init__(
        self, model: ServedModel, rollout: RolloutSettings, placement: EnginePlacement
    ) -> None:
        """A server in `rollout.servers` is only used, and is left running at the end."""
        options = server_options(rollout)
        if context_length := options.get("context-length"):
            model = dataclasses.replace(model, context_length=int(context_length))
        super().__init__(dataclasses.replace(model, dtype=options.get("dtype", model.dtype)))
        self._rollout = rollout
        self._placement = placement
        self._url = rollout.servers[placement.replica] if rollout.servers else None
        self._version = 0
        self._paused = False
        self._asleep = False
        # When a broadcast began that has not been committed. The server stays paused for it.
        self._receiving_since: float | None = None
        self._control_lock = asyncio.Lock()
        self._adapters = ServerAdapters()
        self._started_random = options.get("load-format") == "dummy"
        # The checksums of those random weights, until the first update.
        self._random: set[tuple[int, str, str]] = set()

    @property
    def address(self) -> str:
        return urlsplit(self.server.url).netloc

    async def start(self) -> None:
        # Each running generation holds a connection, here and in the server.
        allow_many_connections()
        await (self._attach(self._url) if self._url else self._launch())
        self._broadcast = BroadcastClient(self.server)
        if self._started_random and not self._url:
            self._random = await weight_checksums(self.server)
        await self._try_recording()

    async def load(self, folder: Path, version: int) -> None:
        update = {"model_path": str(folder), "weight_version": str(version), "flush_cache": True}
        if self._started_random:
            update["load_format"] = "auto"
        async with self._loading(folder):
            with self._timing_pause():
                await self._retract()
                await self.server.call("update_weights_from_disk", update)
                await self._adapters.clear(self.server)
                await self._serve_version(version)

    async def load_adapter(self, folder: Path, version: int) -> None:
        if server_options(self._rollout).get("enable-lora"):
            async with self._loading(folder / ADAPTER):
                await self._adapters.load(self.server, folder / ADAPTER, version)
        else:
            merged = await asyncio.to_thread(merge_adapter, folder, self.model.folder)
            await self.load(merged, version)

    async def backlog(self) -> Backlog:
        try:
            loads = msgspec.json.decode(await self.server.call("v1/loads"))["loads"]
        except SGLangError:
            return Backlog()
        totals = (sum(each.get(key, 0) for each in loads) for key in _BACKLOG_KEYS)
        return Backlog(*totals)

    async def join_group(self, member: GroupMember) -> None:
        async with self._control_lock:
            with self._timing_pause():
                await self._broadcast.join_group(member)

    async def receive(self, member: GroupMember, version: int) -> None:
        async with self._control_lock:
            self._receiving_since = time.perf_counter()
            await self._retract()
            await self._broadcast.receive(member, version)

    async def commit(self, version: int, seal: str) -> None:
        """SGLang gives no checksum of what it received, so only the probe checks the weights."""
        async with self._control_lock:
            self._pause_seconds += time.perf_counter() - (self._receiving_since or 0)
            await self._serve_version(version)

    async def probe(self) -> Sequence[float]:
        request = {
            "input_ids": probe_tokens(self.model.vocabulary_size),
            "sampling_params": {"max_new_tokens": 1},
            "return_logprob": True,
            "logprob_start_len": 0,
            "priority": 1,
        }
        async with self._control_lock:
            if adapter := self._adapters.newest:
                request["lora_path"] = adapter.name
            # A paused server would hold this request too. Others advance while it is answered.
            if self._paused:
                await self.server.call("continue_generation", {})
            try:
                meta = _meta_in(await self.server.call("generate", request))
            finally:
                if self._paused:
                    await self._retract()
        return [math.nan if each is None else each for each, *_ in meta["input_token_logprobs"][1:]]

    async def sleep(self) -> None:
        async with self._control_lock:
            if not self._asleep:
                # It dies if it is asked while a request, such as an aborted one, is still there.
                await self.server.call(f"flush_cache?timeout={_IDLE_WITHIN_S}", {})
                await self.server.call("release_memory_occupation", {})
            self._asleep = True

    async def set_version(self, version: int) -> None:
        change = {"new_version": str(version), "abort_all_requests": False}
        async with self._control_lock:
            await self.server.call("update_weight_version", change)
            self._version = version
            self._adapters.set_version(version)

    async def pause(self) -> None:
        async with self._control_lock:
            if not self._paused:
                await self._retract()
            self._paused = True

    async def resume(self) -> None:
        async with self._control_lock:
            if not self._receiving_since:
                await self.server.call("continue_generation", {})
            self._paused = False

    async def close(self) -> None:
        if hasattr(self, "server"):
            if self._url and self._paused:
                self._paused = False
                async with _best_effort():
                    await self.server.call("continue_generation", {})
            if self._url and self._adapters.newest:
                async with _best_effort():
                    await self._adapters.clear(self.server)
            await self.server.close()

    async def _token_logprobs(self, tokens: list[int], start: int) -> list[float]:
        request = {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            # It reports the first of these tokens without a log-probability.
            "logprob_start_len": start - 1,
        }
        meta = _meta_in(await self.server.call("generate", request))
        return [logprob for logprob, *_ in meta["input_token_logprobs"][1:]]

    async def _classify(self, tokens: list[int]) -> list[float]:
        reply = msgspec.json.decode(await self.server.call("classify", {"input_ids": tokens}))
        return list(reply["embedding"])

    async def _launch(self) -> None:
        for _ in range(_START_ATTEMPTS):
            self.server = server = SGLangServer(self.model, self._rollout, self._placement.ports)
            try:
                await server.start(self._placement.node_group)
            except PortTaken:
                await server.close()
            else:
                return await self.set_version(0)
        raise ActorBroken(
            f"Other programs took the SGLang server's ports {_START_ATTEMPTS} times in a row. "
            "Set cluster.ports to a range that they don't use."
        )

    async def _attach(self, url: str) -> None:
        self.server = SGLangClient(url, os.environ.get(KEY_VARIABLE))
        try:
            info = msgspec.json.decode(await self.server.call("model_info"))
        except (SGLangError, msgspec.DecodeError) as error:
            raise RunError(
                f"Can't use {url} of rollout.servers. {error}\n"
                f"It must be an SGLang server. If it has a key, set {KEY_VARIABLE}."
            ) from None
        if info.get("model_type") != self.model.kind:
            raise RunError(
                f"{url} of rollout.servers serves a {info.get('model_type')} model, but the job's "
                f"is a {self.model.kind}. Start it with the job's model."
            )
        # A replica that died during an update has left it paused.
        await self.resume()
        # A numbered version is that of trained weights, which others may be using.
        label = str(info["weight_version"])
        await self.set_version(int(label) if label.isdecimal() else 0)

    async def _try_recording(self) -> None:
        recording = recording_for(self._rollout, self._rollout.sampling)
        if recording == NO_RECORDING:
            return
        try:
            # Random weights tie nearly all tokens, among which only a greedy choice is safe.
            greedy = Sampling(temperature=0, max_new_tokens=1)
            await self.generate(Sample(tokens=[0]), greedy, 0, recording)
        except SGLangError as error:
            keys = {"top_p_replay": recording.kept_sets, "routing_replay": recording.routing}
            asked = [f"rollout.{key}" for key, on in keys.items() if on]
            raise RunError(
                f"The SGLang server at {self.address} can't do {' and '.join(asked)}. {error}\n"
                "Change the server, or turn that off."
            ) from None

    @asynccontextmanager
    async def _loading(self, folder: Path) -> AsyncIterator[None]:
        # SGLang would take a missing folder for a name on the hub.
        await asyncio.to_thread(os.listdir, folder)
        async with self._control_lock:
            try:
                if self._asleep:
                    self._asleep = False
                    await self.server.call("resume_memory_occupation", {})
                yield
            except SGLangError as error:
                # If it is paused it stays so, since it may now hold parts of two versions.
                raise await self.server.broken(f"did not load {folder}. {error}") from None

    async def _serve_version(self, version: int) -> None:
        if self._random and (left := self._random & await weight_checksums(self.server)):
            names = sorted({name for _, name, _ in left})
            raise RunError(
                f"After its first update, SGLang still has random weights in {len(names)} "
                f"tensor(s), such as {names[0]}. It may not know their names in this model. If "
                "they are meant to be left out, set rollout.server_args.load-format: auto."
            )
        self._random = set()
        self._version, self._receiving_since = version, None
        if not self._paused:
            await self.server.call("continue_generation", {})

    async def _retract(self) -> None:
        """Pause. Running requests stay open, and compute their cache again when they continue."""
        await self.server.call("pause_generation", {"mode": "retract"})

    async def _sample_chunks(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        try:
            with self._adapters.use_newest() as adapter:
                async with aclosing(self._replies(generation, adapter)) as chunks:
                    async for chunk in chunks:
                        yield chunk
        except SGLangError as error:
            if _KEPT_SET_MISMATCH in str(error):
                raise SamplingAborted(str(error)) from None
            raise

    async def _replies(
        self, generation: Generation, adapter: LoadedAdapter | None
    ) -> AsyncGenerator[Chunk, None]:
        request = self._request_for(generation) | {"lora_path": adapter and adapter.name}
        stop_finder = self._stop_finder(generation)
        version, shape = adapter.version if adapter else self._version, self.model.routing_shape
        reader = ReplyReader(generation, version, shape, stop_finder, keeps_version=bool(adapter))
        try:
            if request["stream"]:
                async with aclosing(self.server.events("generate", request)) as events:
                    async for event in events:
                        found_before = stop_finder.found
                        chunk = reader.read(_meta_in(event))
                        if stop_finder.found and not (found_before or chunk.at_stop_string):
                            # Read on: only the last event tells which weights made each token.
                            await self.server.call("abort_request", {"rid": request["rid"]})
                        yield chunk
            else:
                yield reader.read(_meta_in(await self.server.call("generate", request)))
        except (asyncio.CancelledError, GeneratorExit):
            # The server would notice the closed connection too, but only seconds later.
            async with _best_effort():
                await self.server.call("abort_request", {"rid": request["rid"]})
            raise

    def _request_for(self, generation: Generation) -> dict[str, Any]:
        """The body for /generate. It has no seed, which SGLang would ignore.

        We look for stop strings ourselves, in a stream. The server has no tokenizer, and with one
        it would miss a string that the model spelt in more tokens than the tokenizer would.
        """
        sampling, recording = generation.sampling, generation.recording
        parameters = {
            "temperature": generation.temperature,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "max_new_tokens": sampling.max_new_tokens,
            "stop_token_ids": sorted(self.model.vocabulary.stop_ids),
        }
        if generation.top_k:
            parameters["top_k"] = min(generation.top_k, self.model.vocabulary_size)
        # A short one is not worth it. Another's server may repeat all tokens in every event.
        is_long = sampling.max_new_tokens > 4 * _WATCH_INTERVAL
        is_read_early = bool(sampling.stop or (generation.is_watched and is_long and not self._url))
        if is_read_early and not generation.streaming:
            parameters["stream_interval"] = _STOP_INTERVAL if sampling.stop else _WATCH_INTERVAL
        return {
            # Ids of one length, since an abort matches by prefix.
            "rid": uuid.uuid4().hex,
            "input_ids": generation.tokens,
            "sampling_params": parameters,
            "stream": generation.streaming or is_read_early,
            "priority": -(-generation.priority % _PRIORITIES),
            "return_logprob": True,
            "return_sampling_mask": recording.kept_sets,
            "return_routed_experts": recording.routing,
        }


@asynccontextmanager
async def _best_effort() -> AsyncIterator[None]:
    """For calls whose failure or slowness is ignored."""
    with suppress(ActorBroken, SGLangError, TimeoutError):
        async with asyncio.timeout(_BEST_EFFORT_TIMEOUT_S):
            yield


def _meta_in(reply: bytes) -> Any:
    content = msgspec.json.decode(reply)
    if "meta_info" not in content:
        raise SGLangError(f"SGLang refused the generation: {content}")
    return content["meta_info"]
