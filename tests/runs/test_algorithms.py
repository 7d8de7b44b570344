"""Whole runs with the parts of the algorithms, whose trainer is killed."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

OWN = Path(__file__).with_name("own_algorithm.py")


def killed_and_replayed(llama, **trainer):
    """The trainer dies after step 5 of 6, and the last checkpoint is of step 3."""
    trial = llama(
        rollout={"reward": f"{OWN}:in_parts"},
        trainer={"steps": 6, **trainer},
        checkpoint={"every": 3, "export_every": 5},
    )
    trial.pace("hold-5")
    trial.follow()
    fifth = trial.run / "exports/step-00000005/model.safetensors"
    trial.until(fifth.exists)
    before_the_kill = fifth.rename(trial.folder / "fifth").read_bytes()
    trial.kill("trainer")
    assert "Resumed from step 3, with 2 step(s) to replay" in trial.finish()

    assert fifth.read_bytes() == before_the_kill
    assert trial.assert_completed(6)["regenerated"] == 0
    return trial


def test_ppo_with_a_reference_a_schedule_and_several_updates_survives_a_kill(llama):
    trial = killed_and_replayed(
        llama,
        algorithm="ppo",
        kl_weight=0.1,
        entropy_weight=0.01,
        passes=2,
        minibatches=2,
        lr_schedule="linear",
        warmup_steps=2,
        lr_floor=0,
        zero=2,
    )
    lines = trial.lines("metrics")
    assert [1e3 * line["lr"] for line in lines] == pytest.approx([0.5, 1, 1, 0.75, 0.5, 0.25])
    assert lines[-1]["kl"] > 0 and lines[-1]["value_loss"] > 0
    assert lines[0]["logprob_gap"] < 1e-3


def test_lora_with_a_users_loss_and_advantages_survives_a_kill(llama, tiny_llama):
    trial = killed_and_replayed(
        llama,
        lora={"rank": 2, "targets": ["v_proj"]},
        kl_weight=0.1,
        loss=f"{OWN}:halved",
        advantage=f"{OWN}:best_wins",
    )
    lines = trial.lines("metrics")
    assert all(0 < line["advantage"] < 1 and line["reward/parity"] == 0.5 for line in lines)
    assert max(line["logprob_gap"] or 0 for line in lines) < 1e-4
    start, final = (
        load_file(each / "model.safetensors") for each in (tiny_llama, trial.run / "final")
    )
    changed = [name for name in start if not start[name].equal(final[name])]
    assert len(changed) == 2 and all("v_proj" in name for name in changed)
    adapter = sum(file.stat().st_size for file in (trial.run / "final/adapter").iterdir())
    # A line counts up to two versions, and the last has the merged model too.
    moved = {line["weights_bytes"] for line in lines[:-1]} - {0}
    assert moved and moved <= {adapter, 2 * adapter}

    trial.cli("export", "run", "exported", "--step", 3)
    assert load_file(trial.folder / "exported/model.safetensors").keys() == start.keys()
