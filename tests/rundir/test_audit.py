import pytest

from hpc_rl.rundir.audit import audit_run
from hpc_rl.rundir.journal.ledger import Ledger
from hpc_rl.rundir.journal.records import (
    Batched,
    Extent,
    FinishedTask,
    IssuedTask,
    LostTask,
    RejectedTask,
    Task,
    Trained,
)
from hpc_rl.rundir.journal.segments import FORMAT, Position, SegmentHeader, entry
from hpc_rl.rundir.state import Ending

A, B, C = Task(0, 3), Task(1, 1), Task(2, 0)


def issued(task):
    return IssuedTask(task, 0, 0)


def finished(task, version):
    return FinishedTask(task, version, 1, Extent("gone", 0, 0, 0))


def made(task, version):
    return [issued(task), finished(task, version)]


def step(number, *tasks):
    return [Batched(number, list(tasks)), Trained(number, {})]


FIRST = [*made(A, 0), *step(1, A)]
SECOND = [*made(B, 1), *step(2, B)]


@pytest.fixture
def audited(run):
    """Writes the files by hand, since the journal's writer refuses most of these records."""

    def audited(records, lines=(1, 2), completed=True):
        sealed = b"".join(map(entry, [SegmentHeader(FORMAT, None, Ledger()), *records]))
        last = SegmentHeader(FORMAT, Position("000001/000001.ledger", len(sealed)), Ledger())
        (run.journal / "000001").mkdir()
        (run.journal / "000001/000001.ledger").write_bytes(sealed)
        (run.journal / "000001/000002.ledger").write_bytes(entry(last))
        run.metrics.write_text("".join(f'{{"step": {number}}}\n' for number in lines))
        if completed:
            run.end(Ending("completed", ""))
        return audit_run(run)

    return audited


def test_an_honest_record_passes_with_its_reissues_and_rejections_counted(audited):
    lost = [issued(B), LostTask(B), issued(B), RejectedTask(B, "too easy")]
    result = audited([*FIRST, *lost, *made(C, 1), *step(2, C)])
    assert result.ok and result.problems == []
    assert (result.steps, result.trained, result.reissued, result.rejected) == (2, 2, 1, 1)


def test_a_live_run_may_have_tasks_on_their_way_and_a_line_still_to_write(audited):
    assert audited([*FIRST, *made(B, 1), issued(C)], lines=(), completed=False).ok


def test_a_row_may_be_trained_again_in_the_next_pass(audited):
    others = [Task(number, number - 1) for number in (1, 2, 3)]
    rejections = [record for task in others for record in (issued(task), RejectedTask(task, "no"))]
    again = Task(4, A.item)
    assert audited([*FIRST, *rejections, *made(again, 1), *step(2, again)]).ok


DOCTORED = {
    "never issued": ([*FIRST, *made(C, 1), *step(2, C)], "1 tasks were skipped"),
    "left running": ([*FIRST, *SECOND, issued(C)], "1 tasks were skipped"),
    "discarded": ([*FIRST, *SECOND, *made(C, 2)], "1 tasks were skipped"),
    "no reason": ([*FIRST, *SECOND, issued(C), RejectedTask(C, "")], "1 tasks were skipped"),
    "task twice": ([*FIRST, *step(2, A)], "trained twice"),
    "row twice": ([*FIRST, *made(Task(1, 3), 1), *step(2, Task(1, 3))], "trained twice"),
    "issued again": ([*FIRST, issued(A), *SECOND], "made again"),
    "finished again": ([*FIRST, finished(A, 0), *SECOND], "made again"),
    "stale": ([*FIRST, *made(B, 0), *step(2, B)], "Staleness reached 1; the bound is 0"),
    "unfinished": ([*FIRST, issued(B), *step(2, B)], "wasn't finished"),
    "future weights": ([*FIRST, *made(B, 2), *step(2, B)], "wasn't finished"),
    "wrong size": ([*FIRST, *made(B, 1), *made(C, 1), *step(2, B, C)], "has 2 groups"),
    "batch missing": ([*made(A, 1), *step(2, A)], "follows that of 0"),
    "step twice": ([*FIRST, Trained(1, {}), *SECOND], "Step 1 is recorded out of turn"),
    "step without a batch": ([*FIRST, Trained(2, {})], "Step 2 is recorded out of turn"),
}


@pytest.mark.parametrize("name", DOCTORED)
def test_an_altered_record_fails(audited, name):
    records, complaint = DOCTORED[name]
    result = audited(records)
    assert not result.ok and complaint in " ".join(result.problems)


def test_a_group_left_to_grow_too_old_fails_before_the_run_ends(audited):
    result = audited([*made(B, 0), *FIRST], lines=[1], completed=False)
    assert not result.ok and result.skipped == 1


@pytest.mark.parametrize("lines", [[1], [1, 1], [2, 1], [1, 2, 2], [1, 2, 3]])
def test_metrics_without_exactly_one_line_a_step_fail(audited, lines):
    result = audited([*FIRST, *SECOND], lines)
    assert not result.ok and "one line for each step" in result.problems[0]


def test_a_completed_run_that_lacks_its_last_steps_fails(audited):
    result = audited(FIRST, lines=[1])
    assert not result.ok and "1 of its 2 steps" in result.problems[0]


def test_a_journal_with_a_hole_fails(run, audited):
    audited([*FIRST, *SECOND])
    (run.journal / "000001/000001.ledger").write_bytes(b"")
    result = audit_run(run)
    assert not result.ok and "damaged" in result.problems[0]
