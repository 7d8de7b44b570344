"""For supervised training, where no replica makes groups: the controller reads them from rows."""

import asyncio
from collections.abc import Callable

from hpc_rl.rollout.actor import Group
from hpc_rl.rollout.admission import AdmissionWindow
from hpc_rl.rollout.controller.dispatcher import Dispatcher
from hpc_rl.rollout.controller.training.evaluations import Evaluations
from hpc_rl.rollout.data_order import DataOrder
from hpc_rl.rundir.journal.records import FinishedTask, IssuedTask, Task
from hpc_rl.rundir.journal.writer import Journal

ReadGroup = Callable[[Task], Group]

_NO_REPLICA = -1
# So that ranks can fetch a batch during the step before it.
_STEPS_AHEAD = 2


async def feed_labels(
    read: ReadGroup,
    order: DataOrder,
    window: AdmissionWindow,
    journal: Journal,
    evaluations: Evaluations,
    dispatcher: Dispatcher,
) -> None:
    """Runs until it is cancelled. Groups are journalled, so replay and audit work as ever."""
    ledger, size = journal.ledger, window.batch_size

    def accepted() -> int:
        return ledger.batched * size + len(ledger.finished)

    def next_ids() -> range:
        if evaluations.are_too_many:
            return range(0)
        room = min(ledger.batched + _STEPS_AHEAD, window.steps) * size - accepted()
        return range(ledger.cursor, ledger.cursor + room - len(ledger.lost))

    while True:
        await dispatcher.wait_until(lambda: ledger.lost or next_ids())
        tasks = [*sorted(ledger.lost, key=lambda task: task.id), *map(order.task, next_ids())]
        groups = await asyncio.to_thread(list, map(read, tasks))
        for task, group in zip(tasks, groups, strict=True):
            # No weights made it. This version makes it due at its own step.
            version = accepted() // size
            journal.append(IssuedTask(task, _NO_REPLICA, version))
            journal.append(FinishedTask(task, version, group.cost, journal.store(group.data)))
