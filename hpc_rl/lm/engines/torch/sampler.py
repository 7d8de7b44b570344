"""Drawing one token for each row of logits."""

from collections.abc import Sequence

import numpy as np
import torch

from hpc_rl.lm.engines.generation import Generation, Token


def sample_tokens(
    logits: torch.Tensor, generations: Sequence[Generation], uniforms: Sequence[float], version: int
) -> list[Token]:
    """Sample each row with its own number in [0, 1), so that other rows don't affect it."""
    logits = logits.float()
    temperature = logits.new_tensor([[each.temperature] for each in generations])
    logprobs = (logits / temperature).log_softmax(-1)
    weights = logprobs.exp()
    size = logits.shape[1]
    limits = [
        (each.top_k or size, each.sampling.top_p, each.sampling.min_p) for each in generations
    ]
    if rows := [row for row, limit in enumerate(limits) if limit != (size, 1, 0)]:
        columns = logits.new_tensor([limits[row] for row in rows]).split(1, dim=1)
        weights[rows] = _within_limits(weights[rows], *columns)
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    points = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points, right=True).clamp(max=logits.shape[1] - 1)
    chosen = logprobs.gather(1, tokens)[:, 0]
    kept: dict[int, np.ndarray] = {}
    if rows := [row for row, each in enumerate(generations) if each.recording.kept_sets]:
        chosen[rows] -= cumulative[rows, -1].log().float()
        kept = dict(zip(rows, _kept_ids(weights[rows]), strict=True))
    return [
        Token(token, logprob, version, kept.get(row))
        for row, ([token], logprob) in enumerate(zip(tokens.tolist(), chosen.tolist(), strict=True))
    ]


def _within_limits(
    probabilities: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor, min_p: torch.Tensor
) -> torch.Tensor:
    """The probabilities, with 0 for each token that top-k, top-p or min-p leaves out.

    As in SGLang, all three look at the same probabilities, with no normalising between them.
    """
    ordered, order = probabilities.sort(descending=True, stable=True)
    ranks = torch.arange(ordered.shape[1], device=ordered.device)
    mass_before, likeliest = ordered.cumsum(-1) - ordered, ordered[:, :1]
    left_out = (ranks >= top_k) | (mass_before > top_p) | (ordered < min_p * likeliest)
    return probabilities.scatter(1, order, ordered.masked_fill(left_out, 0))


def _kept_ids(weights: torch.Tensor) -> list[np.ndarray]:
    """The ids in each row that have any weight."""
    rows, ids = weights.nonzero().int().cpu().numpy().T
    return np.split(ids.copy(), np.searchsorted(rows, range(1, len(weights))))
