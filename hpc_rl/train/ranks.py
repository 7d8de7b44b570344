"""The trainer's processes, and what they do together."""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from hpc_rl.stats import Stats, merge

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Processes and their collectives, which all call in the same order. `Ranks()` is one CPU."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    _resources: ExitStack = field(default_factory=ExitStack, repr=False)
    # None stands for all of the trainer's ranks.
    group: dist.ProcessGroup | None = None

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def sum_tensor(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(total := tensor.clone(), group=self.group)
        return total

    def gather(self, value: T, kind: type[T]) -> list[T]:
        """Each rank's value, in rank order. They travel as msgpack: torch's own way is pickle."""
        if self.size == 1:
            return [value]
        data = bytearray(msgspec.msgpack.encode(value))
        lengths = self.sum([len(data) if rank == self.rank else 0 for rank in range(self.size)])
        mine = torch.frombuffer(data.ljust(int(max(lengths))), dtype=torch.uint8).to(self.device)
        parts = [torch.empty_like(mine) for _ in lengths]
        dist.all_gather(parts, mine, self.group)
        return [
            msgspec.msgpack.decode(part[: int(length)].cpu().numpy().tobytes(), type=kind)
            for part, length in zip(parts, lengths, strict=True)
        ]

    def merge(self, stats: Stats) -> Stats:
        return merge(self.gather(stats, Stats))

    def barrier(self) -> None:
        # Reading a result waits on the host too, which NCCL's calls alone do not.
        self.sum([0])

    def close(self) -> None:
        self._resources.close()

    def _reduce(self, values: Sequence[float], op: dist.ReduceOp.RedOpType) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, op, self.group)
        return tensor.tolist()


class Mesh(NamedTuple):
    """The ways in which a back end groups the ranks."""

    # All of them. They share the writing of checkpoints and weights.
    world: Ranks
    # Those that train on different groups. They divide a batch and merge its statistics.
    data: Ranks
    # Those that train on the same groups, and divide each row.
    sequence: Ranks = Ranks()


def mesh_of(world: Ranks, sequence_parallel: int) -> Mesh:
    """A collective. Neighbours share a row: they exchange the most, and likely share a node."""
    if sequence_parallel == 1:
        return Mesh(world, world)
    table = torch.arange(world.size).view(-1, sequence_parallel)

    def own_row_of(rows: list[list[int]]) -> Ranks:
        group, _ = dist.new_subgroups_by_enumeration(rows)
        return Ranks(group.rank(), group.size(), world.device, group=group)

    return Mesh(world, own_row_of(table.T.tolist()), own_row_of(table.tolist()))


def join_ranks(rank: int, size: int, local_rank: int, store: Any, timeout: float) -> Ranks:
    """Meet the others through `store`. No collective waits longer than `timeout` seconds."""
    device = _claim_device(local_rank)
    limit = timedelta(seconds=timeout)
    # The groups that a back end makes later take these defaults, not the first group's limit.
    vars(dist.distributed_c10d).update(default_pg_timeout=limit, default_pg_nccl_timeout=limit)
    with ExitStack() as resources:
        if device.type == "cuda":
            _keep_extensions_private(resources)
        else:
            _keep_gloo_from_spinning()
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=rank,
            world_size=size,
            timeout=limit,
            device_id=device if device.type == "cuda" else None,
        )
        resources.callback(dist.destroy_process_group)
        return Ranks(rank, size, device, resources.pop_all())


def _claim_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Where Slurm binds GPUs to tasks, each task sees only its own, as number 0.
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        # Rows of many lengths fragment memory. Not as a variable, which would reach a colocated
        # engine and break its memory saver.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    return device


def _keep_extensions_private(resources: ExitStack) -> None:
    """A killed build of a torch extension leaves a lock behind, which hangs the next start."""
    if (name := "TORCH_EXTENSIONS_DIR") not in os.environ:
        os.environ[name] = resources.enter_context(
            tempfile.TemporaryDirectory(prefix="hpc-rl-compile-", ignore_cleanup_errors=True)
        )
        resources.callback(os.environ.pop, name, None)


def _keep_gloo_from_spinning() -> None:
    """On busy cores its socket thread preempts the one that holds its lock, and spins on that.

    Batch threads preempt nobody when they wake. Those that are started later inherit this.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
