"""The engine that runs a `transformers` model in a thread of the replica's process."""

import asyncio
import traceback
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from hpc_rl.fs.checksums import Damaged
from hpc_rl.lm.engines.engine import Backlog, Engine, ServedModel
from hpc_rl.lm.engines.generation import Chunk, Generation
from hpc_rl.lm.engines.torch.decoder import Decoder, DecodeRequest
from hpc_rl.lm.engines.torch.network import (
    RoutingRecorder,
    checked_weights,
    load_model,
    read_weights,
)
from hpc_rl.lm.engines.torch.scoring import load_classifier, sequence_logits, token_logprobs
from hpc_rl.lm.model.lora_merge import AdapterFiles, read_adapter
from hpc_rl.lm.model.probe import score_probe
from hpc_rl.rollout.actor import ActorBroken
from hpc_rl.weights.broadcast.group_spec import GroupMember
from hpc_rl.weights.broadcast.receiver import Receiver

T = TypeVar("T")


class TorchEngine(Engine):
    """The built-in engine. Only one thread touches the model, so updates fall between steps."""

    _decoder: Decoder

    def __init__(self, model: ServedModel, max_sequences: int, records_routing: bool) -> None:
        super().__init__(model)
        self._max_sequences = max_sequences
        self._records_routing = records_routing
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._arrived: list[DecodeRequest] = []
        # Each queue gets the request's number of tokens so far, and whether it has finished.
        self._waiting: dict[DecodeRequest, asyncio.Queue[tuple[int, bool]]] = {}
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._stepping: asyncio.Task[None] | None = None
        self._failure: str | None = None
        self._receiver = Receiver()
        self._received: tuple[dict[str, torch.Tensor], str] | None = None

    @property
    def busy(self) -> bool:
        return self._stepping is not None and not self._stepping.done()

    async def start(self) -> None:
        await self._in_thread(self._open)

    async def load(self, folder: Path, version: int) -> None:
        self._raise_if_failed()
        self._received = None
        weights = await asyncio.to_thread(read_weights, folder)
        await self._in_thread(self._replace, weights, version, f"in {folder}")

    async def load_adapter(self, folder: Path, version: int) -> None:
        self._raise_if_failed()
        adapter = await asyncio.to_thread(read_adapter, folder)
        await self._in_thread(self._replace_adapter, adapter, version)

    async def backlog(self) -> Backlog:
        return Backlog(self._decoder.waiting, self._decoder.steps)

    async def join_group(self, member: GroupMember) -> None:
        await asyncio.to_thread(self._receiver.join_group, member)

    async def receive(self, member: GroupMember, version: int) -> None:
        """The weights go into separate memory, so generation continues."""
        self._received = None
        self._received = await asyncio.to_thread(self._receiver.receive, member)

    async def commit(self, version: int, seal: str) -> None:
        self._raise_if_failed()
        received, self._received = self._received, None
        if not received or received[1] != seal:
            raise Damaged("the checksum of what was received is not that of what was sent")
        await self._in_thread(self._replace, received[0], version, "that were broadcast")

    async def probe(self) -> Sequence[float]:
        return await self._in_thread(score_probe, self._decoder.network)

    async def sleep(self) -> None:
        await self._in_thread(self._decoder.network.cpu)
        torch.cuda.empty_cache()

    async def set_version(self, version: int) -> None:
        self._raise_if_failed()
        await self._in_thread(self._decoder.set_version, version)

    async def pause(self) -> None:
        self._unpaused.clear()
        # This gets its turn in the thread when the step under way has ended.
        await self._in_thread(self._raise_if_failed)

    async def resume(self) -> None:
        self._unpaused.set()

    async def close(self) -> None:
        self._fail("The torch engine was closed.")
        self._receiver.close()
        self._received = None
        if self._stepping:
            self._stepping.cancel()
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)
        # The next engine may need this one's GPU memory.
        for name in ("_decoder", "_classifier"):
            vars(self).pop(name, None)

    async def _sample_chunks(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        self._raise_if_failed()
        request = DecodeRequest(generation, self._stop_finder(generation))
        self._arrived.append(request)
        self._waiting[request] = asyncio.Queue()
        if not self.busy:
            self._stepping = asyncio.create_task(self._step_while_busy())
        try:
            given, done = 0, False
            while not done:
                sampled, done = await self._waiting[request].get()
                self._raise_if_failed()
                with_experts = done and generation.recording.routing
                experts = np.concatenate(request.experts) if with_experts else None
                at_stop_string = done and request.stop_finder.found
                yield Chunk(request.sampled[given:sampled], experts, (), at_stop_string)
                given = sampled
        finally:
            request.done = True
            del self._waiting[request]

    async def _token_logprobs(self, tokens: list[int], start: int) -> list[float]:
        return await self._in_thread(token_logprobs, self._decoder.network, tokens, start)

    async def _classify(self, tokens: list[int]) -> list[float]:
        return await self._in_thread(sequence_logits, self._classifier, tokens)

    async def _step_while_busy(self) -> None:
        try:
            while self._arrived or self._decoder.busy:
                while not self._unpaused.is_set():
                    await self._unpaused.wait()
                arrived, self._arrived = self._arrived, []
                for request in await self._in_thread(self._step, arrived):
                    if progress := self._waiting.get(request):
                        progress.put_nowait((len(request.sampled), request.done))
        except Exception:
            self._fail(self._failure or f"The torch engine failed:\n{traceback.format_exc()}")

    def _open(self) -> None:
        if self.model.is_classifier:
            self._classifier = load_classifier(self.model)
            return
        network = load_model(self.model)
        routing = RoutingRecorder(network, self.model) if self._records_routing else None
        self._decoder = Decoder(
            network, self.model.vocabulary.stop_ids, self._max_sequences, routing
        )

    def _step(self, arrived: list[DecodeRequest]) -> list[DecodeRequest]:
        self._raise_if_failed()
        return self._decoder.step(arrived)

    def _replace_adapter(self, adapter: AdapterFiles, version: int) -> None:
        with self._timing_pause():
            self._decoder.network.to(self.model.device)
            self._decoder.replace_adapter(adapter, version)

    def _replace(self, weights: dict[str, torch.Tensor], version: int, origin: str) -> None:
        with self._timing_pause():
            network = self._decoder.network.to(self.model.device)
            weights = checked_weights(weights, network, origin)
            try:
                self._decoder.replace_weights(weights, version)
            except Exception as error:
                self._failure = (
                    f"The torch engine loaded only part of the weights {origin}: {error}"
                )
                raise ActorBroken(self._failure) from error

    def _fail(self, reason: str) -> None:
        self._failure = reason
        for progress in self._waiting.values():
            progress.put_nowait((0, True))

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise ActorBroken(self._failure)

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))
