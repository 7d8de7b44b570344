"""The process of one replica, of the policy or of a served model."""

import asyncio
import logging
import os
import time
from functools import partial

from msgspec.structs import replace

from hpc_rl.cluster.job_env import PLACEMENT_VARIABLE, STOP_SIGNALS, Placement, current_placement
from hpc_rl.cluster.resources import job_of, layout_of, replica_nodes
from hpc_rl.cluster.watchdog import ABSENCE_FACTOR, Watchdog
from hpc_rl.roles.failure import end_run
from hpc_rl.roles.family import family_of
from hpc_rl.roles.process_setup import KERNELS, MODULES, logging_in_a_thread, use_node_caches
from hpc_rl.roles.replica_supervisor import exit_reason_name
from hpc_rl.rollout.protocol import served
from hpc_rl.rollout.protocol.messages import Serving, describe_error
from hpc_rl.rollout.replica.actor_supervisor import GaveUp
from hpc_rl.rollout.replica.blocking import interrupt_blockers
from hpc_rl.rollout.replica.node_group import NodeGroup
from hpc_rl.rollout.replica.worker import Worker
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Ending, ExitReason, Role, Slot, State, served_name
from hpc_rl.weights.broadcast.group_spec import interface_for

log = logging.getLogger(__name__)

# Slurm kills a job 10 to 30 s after its notice.
_HANDING_IN_SECONDS = 5
# For so much of that, its rollouts go on.
_FINISHING_SECONDS = 2
_UNREACHABLE = (
    "The controller is alive, but none of its addresses answers from here. "
    "Set cluster.interface to a network that all nodes share."
)


def main(run: RunDir, index: str, role: Role = "rollout") -> int:
    use_node_caches(*MODULES, *KERNELS)
    place = current_placement()
    # The exit reason of a forked replica is for its parent, and not for the whole job.
    name = (
        exit_reason_name(place.job_id, int(index))
        if PLACEMENT_VARIABLE in os.environ
        else place.job_id
    )
    run.clear_exit_reason(name)
    state = run.state.read()
    try:
        with logging_in_a_thread():
            # Not asyncio.run, which would wait for tasks and threads that may never end.
            serving = _serve(run, state, Slot(role, int(index)), place, name)
            exit_reason = asyncio.new_event_loop().run_until_complete(serving)
    except GaveUp as error:
        exit_reason = ExitReason("gave up", str(error))
    except Exception as error:
        exit_reason = ExitReason("crash", describe_error(error))
    if run.is_gone(state.label):
        log.error("Leaving. %s has been deleted or moved.", run.path)
        return 1
    log.info("Leaving. %s", exit_reason.reason)
    if not run.state.read().ending:
        run.write_exit_reason(name, exit_reason)
    return int(exit_reason.cause in ("gave up", "crash"))


async def _serve(run: RunDir, state: State, slot: Slot, place: Placement, name: str) -> ExitReason:
    if state.ending:
        return ExitReason("notice", "The run has ended.")
    job, job_id = job_of(state.job, slot.role), place.job_id
    if model := served_name(slot.role):
        build_served = partial(family_of(job).build_served, job, state.inputs.served[model])
        worker = Worker(run, job, slot.index, job_id, build_served)
        address, _server = await served.listen(run, job.cluster, model, worker.supervisor.answer)
        worker.serving = Serving(model, address)
    else:
        worker = await _rollout_worker(run, state, slot.index, place)
    endings = [
        asyncio.create_task(_until_finished(worker)),
        asyncio.create_task(_until_notice(run, name, worker)),
        asyncio.create_task(_until_unneeded(run, replace(state, job=job), job_id, worker)),
    ]
    supervising = asyncio.create_task(worker.supervisor.supervise())
    helpers = [
        asyncio.create_task(worker.stay_connected()),
        asyncio.create_task(_keep_saving(worker, job.cluster.silence_limit / 2)),
        asyncio.create_task(
            interrupt_blockers(min(job.rollout.timeout, job.cluster.silence_limit / 2))
        ),
    ]
    done, _ = await asyncio.wait([*endings, supervising, *helpers], return_when="FIRST_COMPLETED")
    supervising.cancel()
    await asyncio.wait([supervising], timeout=_HANDING_IN_SECONDS)
    exit_reason = done.pop().result()
    assert isinstance(exit_reason, ExitReason)
    return exit_reason


