"""What the controller writes into the state, for a measurement."""

import asyncio
from contextlib import closing

from msgspec.structs import replace

from hpc_rl.cluster.scaling import Measurement
from hpc_rl.monitor.status import status_of
from hpc_rl.rundir.state import CrashRecord, Slot
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.rollout import AutoscaleSettings, RolloutSettings
from tests.rollout.controller.building import incarnation_of
from tests.rundir.builders import make_run


def test_a_spent_budget_keeps_the_least_that_live_and_says_so(tmp_path, monkeypatch):
    limits = AutoscaleSettings(max=8, gpu_hours=2)
    rollout = RolloutSettings(backend="torch:d4", autoscale=limits)
    run = make_run(tmp_path, rollout=rollout, cluster=ClusterSettings(executor="local"))
    cancelled = [CrashRecord(Slot("rollout", 0), final="cancelled")]
    state = run.state.update(lambda state: replace(state, crash_records=cancelled))
    parts = incarnation_of(run)
    monkeypatch.setattr(parts.controller.jobs, "reconcile", lambda: asyncio.sleep(0))
    parts.usage.usage.gpu_time.used = 2 * 3600
    with closing(parts.recorder):
        asyncio.run(parts._sizer._size_replicas(state, Measurement(3, 9, 3, 27, 27)))
    assert run.state.read().job.rollout.backend == "torch:d2t1"
    status = status_of(run)
    assert status.state != "failed" and "from 3 to 1 replica(s), since the 2 GPU-h" in status.sizing
