"""Fragments whose numbers are so far beyond all others that they would spoil the statistics."""

from collections.abc import Sequence

import numpy as np

from hpc_rl.control.fragment import WILD_TIMES
from hpc_rl.control.moments import Moments, Summary
from hpc_rl.control.spaces import Array

# Its square does not fit into float32.
_MOST_SIZE = 1e19


def outliers(summaries: Sequence[Summary], so_far: Moments) -> list[float]:
    """For each of a batch's summaries, its size if that is wild, and else 0.

    The usual size is that so far, or the batch's median where that is larger, as at the start.
    """
    sizes = np.array([np.hypot(each.mean, np.sqrt(each.variance)) for each in summaries])
    median = np.sort(sizes, axis=0)[(len(sizes) - 1) // 2]
    earlier = _size(so_far)
    # One fragment alone has only the past to be judged by.
    usual = earlier if len(sizes) == 1 and so_far.count else np.maximum(earlier, median)
    return list(np.where(sizes > _limits(usual), sizes, 0).max(axis=1, initial=0).tolist())


def largest_return(earned: Moments) -> float:
    """An episode beyond it had a wild reward: one that was accepted is part of `earned`."""
    return float(_limits(_size(earned)).item())


def _size(moments: Moments) -> Array:
    return moments.mean.hypot(moments.variance.sqrt()).cpu().numpy()


def _limits(usual: Array) -> Array:
    return np.minimum(np.maximum(usual, 1) * WILD_TIMES, _MOST_SIZE)
