import pytest
from msgspec.structs import replace

from hpc_rl.fs.atomic import listing
from hpc_rl.fs.lines import encode
from hpc_rl.rollout.controller.training.checkpoints import Archive
from hpc_rl.rundir.checkpoints import checkpoint_name
from hpc_rl.rundir.journal.records import CheckpointDropped, Checkpointed, Evaluated
from hpc_rl.rundir.journal.writer import Journal, Superseded
from hpc_rl.spec.job import CheckpointSettings
from hpc_rl.weights.disk.version_folders import keep_copy
from tests.rundir.builders import commit, make_run
from tests.weights.test_disk import publish


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path)


@pytest.fixture
def archive(run):
    return Archive(run, Journal(run.journal), CheckpointSettings(keep=2, keep_best=2))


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
        archive.delete(archive.spent_weights(weights, []) + archive.find_spent_checkpoints()())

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
    archive.begin_checkpoint(name := checkpoint_name(1, 1, 1))
    (run.checkpoints / f".{name}/learner-00000.safetensors").write_text("half")
    assert listing(run.checkpoints) == []
    archive.clear_drafts()
    assert list(run.checkpoints.iterdir()) == []


def test_a_replaced_controller_places_and_deletes_nothing(run, archive):
    weights = publish(run.weights, 1, "")
    archive.begin_checkpoint("step-1")
    Journal(run.journal)
    before = sorted(run.path.rglob("*"))
    for late, argument in [
        (archive.place_checkpoint, "step-1"),
        (archive.delete, [run.weights / weights.folder]),
        (archive.keep_final, weights),
    ]:
        with pytest.raises(Superseded):
            late(argument)
    assert sorted(run.path.rglob("*")) == before


def without_a_record(run, weights, folder):
    """As runs kept them before there was state/kept/."""
    folder.parent.mkdir(exist_ok=True)
    keep_copy(run.weights / weights.folder, folder)
    (folder / "NOTES.txt").write_text("mine")


def test_an_earlier_releases_best_and_final_are_taken_over(run, archive):
    old, new = publish(run.weights, 1, "old"), publish(run.weights, 2, "new")
    score = {"step": 1, "reward": 0.0, "count": 1}
    run.evaluations.write_bytes(encode([score]))
    run.events.write_bytes(encode([{"event": "completed", "step": 1}]))
    ours, foreign = run.best / "step-00000001", run.best / "step-00000009"
    for folder in (ours, foreign, run.final):
        without_a_record(run, old, folder)
    (ours / "evaluation.json").write_bytes(encode([score]))
    (foreign / "evaluation.json").write_bytes(encode([score | {"step": 9}]))
    for step in (2, 3):
        archive.keep_if_best(new, Evaluated(step, {"reward": 1.0, "count": 1}))
    archive.keep_final(new)
    assert listing(ours) == ["NOTES.txt"] and (foreign / "policy/model").read_text() == "old"
    assert listing(run.final) == ["NOTES.txt", "config.json", "policy"]
    assert (run.final / "policy/model").read_text() == "new"
    assert (run.exports / "step-00000001/policy/model").read_text() == "old"


def test_the_users_own_export_and_edits_outlive_ours_of_the_same_name(run, archive):
    weights = publish(run.weights, 1, "ours")
    (theirs := run.exports / "step-00000001").mkdir(parents=True)
    (theirs / "config.json").write_text("mine")
    for _ in range(2):
        archive.keep_export(weights)
    assert listing(run.exports) == [theirs.name, f"{theirs.name}-2"]
    assert listing(theirs) == ["config.json"] and (theirs / "config.json").read_text() == "mine"
    archive.keep_if_best(weights, Evaluated(1, {"reward": 0.0, "count": 1}))
    (edited := run.best / "step-00000001/config.json").unlink()
    edited.write_text("edited")
    for step in (2, 3):
        archive.keep_if_best(weights, Evaluated(step, {"reward": 1.0, "count": 1}))
    assert listing(edited.parent) == [edited.name]


def test_checkpoints_that_a_kill_left_go_and_those_of_another_run_stay(run):
    dropped, unrecorded, foreign = (checkpoint_name(0, *each) for each in [(1, 1), (1, 2), (1, 9)])
    first = Journal(run.journal)
    first.append(Checkpointed(0, dropped, 0))
    first.append(CheckpointDropped(dropped))
    commit(first)
    for name in (dropped, unrecorded, foreign):
        (run.checkpoints / name).mkdir()
        (run.checkpoints / name / "learner.json").write_text("{}")
    successor = Archive(run, Journal(run.journal), CheckpointSettings())
    successor.delete(successor.find_spent_checkpoints()())
    assert listing(run.checkpoints) == [foreign]


def test_a_version_that_a_kill_left_without_a_manifest_goes_but_for_the_users_file(run, archive):
    torn, newest = publish(run.weights, 1, ""), publish(run.weights, 2, "")
    (run.weights / torn.folder / "manifest.json").rename(run.weights / torn.folder / "NOTES.txt")
    archive.delete(archive.spent_weights(newest, []))
    assert listing(run.weights / torn.folder) == ["NOTES.txt"]
