"""A host that has a file's old length in its cache still reads all that another has added."""

import pytest
from msgspec.structs import replace

from hpc_rl.fs.lines import LineReader, every_line, last_lines
from hpc_rl.rundir.audit import audit_run
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.metrics import MetricsWriter
from hpc_rl.rundir.state import Ending, Inputs
from hpc_rl.spec.sections.trainer import TrainerSettings
from tests.fs.mounts import stale_view
from tests.rundir.builders import make_run, write_step


@pytest.fixture
def hosts(tmp_path):
    """The folder as its writer sees it, and as a reader does whose cache never runs out."""
    (writers := tmp_path / "backing").mkdir()
    with stale_view(writers, tmp_path / "view", seconds=3600) as view:
        yield writers, view.path


@pytest.mark.parametrize(
    "read", [last_lines, lambda path: list(every_line(path)), lambda p: LineReader(p).new_lines()]
)
def test_added_lines_are_seen_at_once(hosts, read):
    written, seen = (folder / "lines" for folder in hosts)
    written.write_text('{"n": 1}\n')
    assert read(seen) == [{"n": 1}]
    # This puts the length into the cache.
    seen.stat()
    with written.open("a") as file:
        file.write('{"n": 2}\n')
    assert read(seen) == [{"n": 1}, {"n": 2}]


def test_an_audit_sees_the_steps_that_another_host_has_just_trained(hosts):
    run = make_run(hosts[0], steps=3, trainer=TrainerSettings(batch_size=1))
    run.state.update(lambda state: replace(state, inputs=Inputs(folder=str(run.inputs))))
    journal = Journal(run.journal)
    results = MetricsWriter(run, journal.ledger)
    for step in (1, 2, 3):
        results.add(write_step(journal, step)[-1])
        if step == 3:
            run.end(Ending("completed", ""))
        found = audit_run(RunDir(hosts[1]))
        assert (found.steps, found.problems) == (step, [])
    results.close()
    journal.close()
