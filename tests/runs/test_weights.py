"""Whole runs in which weights move each way, with faults on the way."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.runs.trial import merged

JOB = {
    "rollout": {"reward": "mine.py:varied", "max_staleness": 0},
    "weights": {"bucket_size": "100K"},
    "trainer": {"steps": 4},
}


@pytest.fixture
def job(llama, tmp_path):
    def make(**changes):
        scratch = {
            "weights": {"scratch": "$NODE_DISK/mine"},
            "cluster": {"env": {"NODE_DISK": str(tmp_path)}},
        }
        return llama(**merged(merged(JOB, scratch), changes))

    yield make
    assert not list(tmp_path.glob("mine/*/*")), "copies were left"


def assert_served_as_trained(trial, steps):
    trial.assert_completed(steps)
    assert max(line["logprob_gap"] for line in trial.lines("metrics")) < 1e-3
    assert all(line["grad_norm"] for line in trial.lines("metrics")[:2])
    assert not os.listdir(trial.run / "weights")


def test_deltas_from_zero_3_survive_a_flipped_byte_and_end_in_whole_weights(job, tmp_path):
    trial = job(
        data={"eval": "prompts.jsonl"},
        weights={"via": "delta"},
        # In float32, only the file of the embeddings has a delta.
        trainer={"zero": 3, "sbatch": {"ntasks-per-node": 2}},
        checkpoint={"export_every": 3},
        eval={"every": 2},
        callbacks=["mine.py:Flip"],
    )
    trial.follow()
    assert "Version 2 did not arrive whole" in trial.finish()
    assert_served_as_trained(trial, 4)
    assert (tmp_path / "mine").is_dir()
    assert len(trial.events("weights_missed")) == 1 and not trial.events("replica_broken")
    assert [(line["step"], line["count"]) for line in trial.lines("eval")] == [
        (0, 6),
        (2, 6),
        (4, 6),
    ]
    trial.cli("export", "run", tmp_path / "exported")
    final, exported, earlier = (
        AutoModelForCausalLM.from_pretrained(folder).state_dict()
        for folder in (
            trial.run / "final",
            tmp_path / "exported",
            trial.run / "exports/step-00000003",
        )
    )
    torch.testing.assert_close(final, exported, rtol=0, atol=0)
    assert not torch.equal(final["lm_head.weight"], earlier["lm_head.weight"])


def survive_a_kill_in_mid_broadcast(job, timeout):
    trial = job(
        rollout={"backend": "torch:d2"},
        weights={"via": "broadcast", "timeout": timeout},
        trainer={"steps": 1000, "stop_at_reward": 2},
        callbacks=["mine.py:HoldBroadcast", "mine.py:Pace"],
    )
    trial.pace("slow")
    trial.follow()
    trial.until((trial.folder / "halfway").exists)
    trial.kill("rollout")
    (trial.folder / "halfway").unlink()
    trial.until(lambda: trial.events("replica_back"))
    trial.until_it_moves_on()
    (trial.folder / "enough").touch()
    trial.finish()
    assert len(trial.events("started")) == 1 and not trial.events("replica_broken")
    assert trial.assert_completed(trial.step)["regenerated"] == 0
    return trial


def test_a_replica_killed_in_mid_broadcast_holds_up_nobody_and_its_successor_catches_up(job):
    trial = survive_a_kill_in_mid_broadcast(job, timeout="1h")
    assert_served_as_trained(trial, trial.step)
