"""How many tokens top-k, top-p and min-p leave a model to choose from."""

from collections.abc import Iterable

import numpy as np

from hpc_rl.lm.sample import Sample
from hpc_rl.stats import Mean, Stats


def kept_set_stats(samples: Iterable[Sample]) -> Stats:
    """The mean size of the kept sets over the trained tokens that have one, if there are any."""
    ids = tokens = 0
    for sample in samples:
        if sample.kept_offsets is None or sample.removed:
            continue
        sizes = np.diff(sample.kept_offsets)
        if sample.loss_mask:
            sizes = sizes[np.asarray(sample.loss_mask, bool)]
        ids, tokens = ids + int(sizes.sum()), tokens + int(np.count_nonzero(sizes))
    return {"top_p_kept_vocab_per_token": Mean(ids, tokens)} if tokens else {}
