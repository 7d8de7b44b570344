"""Whole runs on CUDA devices, where `precision: auto` is bfloat16."""

import json

import pytest

from tests.lm.tiny_moe import ALL_LAYERS, save_tiny_moe
from tests.runs.test_weights import JOB, survive_a_kill_in_mid_broadcast
from tests.runs.trial import merged

# bfloat16 has about three digits.
GAP = 0.05


@pytest.fixture(params=["torch", pytest.param("sglang", marks=pytest.mark.sglang)])
def train(request, llama):
    rollout = {"backend": request.param}
    if request.param == "sglang":
        rollout["python"] = request.getfixturevalue("sglang_python")
        rollout["server_args"] = {"mem-fraction-static": 0.3, "attention-backend": "triton"}

    def train(**changes):
        trial = llama(**merged(merged(JOB, {"rollout": rollout}), changes))
        trial.cli("run", "job.yaml")
        trial.assert_completed(4)
        assert max(line["logprob_gap"] for line in trial.lines("metrics")) < GAP
        assert not trial.events("weights_missed") and not trial.events("replica_broken")
        exported = json.loads((trial.run / "final/config.json").read_text())["dtype"]
        assert exported == ("float32" if "lora" in changes.get("trainer", {}) else "bfloat16")
        return trial

    return train


@pytest.mark.gpu(2)
def test_weights_are_broadcast_over_nccl(train):
    trial = train(weights={"via": "broadcast"}, cluster={"env": {"NCCL_DEBUG": "INFO"}})
    assert "nranks 2" in trial.cli("logs", "run", "--role", "trainer").stdout.lower()


@pytest.mark.gpu(3)
def test_a_replica_killed_in_a_broadcast_over_nccl_holds_up_nobody(llama):
    survive_a_kill_in_mid_broadcast(lambda **changes: llama(**merged(JOB, changes)), "20s")


@pytest.mark.gpu(1)
def test_zero_3_trains_in_bfloat16_with_everything_offloaded_and_publishes_deltas(train):
    trial = train(weights={"via": "delta"}, trainer={"zero": 3, "offload": "all", "lr": 1e-6})
    whole = sum(file.stat().st_size for file in (trial.run / "final").glob("*.safetensors"))
    assert trial.lines("metrics")[-1]["weights_bytes"] < whole / 2


@pytest.mark.gpu(1)
def test_the_trainer_and_the_engine_take_turns_on_one_gpu(train):
    train(cluster={"layout": "colocated"}, trainer={"offload": "optimizer"})


@pytest.mark.gpu(1)
def test_an_adapter_is_served_beside_the_weights(train):
    train(trainer={"lora": {"rank": 16}, "lr": 1e-3})


@pytest.mark.gpu(2)
def test_rows_and_experts_are_divided_among_two_gpus(train, tmp_path):
    model = save_tiny_moe(tmp_path / "moe", sparse_layers=ALL_LAYERS)
    divided = {"sequence_parallel": 2, "expert_parallel": 2, "sbatch": {"gpus-per-node": 2}}
    train(model=str(model), trainer=divided, rollout={"routing_replay": True})
