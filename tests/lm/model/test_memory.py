"""The estimates, against the same models on the meta device, which has shapes but no memory."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import sdpa_attention

from hpc_rl.lm.model.memory import ModelSize, plan_memory
from hpc_rl.lm.training import objective
from hpc_rl.spec.sections.trainer import LoraSettings, TrainerSettings
from tests.lm.model.configs import QWEN2_1_5B, QWEN3_8B, QWEN3_30B_A3B
from tests.lm.training.plain_grpo import distance, plain_gradients, random_groups
from tests.lm.training.test_objective import backward, objective_for

BILLION, TOKENS = 10**9, 16_384
each_model = pytest.mark.parametrize(
    "config", [QWEN2_1_5B, QWEN3_8B, QWEN3_30B_A3B], ids=["1.5B", "8B", "30B-A3B"]
)


def on_meta(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype="bfloat16")


def fused_attention(query, key, value, **_):
    """The meta device would use the plain formula, which keeps tokens x tokens scores."""
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]


@each_model
def test_a_tokens_activations_are_within_15_percent_of_what_torch_keeps(config, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", fused_attention)
    # Or a mask makes `transformers` copy the keys for each head, which flex attention does not.
    monkeypatch.setattr(sdpa_attention, "use_gqa_in_sdpa", lambda *_: True)
    config = config | {"num_hidden_layers": 4}
    network, kept = on_meta(config), {}
    weights = {each.untyped_storage()._cdata for each in network.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    tokens = torch.zeros((1, TOKENS), dtype=torch.long, device="meta")
    mask = torch.ones((1, 1, TOKENS, TOKENS), dtype=torch.bool, device="meta")
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network.model(tokens, attention_mask=mask, use_cache=False)

    measured = sum(storage.nbytes() for key, storage in kept.items() if key not in weights)
    assert ModelSize.of(config).token_bytes(False) * TOKENS == pytest.approx(measured, rel=0.15)


@each_model
def test_the_parameters_are_counted_from_the_config(config):
    assert ModelSize.of(config).parameters == pytest.approx(on_meta(config).num_parameters(), 0.001)


@pytest.mark.parametrize(
    ("settings", "gigabytes"),
    [
        # 2 bytes of weights, 4 of gradients and 12 for the optimizer. Each stage divides one more.
        ({"zero": 1}, 10 * (6 + 12 / 8)),
        ({"zero": 0}, 10 * (6 + 12 / 8)),
        ({"zero": 2}, 10 * (2 + 16 / 8)),
        ({"zero": 3}, 10 * 18 / 8 + 2),
        ({"zero": 2, "offload": "optimizer"}, 10 * 2),
        ({"lora": LoraSettings()}, 10 * 2),
    ],
    ids=str,
)
def test_a_ranks_state_follows_the_zero_stage(settings, gigabytes):
    plan = plan_memory(TrainerSettings(**settings), ModelSize(10 * BILLION), 8, 100, 80 * BILLION)
    assert plan.state == gigabytes * BILLION


@pytest.mark.parametrize(
    ("setting", "gpu", "runs"), [("auto", BILLION, 1), ("auto", 10**7, 2), (False, 10**7, 1)]
)
def test_the_trainer_checkpoints_activations_that_would_not_fit_unless_told_not_to(
    tiny_llama, monkeypatch, setting, gpu, runs
):
    monkeypatch.setattr(objective, "gpu_memory", lambda _: gpu)
    trained, calls = objective_for(tiny_llama, activation_checkpointing=setting), []
    trained.probe()
    trained.network.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))

    for _ in range(2):
        trained.zero_grad()
        found, _ = backward(trained, random_groups(2))

    # Two steps, each of one micro-batch and the filler.
    assert len(calls) == 4 * runs
    network = AutoModelForCausalLM.from_pretrained(tiny_llama)
    assert distance(found, plain_gradients(network, random_groups(2))) < 1e-5
