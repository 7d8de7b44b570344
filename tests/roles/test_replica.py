"""When a replica that has no connection blames the network."""

import asyncio
import itertools
import socket

import pytest

from hpc_rl.roles.replica import _until_unneeded
from hpc_rl.rollout.replica.worker import Worker
from hpc_rl.rundir.heartbeat import Address, Heartbeat, HostProcess
from hpc_rl.spec.sections.cluster import ClusterSettings
from tests.rundir.builders import make_run


@pytest.mark.parametrize(("dials", "cause"), [(True, "crash"), (False, "idle")])
def test_only_dials_that_fail_put_the_blame_on_the_interface(tmp_path, dials, cause):
    """One that is held up by the filesystem makes none."""
    run = make_run(
        tmp_path, cluster=ClusterSettings(executor="slurm", silence_limit=2, idle_limit=12)
    )
    state = run.state.read()

    async def show_life(port):
        address, trainer = Address(1, "7.0", ["127.0.0.1"], port), HostProcess("n1", 1)
        for beat in itertools.count():
            record = Heartbeat(address=address, beat=beat, job_id="7", trainer=trainer, activity="")
            run.heartbeat.publish(1, beat, record)
            await asyncio.sleep(0.1)

    async def live(port):
        worker = Worker(run, state.job, 0, "8_0", lambda: None)
        chores = [show_life(port), *([worker.stay_connected()] if dials else [])]
        running = asyncio.gather(*chores, return_exceptions=True)
        try:
            return await _until_unneeded(run, state, "8_0", worker)
        finally:
            running.cancel()

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        exit_reason = asyncio.run(live(deaf.getsockname()[1]))
    assert exit_reason.cause == cause and ("cluster.interface" in exit_reason.reason) == dials
