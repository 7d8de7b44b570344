"""The engine that uses an SGLang server: one that it starts, or one of `rollout.servers`."""

import asyncio
import dataclasses
import math
import os
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from hpc_rl.errors import RunError
from hpc_rl.host.addresses import allow_many_connections
from hpc_rl.lm.engines.engine import Engine, EnginePlacement, ServedModel
from hpc_rl.lm.engines.generation import NO_RECORDING, Chunk, Generation, recording_for
from hpc_rl.lm.engines.sglang import KEY_VARIABLE
from hpc_rl.lm.engines.sglang.client import BroadcastClient, SGLangClient, SGLangError
from hpc_rl.lm.engines.sglang.reply import ReplyReader
from hpc_rl.lm.engines.sglang.server import PortTaken, SGLangServer, server_options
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

    @property
    def address(self) -> str:
        return urlsplit(self.server.url).netloc

    async def start(self) -> None:
        # Each running generation holds a connection, here and in the server.
        allow_many_connections()
        await (self._attach(self._url) if self._url else self._launch())
        self._broadcast = BroadcastClient(self.server)
        await self._try_recording()

    async def load(self, folder: Path, version: int, *, partial: bool = False) -> None:
        # SGLang would take a missing folder for a name on the hub.
        await asyncio.to_thread(os.listdir, folder)
        update = {"model_path": str(folder), "weight_version": str(version), "flush_cache": True}
        if server_options(self._rollout).get("load-format") == "dummy":
            update["load_format"] = "auto"
        async with self._control_lock:
            try:
                with self._timing_pause():
                    if self._asleep:
                        self._asleep = False
                        await self.server.call("resume_memory_occupation", {})
                    await self._retract()
                    await self.server.call("update_weights_from_disk", update)
                    await self._serve_version(version)
            except SGLangError as error:
                # It stays paused, since it may now hold parts of two versions.
                raise await self.server.broken(f"did not load {folder}. {error}") from None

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
                await self._call_best_effort("continue_generation", {})
            await self.server.close()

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
            await self.generate(
                Sample(tokens=[0]), Sampling(top_p=0.5, max_new_tokens=1), 0, recording
            )
        except SGLangError as error:
            keys = {"top_p_replay": recording.kept_sets, "routing_replay": recording.routing}
            asked = [f"rollout.{key}" for key, on in keys.items() if on]
            raise RunError(
                f"The SGLang server at {self.address} can't do {' and '.join(asked)}. {error}\n"
                "Change the server, or turn that off."
            ) from None

    async def _serve_version(self, version: int) -> None:
        self._version, self._receiving_since = version, None
        if not self._paused:
            await self.server.call("continue_generation", {})

    async def _retract(self) -> None:
        """Pause. Running requests stay open, and compute their cache again when they continue."""
        await self.server.call("pause_generation", {"mode": "retract"})

    async def _sample_chunks(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        request = self._request_for(generation)
        stop_finder = self._stop_finder(generation)
        reader = ReplyReader(generation, self._version, self.model.routing_shape, stop_finder)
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
            await self._call_best_effort("abort_request", {"rid": request["rid"]})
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
        if sampling.stop and not generation.streaming:
            parameters["stream_interval"] = _STOP_INTERVAL
        return {
            # Ids of one length, since an abort matches by prefix.
            "rid": uuid.uuid4().hex,
            "input_ids": generation.tokens,
            "sampling_params": parameters,
            "stream": generation.streaming or bool(sampling.stop),
            "return_logprob": True,
            "return_sampling_mask": recording.kept_sets,
            "return_routed_experts": recording.routing,
        }

    async def _call_best_effort(self, route: str, body: dict[str, Any]) -> None:
        """A call whose failure or slowness is ignored."""
        with suppress(ActorBroken, SGLangError, TimeoutError):
            async with asyncio.timeout(_BEST_EFFORT_TIMEOUT_S):
                await self.server.call(route, body)


def _meta_in(reply: bytes) -> Any:
    content = msgspec.json.decode(reply)
    if "meta_info" not in content:
        raise SGLangError(f"SGLang refused the generation: {content}")
    return content["meta_info"]
