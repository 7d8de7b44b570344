import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from hpc_rl.cluster import plan
from hpc_rl.cluster.executors import JobStatus
from hpc_rl.cluster.plan import MissingJobs
from hpc_rl.rundir.state import TRAINER, Ending, ExitReason, Slot
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.serve import ServeSettings
from hpc_rl.spec.sections.trainer import TrainerSettings
from tests.rundir.builders import make_state

FIRST, SECOND, SURPLUS = (Slot("rollout", index) for index in range(3))
PHASES = ["queued", "held", "running", "ending", "cancelled", "stopped", "failed", "unknown"]


class Queue:
    """A run of two replicas, and a scheduler that starts whatever it is asked for."""

    def __init__(self):
        rollout = RolloutSettings(backend="torch:d2", restarts=1)
        trainer, cluster = TrainerSettings(max_crashes=3), ClusterSettings(executor="slurm")
        self.state = make_state(rollout=rollout, trainer=trainer, cluster=cluster)
        self.seen, self.exit_reasons, self._ids = {}, {}, itertools.count(8)
        self.now = 0

    def add(self, slot, phase="running"):
        self.seen[job_id := str(next(self._ids))] = JobStatus(slot, phase, phase.upper())
        return job_id

    def becomes(self, slot, phase, exit_reason=None, nodes=""):
        job_id = next(job_id for job_id, each in self.state.jobs.items() if each == slot)
        self.seen[job_id] = JobStatus(slot, phase, phase.upper(), nodes=nodes)
        self.exit_reasons |= {job_id: exit_reason} if exit_reason else {}

    def reconcile(self, queues=False):
        self.state = plan.review(self.state, self.seen, self.exit_reasons, self.now)
        needs = plan.missing_jobs(self.state, self.seen, queues)
        slots = [TRAINER] * (needs.trainer + needs.successor)
        slots += [Slot("rollout", index) for index in needs.replicas] + list(needs.served)
        self.state = replace(self.state, jobs=self.state.jobs | {self.add(s): s for s in slots})
        return needs


@pytest.fixture
def queue():
    queue = Queue()
    assert queue.reconcile() == MissingJobs(trainer=True, replicas=(0, 1))
    return queue


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([TRAINER, FIRST, SECOND, SURPLUS]),
            st.sampled_from(PHASES),
            st.booleans(),
            st.sampled_from([None, "notice", "cancelled", "idle", "crash", "gave up"]),
        ),
        max_size=7,
    )
)
def test_reconciling_twice_changes_nothing_and_no_replica_runs_twice(jobs):
    queue = Queue()
    for slot, phase, known, cause in jobs:
        job_id = queue.add(slot, phase)
        if known:
            queue.state = replace(queue.state, jobs=queue.state.jobs | {job_id: slot})
            if cause and phase in PHASES[4:]:
                queue.exit_reasons[job_id] = ExitReason(cause)
    queue.reconcile()
    once = queue.state
    assert queue.reconcile() == MissingJobs() and queue.state == once
    slots = list(once.jobs.values())
    assert max(slots.count(FIRST), slots.count(SECOND)) <= 1 and SURPLUS not in slots
    assert (TRAINER in slots) == (once.ending is None)


def test_the_jobs_of_a_submitter_that_died_are_adopted_oldest_first():
    queue = Queue()
    _, oldest, _, trainer = (queue.add(s, "queued") for s in (SURPLUS, FIRST, FIRST, TRAINER))
    assert queue.reconcile() == MissingJobs(replicas=(1,))
    assert [job for job, slot in queue.state.jobs.items() if slot != SECOND] == [oldest, trainer]


@pytest.mark.parametrize(("phase", "word"), [("cancelled", "notice"), ("unknown", "cancelled")])
def test_a_cancelled_trainer_is_final_and_takes_its_successor_with_it(queue, phase, word):
    assert queue.reconcile(queues=True) == MissingJobs(successor=True)
    queue.becomes(TRAINER, phase, ExitReason(word))
    assert queue.reconcile(queues=True) == MissingJobs()
    assert queue.state.ending.state == "cancelled" and queue.state.jobs == {}


def test_a_cancelled_successor_is_queued_again(queue):
    queue.reconcile(queues=True)
    queue.seen[list(queue.state.jobs)[-1]] = JobStatus(TRAINER, "cancelled", "CANCELLED")
    assert queue.reconcile(queues=True) == MissingJobs(successor=True)


def test_a_cancelled_replica_is_not_replaced_and_the_last_ends_the_run(queue):
    queue.becomes(FIRST, "cancelled")
    assert queue.reconcile() == MissingJobs() and not queue.state.ending
    queue.becomes(SECOND, "cancelled")
    assert queue.reconcile() == MissingJobs() and queue.state.ending.state == "cancelled"


def test_a_cancelled_replica_stays_cancelled_when_its_last_group_comes_late(queue):
    queue.state = replace(queue.state, missed=1)
    queue.becomes(FIRST, "cancelled")
    queue.reconcile()
    queue.state = plan.reset_crash_count(queue.state, FIRST)
    assert queue.reconcile() == MissingJobs()


def test_held_jobs_stay_held(queue):
    before = queue.state
    for slot in (TRAINER, FIRST):
        queue.becomes(slot, "held")
    assert queue.reconcile(queues=True) == MissingJobs() and queue.state == before


