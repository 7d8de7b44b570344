"""The receiving end of a broadcast, for an engine in this process."""

import os
from datetime import timedelta

import torch
from torch import Tensor

from hpc_rl.weights.broadcast.group_spec import BroadcastFailed, GroupMember
from hpc_rl.weights.broadcast.process_group import BroadcastGroup, c10d, digest, first_sentence
from hpc_rl.weights.buckets import unpacked
from hpc_rl.weights.disk.version_folders import seal_of


class Receiver:
    """Receives broadcasts. Its methods block, and raise BroadcastFailed."""

    def __init__(self) -> None:
        self._group: BroadcastGroup | None = None

    def join_group(self, member: GroupMember) -> None:
        if self._group and self._group.is_for(member.group_spec):
            return
        self.close()
        try:
            store = c10d.TCPStore(
                member.host, member.port, timeout=timedelta(seconds=member.timeout)
            )
        except RuntimeError as error:
            raise BroadcastFailed(first_sentence(error)) from None
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "lo").partition(",")[0]
        self._group = BroadcastGroup(
            store, member.group_spec, member.rank, member.timeout, interface
        )

    def receive(self, member: GroupMember) -> tuple[dict[str, Tensor], str]:
        """The tensors by name, and the checksum of what came."""
        group = self._group
        assert group
        tensors: dict[str, Tensor] = {}
        digests = {}
        for number, entries in enumerate(member.buckets):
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
