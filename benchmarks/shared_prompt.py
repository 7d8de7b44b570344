"""The trainer's forward and backward time, with each prompt computed once and once a sample.

The batch is shaped like the demo's: 4 prompts of 23 tokens, each with 4 samples of up to 12.

Usage: python benchmarks/shared_prompt.py [--model NAME_OR_FOLDER] [--repeats N]
"""

import argparse
import random
import statistics
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from hpc_rl.lm.sample import Sample, encode_group
from hpc_rl.lm.training.objective import LanguageObjective
from hpc_rl.spec.sections.rollout import Sampling
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.train.objective import RankBatch
from hpc_rl.train.ranks import Ranks

PROMPTS, SAMPLES, PROMPT_TOKENS, MAX_RESPONSE_TOKENS = 4, 4, 23, 12


def demo_batch() -> list[bytes]:
    chance = random.Random(0)
    groups = []
    for index in range(PROMPTS):
        prompt = chance.choices(range(256), k=PROMPT_TOKENS)
        group = [
            Sample(tokens=prompt, group_index=index, rollout_id=n, reward=n % 2)
            for n in range(SAMPLES)
        ]
        for sample in group:
            response = chance.choices(range(256), k=chance.randint(2, MAX_RESPONSE_TOKENS))
            sample.append_response_tokens(response, [-30.0] * len(response), version=0)
        groups.append(encode_group(group))
    return groups


def forward_and_backward(objective: LanguageObjective, share: RankBatch) -> float:
    objective.zero_grad()
    start = time.perf_counter()
    (micro_batches,) = objective.plan(share).updates
    for micro_batch in micro_batches:
        objective(micro_batch)[0].backward()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def gradient(objective: LanguageObjective) -> torch.Tensor:
    return torch.cat(
        [p.grad.flatten().float() for p in objective.parameters() if p.grad is not None]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    model = Path(options.model)
    if not model.is_dir():
        files = ["config.json", "*.safetensors*"]
        model = Path(snapshot_download(options.model, allow_patterns=files))

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    share = RankBatch(demo_batch(), version=0, seed=0, ranks=Ranks(device=device))
    ways = {
        name: LanguageObjective(model, TrainerSettings(share_prompts=shared), Sampling()).to(device)
        for name, shared in (("padded rows", False), ("shared prompts", True))
    }
    # In turns, so that both meet the same machine. The first turn warms up.
    _, *turns = (
        [forward_and_backward(objective, share) for objective in ways.values()]
        for _ in range(options.repeats + 1)
    )

    print(f"{options.model} on {device}, {torch.get_num_threads()} threads")
    for name, times in zip(ways, zip(*turns, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
    print(f"ratio: {statistics.median(plain / shared for plain, shared in turns):.2f}")
    plain, shared = map(gradient, ways.values())
    print(f"the gradients differ by {(shared - plain).norm() / plain.norm():.1e} of their norm")


if __name__ == "__main__":
    main()
