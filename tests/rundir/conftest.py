import pytest

from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.trainer import TrainerSettings
from tests.rundir.builders import make_run


@pytest.fixture
def run(tmp_path):
    """Two steps of one group each, over four rows."""
    sections = {
        "trainer": TrainerSettings(batch_size=1),
        "rollout": RolloutSettings(max_staleness=0),
    }
    return make_run(tmp_path, steps=2, items=4, **sections)


@pytest.fixture
def open_journal(run):
    opened = []

    def open_journal():
        opened.append(Journal(run.journal))
        return opened[-1]

    yield open_journal
    for journal in opened:
        journal.close()
