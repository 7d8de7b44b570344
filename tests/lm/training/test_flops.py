"""A step's work, against what torch counts while it runs."""

import pytest
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from hpc_rl.lm.training.attention import model_inputs
from hpc_rl.spec.sections.trainer import LoraSettings
from tests.lm.tiny_moe import save_tiny_moe
from tests.lm.training.plain_grpo import random_groups
from tests.lm.training.test_objective import SMALL, objective_for, plan_for, with_flat_rewards

# Of the tiny models: 4 heads of 16, and two products for each pair of a query and a key.
PER_PAIR_AND_LAYER = 2 * 2 * 4 * 16


def products_with_weights(objective, groups):
    """What torch counts in a step. That leaves out attention, whose CPU kernel it doesn't know."""
    # A model's first pass is made twice, to look at its logits.
    objective.probe(), plan_for(objective, groups)
    with FlopCounterMode(display=False) as counter:
        plan = plan_for(objective, groups)
        for update in plan.updates:
            for micro_batch in update:
                objective(micro_batch)[0].backward()
    return plan, counter.get_total_flops()


def visible_pairs(objective, plan):
    layouts = [each.layout for update in plan.updates for each in update]
    masks = (model_inputs(each, objective.network)["attention_mask"] for each in layouts)
    return sum(int(mask.sum()) for mask in masks)


@pytest.mark.parametrize(
    ("settings", "attention_passes", "tolerance"),
    [
        ({}, 3, 0.002),
        ({"kl_weight": 0.1, "minibatches": 2}, 5, 0.002),
        ({"advantage": "gae"}, 7, 0.002),
        # No gradient flows into the frozen embeddings, which spares a little of the first layer.
        ({"lora": LoraSettings(rank=2)}, 3, 0.05),
    ],
    ids=str,
)
def test_the_operations_are_those_that_torch_counts(
    tiny_llama, settings, attention_passes, tolerance
):
    objective = objective_for(tiny_llama, **settings)
    plan, counted = products_with_weights(objective, random_groups(3))
    attention = attention_passes * 2 * PER_PAIR_AND_LAYER * visible_pairs(objective, plan)
    assert plan.work.flops == pytest.approx(counted + attention, rel=tolerance)


def test_only_the_experts_that_a_token_uses_count(tmp_path):
    objective = objective_for(save_tiny_moe(tmp_path))
    objective.network.set_experts_implementation("eager")
    plan, counted = products_with_weights(objective, random_groups(3))
    attention = 3 * 3 * PER_PAIR_AND_LAYER * visible_pairs(objective, plan)
    assert plan.work.flops == pytest.approx(counted + attention, rel=0.002)


def test_a_sliding_window_limits_the_pairs_that_count(tmp_path):
    groups, flops = random_groups(2), {}
    for window in (1, 2):
        config = AutoConfig.for_model("mistral", **SMALL, sliding_window=window)
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / str(window))
        tokens, flops[window] = plan_for(objective_for(tmp_path / str(window)), groups).work
    # Each token but a prompt's first sees one more, in 2 layers of width 32.
    assert flops[2] - flops[1] == (tokens - len(groups)) * 2 * 4 * 32 * 3


def test_shared_prompts_and_skipped_groups_are_not_counted(tiny_llama):
    groups = with_flat_rewards(random_groups(2), 0)
    ends = [len(each.tokens) - each.loss_mask[::-1].index(1) for each in groups[1]]
    fed = {
        tuple(s.tokens[:n]) for s, end in zip(groups[1], ends, strict=True) for n in range(1, end)
    }
    assert plan_for(objective_for(tiny_llama), groups).work.tokens == len(fed)
