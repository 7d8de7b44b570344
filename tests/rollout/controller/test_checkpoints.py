import asyncio
import shutil

import pytest
from msgspec.structs import replace

from hpc_rl.fs.atomic import listing
from hpc_rl.fs.lines import encode
from hpc_rl.rundir.checkpoints import checkpoint_name
from hpc_rl.rundir.journal.records import CheckpointDropped, Checkpointed, Evaluated
from hpc_rl.rundir.journal.writer import Journal, Superseded
from hpc_rl.spec.job import CheckpointSettings
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.weights.disk.cleanup import unused_versions
from tests.rollout.controller.building import incarnation_of
from tests.rundir.builders import commit, make_run
from tests.weights.test_disk import publish


@pytest.fixture
def run(tmp_path):
    settings = CheckpointSettings(keep=2, keep_best=2)
    return make_run(tmp_path, checkpoint=settings, cluster=ClusterSettings(executor="local"))


@pytest.fixture
def parts(run):
    parts = incarnation_of(run)
    yield parts
    parts.recorder.close()


@pytest.fixture
def checkpoints(parts):
    return parts.checkpoints


def save(parts, step):
    async def save():
        name = await parts.checkpoints.begin(step)
        await parts.checkpoints.add_share(
            Checkpointed(step, name, 0), 1, parts.controller.dispatcher
        )

    asyncio.run(save())


def delete_unused(parts, newest):
    parts.controller.pool.set_newest(newest)
    asyncio.run(parts.controller.weights.delete_unused())


def test_a_long_run_keeps_only_what_it_was_told_to(run, parts, checkpoints):
    rewards = [0.1, 0.9, 0.2, None, 0.8, 0.3, 0.0, 0.4, 0.5]
    for step, reward in enumerate(rewards, start=1):
        weights = publish(run.weights, step, str(step))
        if step % 4 == 0:
            checkpoints.keep_export(weights)
        checkpoints.keep_if_best(weights, Evaluated(step, {"reward": reward, "count": 10}))
        save(parts, step)
        delete_unused(parts, weights)

    def held(folder):
        return [int(path.read_text()) for path in sorted(folder.glob("*/policy/model"))]

    assert [held(folder) for folder in (run.weights, run.best, run.exports)] == [
        [9],
        [2, 5],
        [4, 8],
    ]
    assert listing(run.checkpoints) == ["step-00000008.1.8", "step-00000009.1.9"]


def test_weights_in_use_and_those_being_written_are_not_deleted(run):
    slow, spent, newest, _ = (publish(run.weights, version, "") for version in range(4))
    assert unused_versions(run, newest, [slow]) == [run.weights / spent.folder]
    assert unused_versions(run, replace(newest, anchor=spent.folder), []) == [
        run.weights / slow.folder
    ]


def test_a_checkpoint_that_a_kill_interrupted_is_not_listed_and_is_cleared_away(run, checkpoints):
    name = asyncio.run(checkpoints.begin(1))
    (run.checkpoints / f".{name}/learner-00000.safetensors").write_text("half")
    assert listing(run.checkpoints) == []
    checkpoints.delete_drafts()
    assert list(run.checkpoints.iterdir()) == []


def test_a_replaced_controller_places_and_deletes_nothing(run, parts):
    weights = publish(run.weights, 1, "")
    name = asyncio.run(parts.checkpoints.begin(1))
    Journal(run.journal)
    before = sorted(run.path.rglob("*"))
    dispatcher = parts.controller.dispatcher
    for late in [
        lambda: asyncio.run(parts.checkpoints.add_share(Checkpointed(1, name, 0), 1, dispatcher)),
        parts.checkpoints.delete_drafts,
        parts.controller.weights.delete_all,
        lambda: parts.checkpoints.keep_final(weights),
    ]:
        with pytest.raises(Superseded):
            late()
    assert sorted(run.path.rglob("*")) == before


def without_a_record(run, weights, folder):
    """As runs kept them before there was state/kept/."""
    folder.parent.mkdir(exist_ok=True)
    shutil.copytree(
        run.weights / weights.folder, folder, ignore=shutil.ignore_patterns("manifest.json")
    )
    (folder / "NOTES.txt").write_text("mine")


def test_an_earlier_releases_best_and_final_are_taken_over(run, checkpoints):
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
        checkpoints.keep_if_best(new, Evaluated(step, {"reward": 1.0, "count": 1}))
    checkpoints.keep_final(new)
    assert listing(ours) == ["NOTES.txt"] and (foreign / "policy/model").read_text() == "old"
    assert listing(run.final) == ["NOTES.txt", "config.json", "policy"]
    assert (run.final / "policy/model").read_text() == "new"
    assert (run.exports / "step-00000001/policy/model").read_text() == "old"


def test_the_users_own_export_and_edits_outlive_ours_of_the_same_name(run, checkpoints):
    weights = publish(run.weights, 1, "ours")
    (theirs := run.exports / "step-00000001").mkdir(parents=True)
    (theirs / "config.json").write_text("mine")
    for _ in range(2):
        checkpoints.keep_export(weights)
    assert listing(run.exports) == [theirs.name, f"{theirs.name}-2"]
    assert listing(theirs) == ["config.json"] and (theirs / "config.json").read_text() == "mine"
    checkpoints.keep_if_best(weights, Evaluated(1, {"reward": 0.0, "count": 1}))
    (edited := run.best / "step-00000001/config.json").unlink()
    edited.write_text("edited")
    for step in (2, 3):
        checkpoints.keep_if_best(weights, Evaluated(step, {"reward": 1.0, "count": 1}))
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
    save(successor := incarnation_of(run), 1)
    successor.recorder.close()
    assert listing(run.checkpoints) == [foreign, checkpoint_name(1, 2, 1)]


def test_a_version_that_a_kill_left_without_a_manifest_goes_but_for_the_users_file(run, parts):
    torn, newest = publish(run.weights, 1, ""), publish(run.weights, 2, "")
    (run.weights / torn.folder / "manifest.json").rename(run.weights / torn.folder / "NOTES.txt")
    delete_unused(parts, newest)
    assert listing(run.weights / torn.folder) == ["NOTES.txt"]
