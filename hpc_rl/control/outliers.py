"""Fragments whose numbers are so far beyond all others that they would spoil the statistics."""

from collections.abc import Sequence

import numpy as np

from hpc_rl.control.moments import Moments, Summary

# Times the usual size. A sparse reward can be a million times its mean, and still be meant.
_MOST_TIMES = 1e8
# Its square does not fit into float32.
_MOST_SIZE = 1e19


def outliers(summaries: Sequence[Summary], so_far: Moments) -> list[float]:
    """For each of a batch's summaries, its size if that is wild, and else 0.

    The usual size is that so far, or the batch's median where that is larger, as at the start.
    """
    sizes = np.array([np.hypot(each.mean, np.sqrt(each.variance)) for each in summaries])
    median = np.sort(sizes, axis=0)[(len(sizes) - 1) // 2]
    earlier = so_far.mean.hypot(so_far.variance.sqrt()).cpu().numpy()
    # One fragment alone has only the past to be judged by.
    usual = earlier if len(sizes) == 1 and so_far.count else np.maximum(earlier, median)
    limits = np.minimum(np.maximum(usual, 1) * _MOST_TIMES, _MOST_SIZE)
    return list(np.where(sizes > limits, sizes, 0).max(axis=1, initial=0).tolist())
