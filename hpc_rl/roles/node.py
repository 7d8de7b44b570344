"""The process that a job starts on a node that has several replicas, or a part of one."""

import asyncio
import os
import signal
import threading
import time
from contextlib import closing, suppress
from functools import partial

from hpc_rl.cluster import job_env, resources
from hpc_rl.cluster.job_env import STOP_SIGNALS, Placement, current_placement, visible_gpus
from hpc_rl.roles.family import family_of
from hpc_rl.roles.replica_supervisor import POLL_SECONDS, NodeShare, ReplicaSupervisor
from hpc_rl.rollout.replica import node_group
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import ExitReason
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.weights.broadcast.group_spec import configure_nccl

# After a notice, for the first node to hand in what the replica has.
_GRACE_SECONDS = 6


def main(run: RunDir, first_of_job: str) -> int:
    place, job = current_placement(), run.state.read().job
    count = resources.replicas_per_node(job)
    position, node = divmod(place.rank, resources.replica_nodes(job))
    first = int(first_of_job) + position * count
    if resources.replica_nodes(job) > 1:
        configure_nccl(job)
    if node:
        asyncio.new_event_loop().run_until_complete(_follow(run, place, first, node))
        return 0
    threads = int(os.environ.get("OMP_NUM_THREADS", 1))
    shares = share_out(job, count, visible_gpus(), sorted(os.sched_getaffinity(0)), threads)
    _run_replicas(run, place, dict(enumerate(shares, first)))
    return 0


def share_out(
    job: Job, count: int, gpus: list[str], cores: list[int], threads: int
) -> list[NodeShare]:
    """GPUs and cores in order, since neighbours share a socket. Too few cores are shared."""
    if count == 1:
        return [NodeShare()]
    tp, size = parse_backend(job.rollout.backend).tp, max(1, len(cores) // count)
    if "OMP_NUM_THREADS" not in job.cluster.env:
        threads = max(1, threads // count)
    return [
        NodeShare(
            {
                "CUDA_VISIBLE_DEVICES": ",".join(gpus[n * tp :][:tp]),
                "OMP_NUM_THREADS": str(threads),
            },
            frozenset(cores[n * size % len(cores) :][:size]),
        )
        for n in range(count)
    ]


def _run_replicas(run: RunDir, place: Placement, shares: dict[int, NodeShare]) -> None:
    signalled = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: signalled.set())
    # A heterogeneous job is the trainer's, which says when and why it ends.
    owns_job = resources.layout_of(run.state.read().job) == "array"
    if owns_job:
        run.clear_exit_reason(place.job_id)
    with closing(ReplicaSupervisor(run, place, shares)) as supervisor:
        while not (signalled.is_set() or supervisor.exit_reason) and (
            supervisor.has_work or not owns_job
        ):
            supervisor.poll()
            time.sleep(POLL_SECONDS)
        if owns_job and not run.state.read().ending:
            run.write_exit_reason(place.job_id, supervisor.exit_reason or ExitReason("notice"))


async def _follow(run: RunDir, place: Placement, index: int, node: int) -> None:
    signalled = asyncio.Event()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    state = run.state.read()
    log = job_env.log_file(run, "rollout", place.job_id, place.rank)
    launcher = await asyncio.to_thread(
        family_of(state.job).build_follower, state.job, state.inputs, node
    )
    following = asyncio.create_task(
        node_group.follow(run, index, place.launch, launcher, partial(job_env.log_tail, log))
    )
    await asyncio.wait(
        [following, asyncio.create_task(signalled.wait())], return_when="FIRST_COMPLETED"
    )
    with suppress(TimeoutError):
        await asyncio.wait_for(following, _GRACE_SECONDS)