@pytest.mark.parametrize("slot", [TRAINER, FIRST])
@pytest.mark.parametrize(("phase", "word"), [("stopped", "crash"), ("failed", "notice")])
def test_there_is_no_limit_on_preemptions(queue, slot, phase, word):
    for _ in range(50):
        queue.becomes(slot, phase, ExitReason(word))
        assert queue.reconcile() == (
            MissingJobs(True) if slot == TRAINER else MissingJobs(replicas=(0,))
        )


def test_crashes_without_progress_fail_the_run_with_the_error(queue):
    def crash():
        queue.becomes(TRAINER, "failed", ExitReason("crash", "KeyError: 'answer'"))
        return queue.reconcile().trainer

    assert crash() and crash()
    queue.state = plan.reset_crash_count(queue.state, TRAINER)
    assert crash() and crash() and not crash()
    assert queue.state.ending.state == "failed" and "KeyError" in queue.state.ending.reason


def test_a_replica_that_keeps_crashing_is_given_up_and_the_other_goes_on(queue):
    for needs in (MissingJobs(replicas=(1,)), MissingJobs()):
        queue.becomes(SECOND, "failed")
        assert queue.reconcile() == needs
    assert set(queue.state.jobs.values()) == {TRAINER, FIRST}


def bad_nodes(queue):
    return [bad.names for bad in queue.state.bad_nodes]


def test_only_a_node_where_a_job_did_no_work_is_avoided_and_only_for_a_while(queue):
    first = next(job for job, slot in queue.state.jobs.items() if slot == FIRST)
    queue.state = plan.record_progress(queue.state, first, now=0)
    queue.becomes(FIRST, "failed", nodes="n1")
    queue.becomes(SECOND, "stopped", nodes="n2")
    queue.becomes(TRAINER, "failed", ExitReason("crash", node="n4"), nodes="n[3-4]")
    queue.reconcile()
    assert bad_nodes(queue) == ["n4"]
    queue.now = 3601
    queue.reconcile()
    assert bad_nodes(queue) == []


@pytest.mark.parametrize(("time_used", "has_worked"), [(110, True), (20, False)])
def test_work_from_before_a_requeue_says_nothing_of_a_jobs_new_start(queue, time_used, has_worked):
    job = plan.current_trainer(queue.state)
    queue.state, queue.now = plan.record_progress(queue.state, job, now=0), 100
    queue.seen[job] = queue.seen[job]._replace(time_used=time_used)
    queue.reconcile()
    assert (job in queue.state.productive) == has_worked


def test_the_work_of_a_job_whose_submitter_died_counts_once_it_is_adopted():
    queue = Queue()
    stray = queue.add(FIRST)
    queue.state = plan.record_progress(queue.state, stray, now=0)
    queue.reconcile()
    queue.becomes(FIRST, "failed", nodes="n1")
    assert queue.reconcile() == MissingJobs(replicas=(0,)) and bad_nodes(queue) == []


def test_a_job_that_was_queued_before_its_node_was_known_to_be_bad_costs_no_crash(queue):
    queue.reconcile(queues=True)
    for crashes in (1, 1, 2, 3):
        queue.becomes(TRAINER, "failed", nodes="n1")
        queue.reconcile()
        assert plan.crash_record_of(queue.state, TRAINER).crashes == crashes
    assert queue.state.ending.state == "failed"


def test_a_replica_that_gives_up_at_its_start_is_tried_on_one_more_node(queue):
    for node, needs in (("n1", MissingJobs(replicas=(0,))), ("n2", MissingJobs())):
        queue.becomes(FIRST, "failed", ExitReason("gave up", "no CUDA", node=node))
        assert queue.reconcile() == needs


def test_a_hung_job_is_replaced_although_it_runs(queue):
    queue.becomes(FIRST, "running", ExitReason("crash", "never reached the controller"))
    assert queue.reconcile() == MissingJobs(replicas=(0,))


def test_an_idle_replica_is_queued_again_and_waits_longer_next_time(queue):
    patience = queue.state.idle_limit
    queue.becomes(FIRST, "failed", ExitReason("idle", missed=1))
    assert queue.reconcile() == MissingJobs(replicas=(0,))
    assert queue.state.idle_limit == 2 * patience


def test_a_run_that_has_ended_keeps_its_ending_and_wants_no_job(queue):
    queue.state = replace(queue.state, ending=Ending("completed", ""))
    queue.becomes(TRAINER, "cancelled")
    assert queue.reconcile(queues=True) == MissingJobs()
    assert queue.state.jobs == {} and queue.state.ending.state == "completed"


def test_a_served_model_is_healed_like_a_replica_and_the_run_ends_without_it():
    queue, judge = Queue(), Slot("serve.judge")
    serve = {"judge": ServeSettings(model="org/judge")}
    queue.state = replace(queue.state, job=replace(queue.state.job, serve=serve))
    queue.reconcile()
    queue.becomes(FIRST, "queued")
    queue.becomes(judge, "queued")
    assert [queue.state.jobs[job] for job in plan.awaited_jobs(queue.state, queue.seen)] == [judge]
    for phase in ("stopped", "stopped", "failed"):
        queue.becomes(judge, phase)
        queue.reconcile()
        assert list(queue.state.jobs.values()).count(judge) == 1
    queue.becomes(judge, "failed")
    queue.reconcile()
    assert queue.state.ending.state == "failed" and not queue.state.jobs
    assert queue.state.ending.reason.startswith("The served model judge has no replica left.")
