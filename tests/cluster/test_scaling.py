"""A run's choice of its own size, against a model of its steps."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from hpc_rl import load_job
from hpc_rl.cluster import plan, resources, scaling
from hpc_rl.cluster.executors import JobRequest
from hpc_rl.cluster.scaling import CurrentReplicas, Measurement, Scaling
from hpc_rl.cluster.slurm.script import batch_script
from hpc_rl.errors import BadInput
from hpc_rl.launch.lifecycle import unsubmitted_state, with_run_executor
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import OTHER_TRAINER, TRAINER, ExitReason
from hpc_rl.spec.overrides import override
from hpc_rl.spec.sections.backend import with_replicas
from hpc_rl.spec.sections.rollout import AutoscaleSettings
from tests.cluster.test_plan import FIRST, SECOND, Queue

LIMITS = AutoscaleSettings(max=64)


def measured(work, replicas, shortest=0.0, synchronous=False):
    """A step trains for a second. Its rollouts are `work` seconds of one replica."""
    rollouts = max(work / replicas, shortest)
    step = rollouts + 1 if synchronous else max(rollouts, 1)
    return Measurement(1, step, 1, replicas * step, replicas * rollouts)


def sizes(first, model, decisions=25, free=64, limits=LIMITS, per_job=1):
    last, found = Scaling(first), []
    for _ in range(decisions):
        serving = range(min(last.replicas, free))
        now = CurrentReplicas(last.replicas, serving, 1000, per_job)
        last = scaling.next_scaling(limits, last, now, model(len(serving)))
        found.append(last.replicas)
    return found


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 64), st.floats(0.1, 60))
def test_it_settles_near_the_fewest_replicas_that_keep_the_trainer_busy(first, work):
    found = sizes(first, lambda replicas: measured(work, replicas))
    assert len(set(found[7:])) == 1
    assert work * 0.9 <= found[-1] <= work * 1.15 + 1


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 64), st.floats(0.1, 200), st.floats(0, 20), st.booleans())
def test_no_kind_of_run_makes_it_flap(first, work, shortest, synchronous):
    found = sizes(first, lambda replicas: measured(work, replicas, shortest, synchronous), 30)
    assert len(set(found[10:])) == 1 and 1 <= min(found) <= max(found) <= 64


def test_replicas_that_add_no_speed_are_given_back():
    assert sizes(1, lambda replicas: measured(40, replicas, shortest=10), 6) == [2, 4, 8, 4, 4, 4]


def test_it_asks_for_no_more_while_some_are_queued_and_for_whole_jobs():
    assert sizes(1, lambda replicas: measured(50, replicas), 5, free=3) == [2, 4, 4, 4, 4]
    assert sizes(4, lambda replicas: measured(9, replicas), 3, per_job=4) == [8, 12, 12]


def test_it_keeps_the_replicas_that_work_while_lower_numbers_are_queued():
    now = CurrentReplicas(8, [4, 5, 6, 7], 1000)
    assert scaling.next_scaling(LIMITS, Scaling(8), now, measured(1, 4)).replicas == 6


def test_a_refused_job_lowers_the_number_and_keeps_it_low():
    now, slow = CurrentReplicas(8, range(5), 1000, accepted=5), measured(50, 5)
    refused = scaling.next_scaling(LIMITS, Scaling(8), now, slow)
    later = scaling.next_scaling(LIMITS, refused, CurrentReplicas(5, range(5), 1000), slow)
    assert (refused.replicas, later.replicas) == (5, 5)


def test_a_spent_budget_forces_the_least():
    limits = AutoscaleSettings(min=2, max=8, gpu_hours=5)
    assert scaling.within_limits(limits, 8, 4.9) is None
    assert scaling.within_limits(limits, 8, 5).replicas == 2
    assert "5 GPU-hours" in scaling.within_limits(limits, 8, 5).reason


def test_a_trainer_grows_only_if_it_holds_the_run_back_for_long_enough():
    def larger(work=1, steps_left=1000, sizes=(2, 3, 4, 8), nodes=2):
        return scaling.larger_trainer(sizes, nodes, measured(work, 4), 4, steps_left, 60)

    assert (larger(), larger(nodes=3), larger(nodes=8)) == (3, 8, 0)
    assert (larger(steps_left=400), larger(steps_left=200), larger(work=4)) == (4, 0, 0)


def test_a_surplus_replica_that_runs_is_left_to_drain_and_a_queued_one_is_cancelled():
    for phase, is_kept in [("running", True), ("queued", False)]:
        queue = Queue()
        queue.reconcile()
        queue.becomes(SECOND, phase)
        job = with_replicas(queue.state.job, 1)
        job = replace(job, rollout=replace(job.rollout, autoscale=LIMITS))
        queue.state = replace(queue.state, job=job)
        queue.reconcile()
        assert set(queue.state.jobs.values()) == {TRAINER, FIRST, *[SECOND] * is_kept}


@pytest.mark.parametrize("phase", ["cancelled", "failed"])
def test_the_end_of_a_larger_or_a_replaced_job_is_no_crash(phase):
    queue = Queue()
    queue.reconcile(), queue.reconcile(queues=True)
    earlier, larger = plan.current_trainer(queue.state), queue.add(OTHER_TRAINER)
    jobs = queue.state.jobs | {larger: OTHER_TRAINER}
    queue.state = plan.taken_over(replace(queue.state, jobs=jobs, larger_trainer=2), larger)
    assert (plan.current_trainer(queue.state), queue.state.jobs[earlier]) == (larger, OTHER_TRAINER)
    queue.becomes(OTHER_TRAINER, phase, ExitReason("crash"))
    queue.reconcile()
    assert earlier not in queue.state.jobs and not queue.state.crash_records


def script_options(file, role, *overrides, least_nodes=0):
    state = unsubmitted_state(with_run_executor(load_job(file, overrides)))
    request = JobRequest(role, least_nodes=least_nodes)
    return batch_script(RunDir(state.job.run_dir), state, request).components[0]


def test_a_range_of_nodes_is_cut_to_the_sizes_that_suit(file):
    def nodes(*overrides, **request):
        given = ["trainer.sbatch.nodes=1-9", "trainer.batch_size=64", *overrides]
        return script_options(file, "trainer", *given, **request)["nodes"]

    assert (nodes(), nodes("trainer.batch_size=8"), nodes(least_nodes=3)) == ("1-9", "1-2", "3-9")
    assert nodes("trainer.sequence_parallel=8") == "2-8"
    job = load_job(file, ["trainer.sbatch.nodes=1-9", "trainer.batch_size=8"])
    assert resources.trainer_sizes(job, least_ranks=13) == [4]
    for overrides, words in [
        (["trainer.sbatch.nodes=8-2"], "from fewer to more"),
        (["trainer.sbatch.nodes=2-x"], "from fewer to more"),
        (["trainer.sbatch.nodes=1-3", "trainer.expert_parallel=16"], "a multiple of 16 ranks"),
        (["rollout.autoscale={min: 3, max: 2}"], "above its max"),
        (["rollout.autoscale.max=2", "cluster.layout=het"], "can't add replicas with"),
    ]:
        with pytest.raises(BadInput, match=words):
            nodes(*overrides)


@pytest.mark.parametrize(
    ("time", "least"),
    [("20", None), ("25:00", None), ("90", "30"), ("2:00:00", "30"), ("1-0", "30")],
)
def test_an_added_replica_may_fill_a_gap_that_is_shorter_than_its_time(file, time, least):
    overrides = ["rollout.autoscale.max=8", f"rollout.sbatch.time='{time}'"]
    assert script_options(file, "rollout", *overrides).get("time-min") == least


def test_settings_that_are_given_again_change_nothing(file):
    job = load_job(file, ["rollout.autoscale.max=8"])
    assert override(job, []) == job and job.checkpoint.interval is None
