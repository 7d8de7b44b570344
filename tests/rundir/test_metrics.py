import json

import pytest

from hpc_rl.rundir.journal import records
from hpc_rl.rundir.metrics import MetricsWriter
from tests.rundir.builders import commit, write_step

FIRST, SECOND = b'{"step":1,"reward":0.125}\n', b'{"step":2,"reward":0.25}\n'


@pytest.mark.parametrize(
    "left",
    [
        None,
        FIRST,
        FIRST + SECOND[:9],
        FIRST + SECOND,
        FIRST + SECOND + b'{"step":3}\n',
        bytes(9) + FIRST[9:] + SECOND,
        FIRST + bytes(9) + b"\n" + SECOND,
    ],
    ids=["absent", "behind", "torn", "whole", "ahead", "zeroed", "padded"],
)
def test_metrics_have_one_line_a_step_whatever_a_kill_left(run, open_journal, left):
    first = open_journal()
    write_step(first, 1)
    write_step(first, 2)
    if left:
        run.metrics.write_bytes(left)
    second = open_journal()
    writer = MetricsWriter(run, second.ledger)
    writer.add(write_step(second, 3)[-1])
    writer.close()
    assert run.metrics.read_bytes() == FIRST + SECOND + b'{"step":3,"reward":0.375}\n'


@pytest.mark.parametrize("missing", [0, 1])
def test_a_long_runs_metrics_are_taken_over_without_its_history(run, open_journal, missing):
    journal, count = open_journal(), 40_000
    journal.append(records.Trained(count, {"reward": 0.125}))
    commit(journal)
    lines = [b'{"step":%d,"reward":0.125}\n' % step for step in range(1, count + 1)]
    run.metrics.write_bytes(b"".join(lines[: count - missing]) + b'{"st')
    MetricsWriter(run, open_journal().ledger).close()
    assert run.metrics.read_bytes() == b"".join(lines)


def test_evaluations_are_rebuilt_from_the_journal(run, open_journal):
    journal = open_journal()
    journal.append(records.EvaluationOpened(records.Weights(0, "", ""), 0))
    journal.append(records.Evaluated(0, {"count": 5}))
    commit(journal)
    MetricsWriter(run, open_journal().ledger).close()
    assert json.loads(run.evaluations.read_text()) == {"step": 0, "count": 5}


def test_events_go_on_after_a_torn_one(run, open_journal):
    run.events.write_text('{"event":"started"}\n{"eve')
    writer = MetricsWriter(run, open_journal().ledger)
    writer.events.append({"event": "resumed"})
    writer.close()
    events = [json.loads(line)["event"] for line in run.events.read_text().splitlines()]
    assert events == ["started", "resumed"]
