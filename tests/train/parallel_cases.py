"""What each of four ranks does for test_parallelism.py. One start runs every case.

Usage: python -m tests.train.parallel_cases RANK FOLDER
"""

import random
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from hpc_rl.lm.sample import encode_group
from tests.lm.tiny_moe import EXPERTS, EXPERTS_A_TOKEN, LAYERS
from tests.lm.training.plain_grpo import random_groups
from tests.lm.training.test_recorded_choices import keep_random_sets
from tests.train.cases import batch_for, join

RANKS = 4
# The ranks that share a row, and the ZeRO stage. With four, each key-value head is copied.
SHAPES = [(2, 0), (2, 2), (2, 3), (4, 1)]
# By name: the model, the ranks that share its experts, and other settings.
MIXTURES = {
    "zero-0": ("moe", 2, {}),
    "zero-2": ("moe", 4, {"zero": 2}),
    "zero-3": ("moe", 2, {"zero": 3, "activation_checkpointing": True}),
    "offloaded": ("moe", 2, {"zero": 2, "offload": "optimizer"}),
    "all-offloaded": ("moe", 4, {"zero": 3, "offload": "all"}),
    "with-rows": ("moe", 4, {"zero": 3, "sequence_parallel": 2}),
    "mixtral": ("mixtral", 2, {"zero": 2, "sequence_parallel": 2}),
}
ALL_PARTS = {"lora": None, "max_grad_norm": 0.01}
PLAIN = {"max_grad_norm": 1e9, "micro_batch_tokens": 40}


def recorded_batch():
    """With kept sets, temperatures and experts that the model would not choose by itself."""
    chance, groups = random.Random(0), random_groups(3)
    for sample in (sample for group in groups for sample in group):
        keep_random_sets(sample, chance)
        sample.temperatures = [chance.choice([0.5, 1.0]) for _ in sample.response_tokens]
        rows = range((len(sample.tokens) - 1) * LAYERS)
        experts = [chance.sample(range(EXPERTS), EXPERTS_A_TOKEN) for _ in rows]
        sample.routed_experts = np.int32(experts).reshape(-1, LAYERS, EXPERTS_A_TOKEN)
    return [encode_group(group) for group in groups]


def saved_bytes(learner):
    """What this rank keeps for the backward pass over one sample of 512 tokens, without weights."""
    ((sample, *_),) = random_groups(1)
    sample.append_response_tokens([7] * 500, [-5.0] * 500, version=0)
    weights = {each.untyped_storage().data_ptr() for each in learner.objective.parameters()}
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        learner.update([encode_group([sample])])
    return sum(size for address, size in sizes.items() if address not in weights)


def divide_rows(cases, models):
    cases.model = models / "llama"
    for size, zero in SHAPES:
        learner = cases.learner("lm", sequence_parallel=size, zero=zero, **PLAIN)
        cases.results[f"probe-{size}-{zero}"] = learner.objective.probe().logprobs
        cases.step_and_save(f"gradient-{size}-{zero}", learner, batch_for("lm", 0))
    learner = cases.learner("lm", sequence_parallel=4, zero=3, **PLAIN)
    learner.load(cases.folder / "gradient-2-2")
    cases.step_and_save("resumed", learner, batch_for("lm", 1))
    learner = cases.learner("lm-parts", sequence_parallel=2, zero=3)
    cases.step_and_save("parts", learner, batch_for("lm", 0))
    half = {"precision": "bfloat16", "zero": 2, "offload": "optimizer"}
    learner = cases.learner("lm", sequence_parallel=2, **half, **PLAIN)
    cases.step_and_save("bfloat16", learner, batch_for("lm", 0))
    for size in (1, 2):
        cases.results[f"saved-{size}"] = saved_bytes(cases.learner("lm", sequence_parallel=size))
    cases.model = models / "moe"
    learner = cases.learner("lm", sequence_parallel=2, zero=2, **PLAIN)
    cases.step_and_save("recorded", learner, recorded_batch())


def divide_experts(cases, models):
    """There are three groups, so a rank may have none."""
    for name, (model, size, settings) in MIXTURES.items():
        cases.model = models / model
        learner = cases.learner("lm", expert_parallel=size, **settings, **PLAIN)
        cases.step_and_save(f"experts-{name}", learner, batch_for("lm", 0))
        cases.publish(f"experts-{name}", learner)
    cases.model = models / "moe"
    for size, zero in [(2, 2), (4, 3)]:
        learner = cases.learner("lm", expert_parallel=size, zero=zero, **PLAIN)
        learner.load(cases.folder / "experts-zero-3")
        cases.step_and_save(f"experts-resumed-{zero}", learner, batch_for("lm", 1))
    learner = cases.learner("lm", expert_parallel=2, sequence_parallel=2, zero=2, **PLAIN)
    cases.step_and_save("experts-recorded", learner, recorded_batch())
    for zero in (2, 3):
        learner = cases.learner("lm-parts", expert_parallel=2, zero=zero, **ALL_PARTS)
        cases.step_and_save(f"experts-parts-{zero}", learner, batch_for("lm", 0))
    learner = cases.learner("lm", expert_parallel=2, precision="bfloat16", **PLAIN)
    cases.step_and_save("experts-bfloat16", learner, recorded_batch())


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    with closing(join(int(sys.argv[1]), RANKS, folder / "ranks", None)) as cases:
        divide_experts(cases, folder)
        divide_rows(cases, folder)
