"""A run deletes only what it wrote."""

import json
import os


def plant(run, planted):
    """A file and an empty folder, in every folder that the run has now, but for its drafts.

    A kill may leave a hidden draft, which is the run's own with all that is in it.
    """
    for folder in [path for path in run.glob("**/") if path not in planted]:
        if any(part.startswith(".") for part in folder.relative_to(run).parts):
            continue
        (folder / "NOTES.txt").write_text("mine")
        (folder / "0-keep-this-one").mkdir(exist_ok=True)
        planted |= {folder / "NOTES.txt", folder / "0-keep-this-one"}


def weights_in(folder):
    return (folder / "default/model.safetensors").read_bytes()


def test_the_users_files_outlive_training_resuming_extending_exporting_and_gc(cartpole):
    trial = cartpole(
        trainer={"steps": 8},
        checkpoint={"every": 1, "keep": 2, "keep_best": 1, "export_every": 3, "keep_rollouts": 0},
        eval={"every": 2},
    )
    run, planted = trial.run, set()
    trial.pace("hold-4")
    trial.follow()
    trial.until(lambda: trial.step == 4 and list(run.glob("best/step-*")))
    trial.kill_everything()
    trial.finish(status=-9)
    exports = [run / part / "for-paper" for part in ("exports", "best", "weights", "checkpoints")]
    trial.cli("export", "run", exports[0])
    for folder in exports[1:]:
        trial.cli("export", "run", folder, "--step", 3)
    exported = [weights_in(folder) for folder in exports]
    (run / "final").mkdir()
    plant(run, planted)
    trial.cli("run", "job.yaml")
    trial.assert_completed(8)
    first_final = weights_in(run / "final")

    plant(run, planted)
    trial.cli("run", "job.yaml", "trainer.steps=11")
    trial.assert_completed(11)
    assert weights_in(run / "exports/step-00000008") == first_final != weights_in(run / "final")

    plant(run, planted)
    trial.cli("export", "run", "newest")
    assert weights_in(trial.folder / "newest") == weights_in(run / "final")
    trial.cli("gc", ".", "--older-than=0", "--delete")
    assert trial.cli("gc", ".", "--older-than=0").stdout == ""
    assert [path for path in planted if not os.path.exists(path)] == []
    assert [weights_in(folder) for folder in exports] == exported
    assert "Connected to incarnation" in trial.cli("logs", "run").stdout

    def ours(part, name):
        return [file for file in run.glob(f"{part}/*/{name}") if "for-paper" not in file.parts]

    assert len(ours("checkpoints", "learner.json")) == len(ours("best", "evaluation.json")) == 1
    assert ours("weights", "default/model.safetensors") == []
    assert json.loads(trial.cli("audit", "run", "--json").stdout)["ok"]


def test_extending_a_run_writes_nothing_through_a_link(cartpole):
    trial = cartpole(trainer={"steps": 2}, eval={"every": 0})
    trial.cli("run", "job.yaml")
    for steps, name in [(3, "final"), (4, "final/default")]:
        moved = (trial.run / name).rename(trial.folder / f"paper-{steps}")
        (trial.run / name).symlink_to(moved)
        (file,) = moved.rglob("model.safetensors")
        before = file.read_bytes()
        trial.cli("run", "job.yaml", f"trainer.steps={steps}")
        assert file.read_bytes() == before
        assert (trial.run / "final/default/model.safetensors").read_bytes() != before
        assert (trial.run / f"{name}.link-1").readlink() == moved
