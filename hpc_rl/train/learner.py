"""One rank's learner."""

import math
import time
from concurrent.futures import Future
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.trainer import TrainerSettings, lr_factor
from hpc_rl.stats import MetricValues, merge
from hpc_rl.train import checkpoint_files
from hpc_rl.train.backends.base import TrainBackend
from hpc_rl.train.objective import Objective, RankBatch, SuspectSample, dtype_for
from hpc_rl.train.speed import speed_metrics


class Learner:
    """Trains an objective on a back end, one step at a time. Every method is a collective."""

    def __init__(
        self, objective: Objective[Any], backend: TrainBackend, settings: TrainerSettings, seed: int
    ) -> None:
        self.mesh = backend.mesh
        self.objective = objective
        # The steps done, which is the version of the weights.
        self.step = 0
        # Why the last step left out updates, if it did.
        self.skip_reason = ""
        # The last step's `tokens_per_s`, `mfu` and `peak_memory`.
        self.speed: MetricValues = {}
        self._settings = settings
        self._seed = seed
        self._backend = backend
        backend.attach(self.objective)

    def use_settings(self, job: Job) -> None:
        """Learn as this job does from the next step on."""
        self._settings, self._seed = job.trainer, job.seed
        self._backend.use_settings(job.trainer)
        self.objective.use_settings(job)

    def update(self, groups: list[bytes]) -> MetricValues:
        """Train one step on this rank's share of the batch. All ranks return the same metrics."""
        began = time.perf_counter()
        seed = int(np.random.SeedSequence([self._seed, self.step]).generate_state(1)[0])
        torch.manual_seed(seed + self.mesh.data.rank)
        plan = self.objective.plan(RankBatch(groups, self.step, seed, self.mesh.data))
        factor = lr_factor(self.step + 1, self._settings)
        norms, parts = [], [plan.stats]
        for micro_batches in plan.updates:
            norm, stats = self._backend.update(micro_batches, factor)
            norms.append(norm)
            parts.append(stats)
        self.step += 1
        seconds, dtype = time.perf_counter() - began, dtype_for(self._settings.precision)
        self.speed = speed_metrics(plan.work, seconds, self.mesh, dtype)
        metrics = self.objective.metrics(self.mesh.data.merge(merge(parts)))
        applied = list(filter(math.isfinite, norms))
        skipped = 1 if plan.skip_reason else len(norms) - len(applied)
        self.skip_reason = plan.skip_reason or (self._explain_skip(groups) if skipped else "")
        finite = {
            name: each if math.isfinite(each or 0) else None for name, each in metrics.items()
        }
        return finite | {
            "loss": None if skipped else (metrics["loss"] or 0.0) / len(norms),
            "grad_norm": fmean(applied) if applied else None,
            "skipped_updates": skipped,
            "lr": factor * self._settings.lr,
        }

    def release_memory(self) -> None:
        """Free the GPU memory that a step needed, for an engine that shares the GPU."""
        if self.mesh.world.device.type == "cuda":
            torch.cuda.empty_cache()
            self.mesh.world.barrier()

    def save(self, folder: Path) -> Future[list[Path]]:
        """Start to write all that `load` needs. The future gives the files that this rank wrote."""
        return checkpoint_files.save(folder, self.objective, self._backend, self.step)

    def load(self, folder: Path, *, keep_step: bool = False) -> None:
        step = checkpoint_files.load(folder, self.objective, self._backend)
        self.step = self.step if keep_step else step

    def _explain_skip(self, groups: list[bytes]) -> str:
        suspect = max(self.mesh.data.gather(self.objective.suspect(groups), SuspectSample))
        return f"Its gradient was not finite. The largest reward was {suspect.description}."
