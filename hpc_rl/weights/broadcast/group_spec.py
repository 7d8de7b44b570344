"""What the members of a broadcast agree on beforehand. It needs no torch."""

import math
import os
import socket
from typing import Literal, NamedTuple

from msgspec import Struct

from hpc_rl.cluster.slurm.commands import enclosing_step
from hpc_rl.host import addresses
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.weights.tensor_layout import TensorSpec


class BroadcastFailed(Exception):
    """A member failed or was too slow. The group is gone, and another can be formed."""


class StoreAddress(Struct, frozen=True):
    """Where the sender's store is, at which a broadcast's members find each other."""

    # On the controller's host.
    port: int
    device: str
    # The file, beside the versions, that lists each bucket's tensors.
    layout: str


class GroupSpec(Struct, frozen=True):
    """The process group of a broadcast."""

    # A group lasts for as long as this stays the same.
    name: str
    backend: Literal["nccl", "gloo"]
    # The sender, which is rank 0, and all the engines' ranks.
    size: int


class GroupMember(NamedTuple):
    """One engine's place in a broadcast."""

    group_spec: GroupSpec
    host: str
    port: int
    # The first of its ranks.
    rank: int
    timeout: float
    buckets: list[list[TensorSpec]]


def interface_for(cluster: ClusterSettings) -> str:
    """Left alone, gloo goes by the host's name, which may resolve to loopback."""
    local = cluster.executor == "local"
    address = addresses.LOOPBACK if local else addresses.own_addresses(cluster.interface)[0]
    return addresses.interface_of(address)


def configure_nccl(job: Job) -> None:
    """Call it before this process first uses NCCL."""
    if job.cluster.interface:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", job.cluster.interface)
    if job.weights.via == "broadcast":
        # SGLang turns these off for itself, and peers that differ in them can't connect.
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        if step := enclosing_step():
            # Jobs on one node can't see each other's GPUs, so NCCL must take them for two hosts.
            os.environ.setdefault("NCCL_HOSTID", f"{socket.gethostname()}-{step}")
        # The only limit on a group that is still connecting.
        os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(math.ceil(job.weights.timeout)))
