"""Running means and variances, by which observations and rewards are normalised."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpc_rl.control.description import LEAST_VARIANCE, MOST_DEVIATIONS


class Summary(NamedTuple):
    """Of some rows, in a form that can be sent to other ranks."""

    rows: int
    mean: list[float]
    variance: list[float]


def summary_of(rows: np.ndarray) -> Summary:
    exact = rows.astype(np.float64)
    return Summary(len(rows), exact.mean(0).tolist(), exact.var(0).tolist())


class Moments(nn.Module):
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

    def add(self, summary: Summary) -> None:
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
        exact = values / (self.variance + LEAST_VARIANCE).sqrt()
        return exact.clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS).float()
