"""Running means and variances, by which observations and rewards are normalised."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpc_rl.control.fragment import OUTLIER_FACTOR
from hpc_rl.control.policies.saved import MAX_DEVIATIONS, MIN_VARIANCE
from hpc_rl.control.policies.spaces import Array


class BatchMoments(NamedTuple):
    """Of some rows, in a form that can be sent to other ranks."""

    rows: int
    mean: list[float]
    variance: list[float]


def moments_of(rows: np.ndarray) -> BatchMoments:
    exact = rows.astype(np.float64)
    return BatchMoments(len(rows), exact.mean(0).tolist(), exact.var(0).tolist())


class RunningMeanVariance(nn.Module):
    """Of every row so far. The columns that are not `measured` keep mean 0 and variance 1."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, measured: Sequence[bool]) -> None:
        super().__init__()
        self._measured = np.array(measured, bool)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(len(measured), dtype=torch.float64))
        self.register_buffer("variance", torch.ones(len(measured), dtype=torch.float64))

    def add(self, summary: BatchMoments) -> None:
        """As Chan et al. (1979) do, since sums of squares lose a small variance."""
        self.count += summary.rows
        share = summary.rows / int(self.count)
        mean = self.mean.new_tensor(np.where(self._measured, summary.mean, 0))
        variance = self.mean.new_tensor(np.where(self._measured, summary.variance, 1))
        between = share * (1 - share) * (mean - self.mean).square()
        self.variance.lerp_(variance, share).add_(between)
        self.mean.lerp_(mean, share)

    def standardised(self, values: Tensor) -> Tensor:
        return self.scaled(values - self.mean)

    def scaled(self, values: Tensor) -> Tensor:
        exact = values / (self.variance + MIN_VARIANCE).sqrt()
        return exact.clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS).float()


# MERGED: Fragments whose numbers are so far beyond all others that they would spoil the statistics.

# Its square does not fit into float32.
_MOST_SIZE = 1e19


def outliers(summaries: Sequence[BatchMoments], so_far: RunningMeanVariance) -> list[float]:
    """For each of a batch's summaries, its size if that is wild, and else 0.

    The usual size is that so far, or the batch's median where that is larger, as at the start.
    """
    sizes = np.array([np.hypot(each.mean, np.sqrt(each.variance)) for each in summaries])
    median = np.sort(sizes, axis=0)[(len(sizes) - 1) // 2]
    earlier = _size(so_far)
    # One fragment alone has only the past to be judged by.
    usual = earlier if len(sizes) == 1 and so_far.count else np.maximum(earlier, median)
    return list(np.where(sizes > _limits(usual), sizes, 0).max(axis=1, initial=0).tolist())


def largest_return(earned: RunningMeanVariance) -> float:
    """An episode beyond it had a wild reward: one that was accepted is part of `earned`."""
    return float(_limits(_size(earned)).item())


def _size(moments: RunningMeanVariance) -> Array:
    return moments.mean.hypot(moments.variance.sqrt()).cpu().numpy()


def _limits(usual: Array) -> Array:
    return np.minimum(np.maximum(usual, 1) * OUTLIER_FACTOR, _MOST_SIZE)
