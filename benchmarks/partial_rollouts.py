"""The share of generated tokens that are trained on, when replicas are preempted with notice.

The only replica gets notice once in each step, at a seeded point of its rollouts, which all have
the same length. The same run is then made with no progress kept.

Usage: python -m benchmarks.partial_rollouts FOLDER [--steps N] [--sglang PYTHON]
"""

import argparse
import random
import signal
from contextlib import closing
from pathlib import Path
from statistics import median

from transformers import AutoConfig

from tests.lm.engines.models import save_llama
from tests.runs.trial import Trial, language, merged
from tests.tiny_llama import save_tiny_llama

LENGTH, GROUPS, GROUP_SIZE = 900, 2, 2
# SGLang hands over its tokens 16 at a time, so a cut generation may have made that many unseen.
UNSEEN = 16


def slow_model(folder):
    """It never stops early, and a rollout takes much longer than a replica has after its notice."""
    template = save_tiny_llama(folder / "template")
    sizes = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 2048, "num_hidden_layers": 6}
    AutoConfig.from_pretrained(template, **sizes).save_pretrained(template)
    return save_llama(template, folder / "model", seed=0)


def measure(folder, job, keeps):
    steps, chance, in_a_step = (
        job["trainer"]["steps"],
        random.Random(0),
        LENGTH * GROUPS * GROUP_SIZE,
    )
    with closing(Trial(folder, job)) as trial:

        def made():
            return (folder / "made").stat().st_size

        if not keeps:
            (folder / "keep-nothing").touch()
        trial.cli("submit", "job.yaml", "cluster.executor=local")
        for step in range(steps):
            trial.until(lambda step=step: trial.step >= step, limit=900)
            point = made() + (step + chance.random()) / steps * in_a_step
            trial.until(lambda point=point: made() >= point, limit=900)
            trial.kill("rollout", signal.SIGTERM)
        trial.cli("wait", "run")
        audit, lines = trial.assert_completed(steps), trial.lines("metrics")
        unseen = UNSEEN * GROUP_SIZE * audit["reissued"] * ("python" in job["rollout"])
        trained = sum(sample["response_length"] for sample in trial.rollouts())
        print(
            f"{folder.name}: {trained / (made() + unseen):.1%} of the tokens were trained "
            f"on; {audit['continued']} of {audit['reissued']} reissued tasks were continued; "
            f"logprob_gap at most {max(line['logprob_gap'] for line in lines):.1e}; "
            f"a step took {median(line['step_s'] for line in lines):.0f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--sglang", metavar="PYTHON")
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    rollout = {
        "workflow": f"{Path(__file__).with_name('counting.py')}:workflow",
        "reward": None,
        "group_size": GROUP_SIZE,
        "max_staleness": 0,
        "sampling": {"max_new_tokens": LENGTH},
    }
    if options.sglang:
        rollout |= {"backend": "sglang:d1", "python": options.sglang}
    trainer = {"steps": options.steps, "batch_size": GROUPS, "lr": 1e-6}
    job = merged(language(slow_model(options.folder)), {"rollout": rollout, "trainer": trainer})
    measure(options.folder / "continued", job, keeps=True)
    measure(options.folder / "nothing-kept", job, keeps=False)


if __name__ == "__main__":
    main()
