import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from hpc_rl.errors import BadInput
from hpc_rl.lm.engines.torch.network import read_weights
from hpc_rl.lm.model.lora_merge import merge_adapter
from hpc_rl.lm.training.lora import check_targets
from hpc_rl.spec.sections.trainer import LoraSettings
from hpc_rl.weights.buckets import write_export
from tests.lm.training.plain_grpo import plain_logprobs, random_groups
from tests.lm.training.test_objective import SMALL, backward, objective_for, plan_for

TOKENS = torch.tensor([[5, 9, 14, 3]])


def trained_objective(model, **settings):
    objective = objective_for(model, **settings)
    for parameter in objective.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.05)
    return objective


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 8, "mlp_only_layers": [0]}),
    ],
)
def test_the_merged_model_and_the_adapter_are_both_the_trained_policy(tmp_path, kind, settings):
    base, saved = tmp_path / "base", tmp_path / "saved"
    config = AutoConfig.for_model(kind, **SMALL, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(base)
    objective = trained_objective(base, lora=LoraSettings(rank=4)).eval()
    expected = objective.network(TOKENS).logits

    write_export(objective.export(), saved, 2**29)

    assert torch.equal(objective.network(TOKENS).logits, expected)
    merged, report = AutoModelForCausalLM.from_pretrained(saved, output_loading_info=True)
    assert not any(report.values()) and not any("lora" in name for name in merged.state_dict())
    torch.testing.assert_close(merged(TOKENS).logits, expected, atol=1e-4, rtol=0)
    start = AutoModelForCausalLM.from_pretrained(base)
    assert (start(TOKENS).logits - expected).abs().max() > 0.1
    adapted = PeftModel.from_pretrained(start, saved / "adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, expected)

    write_export(objective.export_adapter(), tmp_path / "sent", 2**29)
    changed, whole = read_weights(merge_adapter(tmp_path / "sent", base)), read_weights(saved)
    assert len(changed) == len(read_weights(tmp_path / "sent/adapter")) / 2
    torch.testing.assert_close(changed, {name: whole[name] for name in changed}, rtol=0, atol=0)


def test_an_export_from_bfloat16_keeps_a_small_change_whole(tiny_llama, tmp_path):
    lora = LoraSettings(rank=4, alpha=8, targets=["v_proj"])
    objective = objective_for(tiny_llama, lora=lora, precision="bfloat16")
    layer = objective.network.model.layers[0].self_attn.v_proj
    torch.nn.init.normal_(layer.lora_B["default"].weight, std=1e-5)
    expected = 2 * layer.lora_B["default"].weight.double() @ layer.lora_A["default"].weight.double()

    write_export(objective.export(), tmp_path / "saved", 2**29)

    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    change = merged.model.layers[0].self_attn.v_proj.weight.double() - layer.base_layer.weight
    assert (change - expected).norm() < 0.01 * expected.norm()


def test_the_reference_is_the_base_and_only_the_targets_are_trained(tiny_llama):
    objective = trained_objective(tiny_llama, lora=LoraSettings(targets=["v_proj"]), kl_weight=0.1)
    base, (group,) = AutoModelForCausalLM.from_pretrained(tiny_llama), random_groups(1)

    ((micro_batch,),) = plan_for(objective, [group]).updates
    gradients, metrics = backward(objective, [group])

    rows = plain_logprobs(base, group)
    pairs = zip(rows, group, strict=True)
    expected = {each.rollout_id: row[torch.tensor(each.loss_mask) == 1] for row, each in pairs}
    found = {
        each.rollout[1]: row for each, row in micro_batch.precomputed.reference_logprobs.items()
    }
    torch.testing.assert_close(found, expected)
    assert metrics["kl"] > 1e-4
    trained = [name for name, each in gradients.items() if each is not None]
    assert len(trained) == 4 and all(".v_proj.lora_" in name for name in trained)
    assert len(list(objective.parameters())) == len(list(base.parameters())) + 4


def test_a_target_that_the_model_lacks_is_refused(tiny_llama):
    check_targets(LoraSettings(targets=["q_proj"]), tiny_llama)
    with pytest.raises(BadInput, match=r'"qproj".*Did you mean q_proj.*among down_proj'):
        check_targets(LoraSettings(targets=["qproj"]), tiny_llama)
