"""A run keeps to the code and the model that it was submitted with."""

import shutil

from safetensors.torch import load_file, save_file

REWARD = """
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent / ".." / "lib"))
import helper
from far import FAR

def score(sample):
    from lab.rules import bonus

    return helper.BASE + FAR + bonus()
"""


def write_code(trial, base, far, bonus):
    files = {
        "code/reward.py": REWARD,
        "code/helper.py": f"BASE = {base}",
        "lib/far.py": f"FAR = {far}",
        "code/lab/__init__.py": "",
        "code/lab/rules.py": "from .numbers import BONUS\n\ndef bonus():\n    return BONUS",
        "code/lab/numbers.py": f"BONUS = {bonus}",
    }
    for name, text in files.items():
        (trial.folder / name).parent.mkdir(exist_ok=True)
        (trial.folder / name).write_text(text)


def test_modules_that_a_reward_imports_change_only_when_a_person_accepts_it(llama):
    trial = llama(rollout={"reward": "code/reward.py:score"}, trainer={"steps": 1})
    write_code(trial, 1, 10, 100)
    trial.cli("run", "job.yaml")
    write_code(trial, 2, 20, 200)
    shutil.rmtree(trial.folder / "code/lab")
    assert "helper.py has changed" in trial.cli("run", "job.yaml", "trainer.steps=2").stderr
    assert not trial.events("changes_accepted")
    write_code(trial, 2, 10, 100)
    trial.cli("run", "job.yaml", "trainer.steps=3", "--accept-changes")

    assert [line["reward"] for line in trial.lines("metrics")] == [111, 111, 112]
    [event] = trial.events("changes_accepted")
    assert (event["step"], event["files"]) == (2, str(trial.folder / "code/helper.py"))


def test_a_run_never_goes_on_over_another_model(llama, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "base")
    trial = llama(model=str(model), trainer={"lora": {"rank": 2}, "steps": 40})
    trial.pace("hold-1")
    trial.follow()
    trial.until_step(1)
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * 2
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    trial.kill("trainer")
    assert f"{model} has changed, in model.safetensors" in trial.finish(status=1)

    for flags in ([], ["--accept-changes"]):
        assert str(model) in trial.cli("resume", "run", *flags, status=2).stderr
    shutil.rmtree(model)
    assert f"{model} can't be read" in trial.cli("resume", "run", status=2).stderr
    shutil.copytree(tiny_llama, model, copy_function=shutil.copyfile)
    trial.cli("resume", "run", "trainer.steps=5")
    trial.cli("wait", "run")
    trial.assert_completed(5)


def test_a_starting_model_with_nan_weights_is_named_as_the_cause(llama, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "base")
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * float("nan")
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    said = llama(model=str(model)).cli("run", "job.yaml", status=1).stderr
    assert "The starting model has weights that are NaN" in said
