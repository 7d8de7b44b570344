"""For how long a checkpoint holds up training, beside writing the same tensors before going on.

Usage: python -m benchmarks.checkpoints FOLDER [key=value ...]
"""

import argparse
import shutil
import time
from pathlib import Path
from statistics import median

from safetensors.torch import save_file

from hpc_rl import load_job
from hpc_rl.lm.model.files import fetch_model
from hpc_rl.lm.training.made_up import made_up_group
from hpc_rl.lm.training.objective import LanguageObjective
from hpc_rl.train.backends.base import PARTS, create_backend
from hpc_rl.train.learner import Learner
from hpc_rl.train.ranks import Ranks
from tests.conftest import CHECKOUT

ROUNDS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    settings = ["trainer.skip_flat_groups=false", *options.settings]
    job = load_job(CHECKOUT / "jobs/arithmetic.yaml", settings)
    backend = create_backend(job.trainer, Ranks())
    objective = LanguageObjective(fetch_model(job.model).folder, job.trainer, job.rollout.sampling)
    learner = Learner(objective, backend, job.trainer, job.seed)
    vocabulary = objective.config.vocab_size
    groups = [made_up_group(n, job, 48, vocabulary) for n in range(job.trainer.batch_size)]

    def write_first(folder):
        tensors = {
            f"{part}/{name}": backend.pieces(parameter, part)[0].values
            for part in PARTS
            for name, parameter in backend.trained.items()
        }
        save_file(tensors, folder / "plain.safetensors")

    def step_after(save):
        options.folder.mkdir(parents=True)
        began = time.perf_counter()
        save(options.folder)
        learner.update(groups)
        seconds = time.perf_counter() - began
        shutil.rmtree(options.folder)
        return seconds

    learner.update(groups)
    ways = (lambda folder: None, write_first, learner.save)
    rounds = [[step_after(way) for way in ways] for _ in range(ROUNDS)]
    alone, first, beside = map(median, zip(*rounds, strict=True))
    print(f"A step takes {alone:.2f} s. Writing first adds {first - alone:.2f} s.")
    print(f"A checkpoint adds {beside - alone:.2f} s, or {(beside - alone) / (first - alone):.0%}.")


if __name__ == "__main__":
    main()
