"""The receiving end of a broadcast, for an engine in this process."""

import os
from datetime import timedelta

import torch
from torch import Tensor

from hpc_rl.weights.buckets import unpacked
from hpc_rl.weights.collective import Group, c10d, digest, gist
from hpc_rl.weights.disk import seal_of
from hpc_rl.weights.meeting import Interrupted, Seat


class Receiver:
    """Its methods block, and raise Interrupted."""

    def __init__(self) -> None:
        self._group: Group | None = None

    def meet(self, seat: Seat) -> None:
        if self._group and self._group.is_for(seat.meeting):
            return
        self.close()
        try:
            store = c10d.TCPStore(seat.host, seat.port, timeout=timedelta(seconds=seat.timeout))
        except RuntimeError as error:
            raise Interrupted(gist(error)) from None
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "lo").partition(",")[0]
        self._group = Group(store, seat.meeting, seat.rank, seat.timeout, interface)

    def receive(self, seat: Seat) -> tuple[dict[str, Tensor], str]:
        """The tensors by name, and the checksum of what came."""
        group = self._group
        assert group
        tensors: dict[str, Tensor] = {}
        digests = {}
        for number, entries in enumerate(seat.buckets):
            size = sum(entry.size for entry in entries)
            payload = torch.empty(size, dtype=torch.uint8, device=group.device)
            if payload.is_cuda:
                # Kernels that are still queued may be using that memory.
                torch.cuda.current_stream().synchronize()
            group.broadcast(payload)
            tensors |= unpacked(entries, payload)
            digests[str(number)] = digest(payload)
        return tensors, seal_of(digests)

    def close(self) -> None:
        if self._group:
            self._group.close()
        self._group = None
