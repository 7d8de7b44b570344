import pytest
from msgspec.structs import replace

from hpc_rl.fs.atomic import listing
from hpc_rl.rollout.archive import Archive
from hpc_rl.rundir.checkpoints import checkpoint_name
from hpc_rl.rundir.journal import Journal, Superseded
from hpc_rl.rundir.records import Checkpointed, Evaluated
from hpc_rl.spec.job import Checkpoint
from tests.rundir.making import make_run
from tests.weights.test_disk import publish


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path)


@pytest.fixture
def archive(run):
    return Archive(run, Journal(run.journal), Checkpoint(keep=2, keep_best=2))


def test_a_long_run_keeps_only_what_it_was_told_to(run, archive):
    rewards = [0.1, 0.9, 0.2, None, 0.8, 0.3, 0.0, 0.4, 0.5]
    for step, reward in enumerate(rewards, start=1):
        weights, name = publish(run.weights, step, str(step)), checkpoint_name(step, 1, step)
        if step % 4 == 0:
            archive.keep_export(weights)
        archive.keep_if_best(weights, Evaluated(step, {"reward": reward, "count": 10}))
        archive.begin_checkpoint(name)
        archive.place_checkpoint(name)
        archive.record_checkpoint(Checkpointed(step, name, 0))
        archive.delete(archive.spent_weights(weights, []) + archive.spent_checkpoints())

    def held(folder):
        return [int(path.read_text()) for path in sorted(folder.glob("*/policy/model"))]

    assert [held(folder) for folder in (run.weights, run.best, run.exports)] == [
        [9],
        [2, 5],
        [4, 8],
    ]
    assert listing(run.checkpoints) == ["step-00000008.1.8", "step-00000009.1.9"]


def test_weights_in_use_and_those_being_written_are_not_spent(run, archive):
    slow, spent, newest, _ = (publish(run.weights, version, "") for version in range(4))
    assert archive.spent_weights(newest, [slow]) == [run.weights / spent.folder]
    assert archive.spent_weights(replace(newest, anchor=spent.folder), []) == [
        run.weights / slow.folder
    ]


def test_a_checkpoint_that_a_kill_interrupted_is_not_listed_and_is_cleared_away(run, archive):
    archive.begin_checkpoint("step-1")
    assert listing(run.checkpoints) == []
    archive.delete(archive.drafts())
    assert list(run.checkpoints.iterdir()) == []


def test_a_replaced_controller_places_and_deletes_nothing(run, archive):
    weights = publish(run.weights, 1, "")
    archive.begin_checkpoint("step-1")
    Journal(run.journal)
    before = sorted(run.path.rglob("*"))
    for late, argument in [
        (archive.place_checkpoint, "step-1"),
        (archive.delete, archive.all_weights()),
        (archive.keep_final, weights),
    ]:
        with pytest.raises(Superseded):
            late(argument)
    assert sorted(run.path.rglob("*")) == before
