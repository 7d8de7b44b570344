"""A group for broadcasts, apart from the process's own: NCCL on GPUs, and gloo otherwise."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import xxhash
from torch import Tensor

from hpc_rl.weights.broadcast.group_spec import BroadcastFailed, GroupSpec

c10d: Any = torch.distributed

# In 64-bit words.
_BLOCK = 1024
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class BroadcastGroup:
    """One member's end of the group. A call that fails or passes `timeout` closes it."""

    def __init__(
        self, store: Any, group_spec: GroupSpec, rank: int, timeout: float, interface: str
    ) -> None:
        self.group_spec = group_spec
        self._timeout = timeout
        self._backend: Any = None
        on_gpu = group_spec.backend == "nccl"
        self.device = torch.device("cuda" if on_gpu else "cpu")
        # On a stream of its own, so that it waits for no training or generation.
        self._stream = torch.cuda.Stream() if on_gpu else None
        # SGLang's prefix and then torch's two, under which a server looks for its peers.
        for prefix in (group_spec.name, f"{group_spec.name}/", f"{self.device.type}/"):
            store = c10d.PrefixStore(prefix, store)
        with self._guarded():
            if on_gpu:
                self._backend = _nccl(store, rank, group_spec.size)
            else:
                self._backend = _gloo(store, rank, group_spec.size, timeout, interface)

    def is_for(self, group_spec: GroupSpec) -> bool:
        return bool(self._backend) and group_spec == self.group_spec

    def broadcast(self, payload: Tensor) -> None:
        """Rank 0's bytes, into every other's tensor. It returns when they have moved."""
        with self._guarded(), torch.cuda.stream(self._stream):
            if self._backend:
                self._backend.broadcast([payload]).wait()
            if self._stream:
                self._stream.synchronize()

    def close(self) -> None:
        """Peers that wait for this member then fail, and don't wait out their limit."""
        backend, self._backend = self._backend, None
        if backend:
            with suppress(RuntimeError):
                backend.abort()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        # gloo keeps its own time. A NCCL call ends only when another thread aborts it.
        alarm = threading.Timer(self._timeout, self.close)
        alarm.daemon = True
        alarm.start()
        try:
            yield
            reason = "" if self._backend else f"it took over {self._timeout:g} s"
        except RuntimeError as error:
            reason = first_sentence(error)
        finally:
            alarm.cancel()
        if reason:
            self.close()
            raise BroadcastFailed(reason)


def first_sentence(error: RuntimeError) -> str:
    """The first sentence, without the place in torch's source."""
    # NCCL gives its reason last.
    text = str(error).rpartition("Last error:")[2].strip() or str(error)
    return re.split(r"\n|\. ", re.sub(r"^\[\S+\] ", "", text))[0] or "a peer has gone"


def digest(payload: Tensor) -> str:
    """A checksum that is cheap on any device: the hash of the sums of the blocks."""
    whole = len(payload) - len(payload) % (8 * _BLOCK)
    sums = payload[:whole].view(torch.int64).view(-1, _BLOCK).sum(1)
    rest = payload[whole:].cpu().numpy().tobytes()
    return xxhash.xxh3_128_hexdigest(sums.cpu().numpy().tobytes() + rest)


def _gloo(store: Any, rank: int, size: int, timeout: float, interface: str) -> Any:
    options = c10d.ProcessGroupGloo._Options()
    options._devices = [c10d.ProcessGroupGloo.create_device(interface=interface)]
    options._timeout = timedelta(seconds=timeout)
    return c10d.ProcessGroupGloo(store, rank, size, options)


def _nccl(store: Any, rank: int, size: int) -> Any:
    options = c10d.ProcessGroupNCCL.Options()
    # Otherwise connecting would have no time limit.
    options.config.blocking = 0
    # The group reads this once. By default its watchdog ends the process when a peer dies.
    before, os.environ[_ERROR_HANDLING] = os.environ.get(_ERROR_HANDLING), "0"
    try:
        return c10d.ProcessGroupNCCL(store, rank, size, options)
    finally:
        del os.environ[_ERROR_HANDLING]
        if before is not None:
            os.environ[_ERROR_HANDLING] = before
