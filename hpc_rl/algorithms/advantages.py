"""Advantage estimators: group-relative, leave-one-out and GAE."""

import torch
from torch import Tensor


def group_advantages(rewards: Tensor, groups: Tensor, rollouts: Tensor, *, scale: bool) -> Tensor:
    """Centre each reward among those with its group id. All shapes are [samples].

    Siblings, which have one id in `rollouts`, count as one. With `scale`, divide by the group's
    sample standard deviation. A group of one gets 0.
    """
    # In float32, the rounding error of a mean of equal rewards would be scaled up to a signal.
    exact = rewards.double()
    shares = 1 / _sums(torch.ones_like(exact), groups, rollouts)
    sizes = _sums(shares, groups).round()
    centred = exact - _sums(shares * exact, groups) / sizes
    if scale:
        variances = _sums(shares * centred.square(), groups) / (sizes - 1).clamp(min=1)
        centred = centred / (variances.sqrt() + 1e-6)
    return centred.to(rewards.dtype)


def leave_one_out_advantages(rewards: Tensor, groups: Tensor, rollouts: Tensor) -> Tensor:
    """Each reward less the mean of its group's other rollouts (Ahmadian et al., 2024)."""
    shares = 1 / _sums(torch.ones_like(rewards), groups, rollouts)
    others = _sums(shares, groups).round() - 1
    of_others = _sums(shares * rewards, groups) - _sums(shares * rewards, groups, rollouts)
    return torch.where(others > 0, rewards - of_others / others, 0)


def overlong_penalty(length: int, limit: int, buffer: float) -> float:
    """Rises from 0 to 1 over the last `buffer` tokens before the limit (Yu et al., 2025)."""
    return min(max((length - (limit - buffer)) / buffer, 0.0), 1.0)


def generalized_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: float,
    lam: float,
) -> Tensor:
    """GAE (Schulman et al., 2016). All shapes are [steps, environments].

    `next_values` are those of the states that the steps led to, before any reset. A terminated
    episode has no future. A truncated one has, as does one that the last step leaves unfinished.
    """
    errors = rewards + gamma * next_values.masked_fill(terminated, 0) - values
    carried = gamma * lam * ~(terminated | truncated)
    advantages = errors.clone()
    for step in reversed(range(len(errors) - 1)):
        advantages[step] = torch.addcmul(errors[step], carried[step], advantages[step + 1])
    return advantages


def _sums(values: Tensor, *ids: Tensor) -> Tensor:
    """For each value, the sum of those that have the same ids."""
    kinds, kind_of = torch.stack(ids, dim=1).unique(dim=0, return_inverse=True)
    return values.new_zeros(len(kinds)).index_add(0, kind_of, values).index_select(0, kind_of)
