"""One rank's learner: it trains an objective, a step at a time."""

import math
from concurrent.futures import Future, wait
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from hpc_rl.algorithms.schedules import lr_share
from hpc_rl.errors import RunError
from hpc_rl.spec.trainer import Trainer
from hpc_rl.stats import Figures, merge
from hpc_rl.train import snapshot
from hpc_rl.train.objective import Objective, Share
from hpc_rl.train.optimizer import Optimizer
from hpc_rl.train.ranks import Ranks


class Learner:
    """Every method but `await_reader` is a collective."""

    def __init__(
        self, objective: Objective[Any], settings: Trainer, ranks: Ranks, seed: int
    ) -> None:
        self.objective = objective.to(ranks.device)
        # The steps done, which is the version of the weights.
        self.step = 0
        # Work on another thread, for which the weights must stay as they are.
        self.reader: Future[Any] | None = None
        self._settings = settings
        self._ranks = ranks
        self._seed = seed
        self._optimizer = Optimizer(self.objective, settings, ranks)

    def update(self, groups: list[bytes]) -> Figures:
        """Train one step on this rank's share of the batch. All ranks return the same figures."""
        seed = int(np.random.SeedSequence([self._seed, self.step]).generate_state(1)[0])
        torch.manual_seed(seed + self._ranks.rank)
        plan = self.objective.plan(Share(groups, self.step, seed, self._ranks))
        share = lr_share(self.step + 1, self._settings)
        self._optimizer.scale_lr(share)
        norms, parts = [], [plan.stats]
        for micro_batches in plan.updates:
            norm, stats = self._optimizer.update(self._filled(micro_batches), self.await_reader)
            self._require_finite(norm)
            norms.append(norm)
            parts.append(stats)
        self.step += 1
        figures = self.objective.figures(self._ranks.merge(merge(parts)))
        loss = (figures["loss"] or 0.0) / len(norms)
        return figures | {"loss": loss, "grad_norm": fmean(norms), "lr": share * self._settings.lr}

    def await_reader(self) -> None:
        if self.reader:
            wait([self.reader])

    def release_memory(self) -> None:
        """Hand the GPU's driver back what a step needed, for an engine that shares the GPU."""
        if self._ranks.device.type == "cuda":
            torch.cuda.empty_cache()
            self._ranks.barrier()

    def save(self, folder: Path) -> list[Path]:
        """Write all that `load` needs. Returns the files that this rank wrote."""
        return snapshot.save(folder, self.objective, self._optimizer, self.step, self._ranks)

    def load(self, folder: Path) -> None:
        self.await_reader()
        self.step = snapshot.load(folder, self.objective, self._optimizer)

    def _filled(self, micro_batches: list[Any]) -> list[Any]:
        """As many as the busiest rank has: ZeRO 2 reduces after each, and would hang."""
        (most,) = self._ranks.max([max(len(micro_batches), 1)])
        fillers = [self.objective.filler() for _ in range(int(most) - len(micro_batches))]
        return micro_batches + fillers

    def _require_finite(self, norm: float) -> None:
        if not math.isfinite(norm):
            raise RunError(
                f"The gradient of step {self.step + 1} is not finite, and was not applied. "
                "Look for rewards or observations that are huge or NaN, or lower trainer.lr."
            )
