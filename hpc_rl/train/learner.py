"""One rank's learner: it trains an objective, a step at a time."""

import math
from concurrent.futures import Future, wait
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from hpc_rl.spec.sections.trainer import TrainerSettings, lr_factor
from hpc_rl.stats import MetricValues, merge
from hpc_rl.train import checkpoint_files
from hpc_rl.train.backends.base import TrainBackend
from hpc_rl.train.backends.deepspeed.backend import DeepSpeedBackend
from hpc_rl.train.backends.deepspeed.config import needs_deepspeed
from hpc_rl.train.backends.single_device import SingleDeviceBackend
from hpc_rl.train.objective import Objective, RankBatch, SuspectSample
from hpc_rl.train.ranks import Ranks


class Learner:
    """Every method but `await_readers` is a collective."""

    def __init__(
        self, objective: Objective[Any], settings: TrainerSettings, ranks: Ranks, seed: int
    ) -> None:
        self.objective = objective.to(ranks.device)
        # The steps done, which is the version of the weights.
        self.step = 0
        # Work on other threads, for which the weights must stay as they are.
        self.readers: list[Future[Any]] = []
        # Why the last step left out updates, if it did.
        self.skip_reason = ""
        self._settings = settings
        self._ranks = ranks
        self._seed = seed
        self._optimizer: TrainBackend = (
            DeepSpeedBackend(self.objective, settings, ranks)
            if needs_deepspeed(settings, ranks.size)
            else SingleDeviceBackend(self.objective, settings)
        )

    def update(self, groups: list[bytes]) -> MetricValues:
        """Train one step on this rank's share of the batch. All ranks return the same figures."""
        seed = int(np.random.SeedSequence([self._seed, self.step]).generate_state(1)[0])
        torch.manual_seed(seed + self._ranks.rank)
        plan = self.objective.plan(RankBatch(groups, self.step, seed, self._ranks))
        share = lr_factor(self.step + 1, self._settings)
        norms, parts = [], [plan.stats]
        for micro_batches in plan.updates:
            filled = self._filled(micro_batches)
            norm, stats = self._optimizer.update(filled, share, self.await_readers)
            norms.append(norm)
            parts.append(stats)
        self.step += 1
        figures = self.objective.figures(self._ranks.merge(merge(parts)))
        applied = list(filter(math.isfinite, norms))
        skipped = 1 if plan.fault else len(norms) - len(applied)
        self.skip_reason = plan.fault or (self._blame(groups) if skipped else "")
        finite = {
            name: each if math.isfinite(each or 0) else None for name, each in figures.items()
        }
        return finite | {
            "loss": None if skipped else (figures["loss"] or 0.0) / len(norms),
            "grad_norm": fmean(applied) if applied else None,
            "skipped_updates": skipped,
            "lr": share * self._settings.lr,
        }

    def await_readers(self) -> None:
        wait(self.readers)

    def release_memory(self) -> None:
        """Hand the GPU's driver back what a step needed, for an engine that shares the GPU."""
        if self._ranks.device.type == "cuda":
            torch.cuda.empty_cache()
            self._ranks.barrier()

    def save(self, folder: Path) -> list[Path]:
        """Write all that `load` needs. Returns the files that this rank wrote."""
        return checkpoint_files.save(
            folder, self.objective, self._optimizer, self.step, self._ranks
        )

    def load(self, folder: Path) -> None:
        self.await_readers()
        self.step = checkpoint_files.load(folder, self.objective, self._optimizer)

    def _filled(self, micro_batches: list[Any]) -> list[Any]:
        """As many as the busiest rank has: ZeRO 2 reduces after each, and would hang."""
        (most,) = self._ranks.max([max(len(micro_batches), 1)])
        fillers = [self.objective.filler() for _ in range(int(most) - len(micro_batches))]
        return micro_batches + fillers

    def _blame(self, groups: list[bytes]) -> str:
        suspect = max(self._ranks.gather(self.objective.suspect(groups), SuspectSample))
        return f"Its gradient was not finite. The largest reward was {suspect.description}."
