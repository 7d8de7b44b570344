"""The process of one trainer rank."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from subprocess import TimeoutExpired
from typing import TYPE_CHECKING

import msgspec

from hpc_rl.cluster.job_env import STOP_SIGNALS, Placement, current_placement
from hpc_rl.host import addresses
from hpc_rl.host.children import Child
from hpc_rl.roles import out_of_memory
from hpc_rl.roles.failure import record_failure
from hpc_rl.roles.family import family_of
from hpc_rl.roles.process_setup import KERNELS, MODULES, use_node_caches
from hpc_rl.roles.replica_supervisor import colocated_replicas
from hpc_rl.rollout.protocol.client import ControllerClient
from hpc_rl.rollout.protocol.requests import Join, JoinReply, Quit
from hpc_rl.rollout.protocol.wire import Disconnected
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import State
from hpc_rl.weights.broadcast.group_spec import configure_nccl

if TYPE_CHECKING:
    from hpc_rl.train.loop import TrainingLoop
    from hpc_rl.train.ranks import Ranks

log = logging.getLogger(__name__)

# For the controller to shut down the replicas and cancel the other jobs.
_SHUTDOWN_SECONDS = 120


def main(run: RunDir) -> int:
    use_node_caches(*MODULES, *KERNELS)
    place, state = current_placement(), run.state.read()
    controller = start_controller(run, place) if place.rank == 0 else None

    def forward_signal(*_: object) -> None:
        # The controller tells every rank when to stop. Not all launchers signal it themselves.
        if controller:
            controller.terminate()

    for number in STOP_SIGNALS:
        signal.signal(number, forward_signal)
    try:
        with joined(run, state, place, controller, state.job.callbacks) as loop:
            while not loop.done:
                loop.step()
    except Disconnected as error:
        log.error("The controller has gone: %s", error)
        return 1
    except Exception as error:
        record_failure(run, state.term, place.job_id, error)
        return 1
    return wait_for(controller) if controller else 0


def start_controller(run: RunDir, place: Placement) -> Child:
    arguments = ["controller", str(run.path), msgspec.json.encode(place).decode()]
    return Child([sys.executable, "-uPm", "hpc_rl.roles.main", *arguments])


def wait_for(controller: Child) -> int:
    with suppress(TimeoutExpired):
        controller.wait(_SHUTDOWN_SECONDS)
    controller.stop()
    return abs(controller.returncode)


@contextmanager
def joined(
    run: RunDir,
    state: State,
    place: Placement,
    controller: Child | None,
    callbacks: Iterable[object],
) -> Iterator["TrainingLoop"]:
    """Join the controller and the other ranks, and restore the run's newest checkpoint.

    After an exception nothing is closed: the cause is to be recorded before others see an effect.
    """
    # Only now, so that the controller and the replicas start while torch is imported.
    import torch

    from hpc_rl.train.backends.base import create_backend
    from hpc_rl.train.callbacks import Callbacks
    from hpc_rl.train.learner import Learner
    from hpc_rl.train.loop import TrainingLoop
    from hpc_rl.train.step_settings import StepSettings

    job, resources = state.job, ExitStack()
    client = resources.enter_context(closing(_connect(run, state, place, controller)))
    configure_nccl(job)
    ranks, reply = _join_ranks(client, state, place)
    resources.callback(ranks.close)
    # Hosts may not all see the record yet.
    crashes = int(ranks.max([out_of_memory.crashes_so_far(run, job)])[0])
    job = out_of_memory.with_safer_settings(job, crashes, ranks.size)
    try:
        backend = resources.enter_context(closing(create_backend(job.trainer, ranks)))
        settings = StepSettings(job, state.revisions, reply)
        torch.manual_seed(state.inputs.first_seed(job))
        build = family_of(job).build_objective
        objective = build(settings.job_to_build(), state.inputs, backend.sharding)
        learner = Learner(objective, backend, job.trainer, job.seed)
        resources.enter_context(colocated_replicas(run, job, place))
        hooks = Callbacks(callbacks if place.rank == 0 else ())
        loop = TrainingLoop(run, job, learner, client, reply, settings, hooks)
        yield loop
    except torch.OutOfMemoryError:
        out_of_memory.record_crash(run, state.job, crashes + 1)
        raise
    with resources:
        loop.close()
        client.tell(Quit())


def _connect(
    run: RunDir, state: State, place: Placement, controller: Child | None
) -> ControllerClient:
    """Waits for a heartbeat from this start of the job. An earlier start's may still be there."""
    limit = state.job.cluster.silence_limit
    deadline = time.monotonic() + state.job.trainer.step_timeout
    while time.monotonic() < deadline and not (controller and controller.poll() is not None):
        heartbeat = run.heartbeat.resolve()
        if heartbeat and heartbeat.address.launch == place.launch:
            return ControllerClient(heartbeat.address, run.secret(), limit)
        time.sleep(0.1)
    raise Disconnected("it did not start")


def _join_ranks(
    client: ControllerClient, state: State, place: Placement
) -> tuple["Ranks", JoinReply]:
    import torch.distributed as dist

    from hpc_rl.train.ranks import join_ranks

    # The controller's time limit should strike first, since it can say what the trainer was doing.
    limit = state.job.trainer.step_timeout + 30
    listener = addresses.listener(loopback=place.nodes == 1) if place.rank == 0 else None
    remote = not addresses.is_own(client.peer_address)
    dialled = client.peer_address if remote else None
    port = listener.getsockname()[1] if listener else 0
    reply = client.ask(Join(place.rank, place.ranks, dialled, port), JoinReply)
    host = dialled or reply.store_host or addresses.LOOPBACK
    # Left alone, gloo goes by the host's name, which may resolve to loopback.
    interface = addresses.interface_of(client.own_address if remote else host)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store = dist.TCPStore(  # type: ignore[attr-defined]
        host,
        reply.store_port,
        place.ranks,
        is_master=bool(listener),
        timeout=timedelta(seconds=limit),
        master_listen_fd=listener.detach() if listener else None,
    )
    ranks = join_ranks(place.rank, place.ranks, place.local_rank, store, limit)
    return ranks, reply
