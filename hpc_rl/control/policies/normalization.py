"""Running statistics that normalise observations and rewards, and the detection of outliers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpc_rl.control.fragment import OUTLIER_FACTOR
from hpc_rl.control.policies.saved import MAX_DEVIATIONS, MIN_VARIANCE
from hpc_rl.control.policies.spaces import Array

# The square of a larger number does not fit into float32.
_MAX_SIZE = 1e19


class BatchMoments(NamedTuple):
    """The mean and variance of some rows, in a form that can be sent to other ranks."""

    rows: int
    mean: list[float]
    variance: list[float]


def moments_of(rows: np.ndarray) -> BatchMoments:
    exact = rows.astype(np.float64)
    return BatchMoments(len(rows), exact.mean(0).tolist(), exact.var(0).tolist())


class RunningMeanVariance(nn.Module):
    """The mean and variance of all rows so far. A column that is not `measured` keeps 0 and 1."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, measured: Sequence[bool]) -> None:
        super().__init__()
        self._measured = np.array(measured, bool)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(len(measured), dtype=torch.float64))
        self.register_buffer("variance", torch.ones(len(measured), dtype=torch.float64))

    def add(self, batch: BatchMoments) -> None:
        """Merge as Chan et al. (1979) do, since sums of squares lose a small variance."""
        self.count += batch.rows
        share = batch.rows / int(self.count)
        mean = self.mean.new_tensor(np.where(self._measured, batch.mean, 0))
        variance = self.mean.new_tensor(np.where(self._measured, batch.variance, 1))
        between = share * (1 - share) * (mean - self.mean).square()
        self.variance.lerp_(variance, share).add_(between)
        self.mean.lerp_(mean, share)

    def standardised(self, values: Tensor) -> Tensor:
        return self.scaled(values - self.mean)

    def scaled(self, values: Tensor) -> Tensor:
        exact = values / (self.variance + MIN_VARIANCE).sqrt()
        return exact.clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS).float()


def outliers(batches: Sequence[BatchMoments], running: RunningMeanVariance) -> list[float]:
    """For each fragment's moments, their size if they are an outlier, and else 0.

    The usual size is the running one, or the step's median where that is larger, as at the start.
    """
    sizes = np.array([np.hypot(each.mean, np.sqrt(each.variance)) for each in batches])
    median = np.sort(sizes, axis=0)[(len(sizes) - 1) // 2]
    earlier = _size(running)
    # A single fragment can only be compared with the past.
    usual = earlier if len(sizes) == 1 and running.count else np.maximum(earlier, median)
    return list(np.where(sizes > _limits(usual), sizes, 0).max(axis=1, initial=0).tolist())


def largest_return(earned: RunningMeanVariance) -> float:
    """An episode with a larger return had an outlier, since `earned` covers all other rewards."""
    return float(_limits(_size(earned)).item())


def _size(moments: RunningMeanVariance) -> Array:
    return moments.mean.hypot(moments.variance.sqrt()).cpu().numpy()


def _limits(usual: Array) -> Array:
    return np.minimum(np.maximum(usual, 1) * OUTLIER_FACTOR, _MAX_SIZE)
