"""What a RolloutController leaves in its folder for other tools."""

from collections.abc import Mapping

import msgspec

from hpc_rl.fs.atomic import write_atomic
from hpc_rl.fs.lines import encode
from hpc_rl.rollout.controller.task_queue import QueuedTask
from hpc_rl.rundir.heartbeat import ReplicaInfo
from hpc_rl.rundir.layout import RunDir


def write_targets(
    run: RunDir, servers: Mapping[ReplicaInfo, str], role: str, provided: bool
) -> None:
    """In the form of Prometheus's file-based discovery."""
    labels = {"role": role, "source": "provided" if provided else "started"}
    targets = [
        {"targets": [address], "labels": labels | {"replica": str(each.index), "host": each.host}}
        for each, address in servers.items()
    ]
    write_atomic(run.targets, msgspec.json.encode(targets), durable=False)


def write_timeline(run: RunDir, ticket: QueuedTask) -> None:
    with run.trace.open("ab") as file:
        file.write(encode([{"task": ticket.task.id, "timeline": ticket.timeline}]))