async def _rollout_worker(run: RunDir, state: State, index: int, place: Placement) -> Worker:
    job, node_group = state.job, None
    if (nodes := replica_nodes(job)) > 1:
        node_group = NodeGroup(nodes, ABSENCE_FACTOR * job.cluster.silence_limit)
        await node_group.listen(run, index, place.launch, job.cluster.interface)
    elif job.weights.via == "broadcast":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_for(job.cluster))
    family = family_of(job)
    build_actor = partial(family.build_actor, job, state.inputs, index, node_group)
    return Worker(run, job, index, place.job_id, build_actor, family.MAX_RUNNING_TASKS)


async def _until_finished(worker: Worker) -> ExitReason:
    await worker.finished.wait()
    return ExitReason("dismissed", "It has nothing left to hand in.")


async def _until_notice(run: RunDir, name: str, worker: Worker) -> ExitReason:
    signalled = asyncio.Event()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    await signalled.wait()
    exit_reason = ExitReason("notice", "It was given notice.")
    if not (await asyncio.to_thread(run.state.read)).ending:
        # Now, since the kill may come first.
        await asyncio.to_thread(run.write_exit_reason, name, exit_reason)
        worker.drain()
        worker.supervisor.save_progress(growth=1)
        await asyncio.sleep(_FINISHING_SECONDS)
        worker.supervisor.hand_back()
        await asyncio.sleep(_HANDING_IN_SECONDS - _FINISHING_SECONDS)
    return exit_reason


async def _keep_saving(worker: Worker, interval: float) -> None:
    """Against a death with no notice."""
    while True:
        await asyncio.sleep(interval)
        if worker.connected:
            worker.supervisor.save_progress()


async def _until_unneeded(run: RunDir, state: State, job_id: str, worker: Worker) -> ExitReason:
    """Without a controller, a replica has the trainer resubmitted, and waits up to a limit."""
    # In the trainer's own job it is never idle, and has that job ended if the controller hangs.
    has_own_job, label = layout_of(state.job) == "array", state.label
    watch, has_connected = (
        await asyncio.to_thread(Watchdog, run, job_id if has_own_job else None),
        False,
    )
    alone_since = cut_off_since = time.monotonic()
    while True:
        checked_at = time.monotonic()
        await asyncio.sleep(min(1, watch.reconciler.executor.poll_seconds))
        now = time.monotonic()
        if worker.connected:
            alone_since, cut_off_since, has_connected = now, now, True
            continue
        state = await asyncio.to_thread(run.state.read)
        overdue, limit = now - alone_since > state.idle_limit, state.job.cluster.silence_limit
        if state.ending or state.label != label:
            return ExitReason("notice", "The run has ended.")
        await asyncio.to_thread(watch.poll, cut_off=True)
        # Only dials that fail while the heartbeat goes on count. A replica held up by the
        # filesystem makes none, and what it saw before says nothing of the time since.
        if watch.silence > limit or time.monotonic() - checked_at > limit:
            cut_off_since = time.monotonic()
        elif worker.last_unanswered - cut_off_since > 3 * limit:
            return ExitReason("crash", _UNREACHABLE)
        if state.attached:
            # No job can stand in for a user's program, so without it the run is over.
            heartbeat = await asyncio.to_thread(run.heartbeat.resolve) if has_connected else None
            if overdue or (heartbeat and not heartbeat.trainer.may_live()):
                gone = Ending("interrupted", "The program that started it has gone.")
                await asyncio.to_thread(end_run, run, state.term, job_id, gone)
        elif overdue and has_own_job:
            return ExitReason(
                "idle", f"No trainer came in {state.idle_limit:g} s.", state.missed + 1
            )
