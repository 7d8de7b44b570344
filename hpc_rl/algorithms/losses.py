"""Policy losses. An action is a token, or a step in an environment.

In each, `r` is current over proximal, which keeps a step small, and `w` is proximal over behaviour,
which corrects for stale data and carries no gradient (Hilton et al., 2022).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from hpc_rl.algorithms.user_functions import load_function
from hpc_rl.errors import RunError
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.stats import Count, Distribution, Mean, Stats

# The trainer reports these itself, so a loss can't.
_RESERVED_METRICS = {"step", "time", "loss", "reward", "tokens", "response_length"}


@dataclass(frozen=True)
class Actions:
    """The trained actions of one micro-batch, of which there is at least one. Shapes: [actions]."""

    # Log-probabilities under the weights being trained, with their gradient.
    logprobs: Tensor
    # Under the weights with which this step began.
    proximal_logprobs: Tensor
    # Under the weights that acted, which may be some versions older.
    behaviour_logprobs: Tensor
    advantages: Tensor
    # Numbers the samples, each of which is here whole and in order. An environment's step is one.
    sequences: Tensor
    # Only in a language job: the tokens themselves, and by name their `Sample.token_data`.
    token_ids: Tensor | None = None
    data: Mapping[str, Tensor] = field(default_factory=dict)


# Gives a loss for each action, which the caller averages, and metrics for `metrics.jsonl`.
Loss = Callable[[Actions, TrainerSettings], tuple[Tensor, Stats]]


def clipped(actions: Actions, settings: TrainerSettings) -> tuple[Tensor, Stats]:
    """`w * max(-A * r, -A * clip(r))`."""
    return _clipped_surrogate(_log_ratios(actions).exp(), actions, settings)


def gspo(actions: Actions, settings: TrainerSettings) -> tuple[Tensor, Stats]:
    """The clipped loss, where `r` is the geometric mean over the sequence (Zheng et al., 2025).

    This is the paper's form for tokens, whose advantages may differ.
    """
    log_ratios = _log_ratios(actions)
    means = _sequence_means(log_ratios.detach(), actions)
    ratios = (means + (log_ratios - log_ratios.detach())).exp()
    return _clipped_surrogate(ratios, actions, settings)


def cispo(actions: Actions, settings: TrainerSettings) -> tuple[Tensor, Stats]:
    """`-w * clip(r) * A * log p`, with a gradient through `log p` alone (MiniMax, 2025)."""
    ratios = _log_ratios(actions).detach().exp()
    bounded = ratios.clamp(*settings.clip_range)
    losses = -bounded * actions.advantages * actions.logprobs
    return _importance_weighted(losses, bounded != ratios, actions, settings)


def cross_entropy(actions: Actions, _: TrainerSettings) -> tuple[Tensor, Stats]:
    """`-log p`, for tokens that were given and not sampled."""
    return -actions.logprobs, {}


def kl_estimates(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """`x - log x - 1`, where `x` is reference over current: unbiased, and never negative."""
    log_ratios = reference_logprobs - logprobs
    return log_ratios.expm1() - log_ratios


def policy_loss(settings: TrainerSettings) -> Callable[[Actions], tuple[Tensor, Stats]]:
    """The loss that `trainer.loss` names. It also accepts a micro-batch without actions."""
    built_in: dict[str, Loss] = {"clipped": clipped, "gspo": gspo, "cispo": cispo}
    built_in["cross_entropy"] = cross_entropy
    loss = built_in.get(settings.loss) or load_function("trainer.loss", settings.loss)
    return partial(_checked_loss, loss, settings)


def _checked_loss(loss: Loss, settings: TrainerSettings, actions: Actions) -> tuple[Tensor, Stats]:
    if not len(actions.logprobs):
        return actions.logprobs, {}
    match loss(actions, settings):
        case (Tensor() as losses, dict() as stats) if losses.shape == actions.logprobs.shape:
            if not losses.requires_grad and actions.logprobs.requires_grad:
                rule = "losses with a gradient. Compute them from actions.logprobs"
            elif not all(isinstance(each, Count | Mean | Distribution) for each in stats.values()):
                rule = "metrics that merge. Write each as hpc_rl.stats.Mean(total, count)"
            elif taken := _RESERVED_METRICS & stats.keys():
                rule = f"metrics with names of their own. Rename {min(taken)}"
            else:
                return losses, dict(stats)
        case _:
            rule = "(losses, metrics): one loss for each action, not their mean, and a dict"
    raise RunError(f"trainer.loss {settings.loss} must return {rule}.")


def _log_ratios(actions: Actions) -> Tensor:
    return actions.logprobs - actions.proximal_logprobs.detach()


def _sequence_means(values: Tensor, actions: Actions) -> Tensor:
    """For each action, the mean over its sequence."""
    _, sizes = actions.sequences.unique_consecutive(return_counts=True)
    means = torch.stack([part.mean() for part in values.split(sizes.tolist())])
    return means.repeat_interleave(sizes)


def _clipped_surrogate(
    ratios: Tensor, actions: Actions, settings: TrainerSettings
) -> tuple[Tensor, Stats]:
    plain = -actions.advantages * ratios
    bounded = -actions.advantages * ratios.clamp(*settings.clip_range)
    return _importance_weighted(torch.maximum(plain, bounded), bounded > plain, actions, settings)


def _importance_weighted(
    losses: Tensor, is_clipped: Tensor, actions: Actions, settings: TrainerSettings
) -> tuple[Tensor, Stats]:
    """The losses times `w`. An action that is masked has loss 0, and still counts in the mean."""
    weights = (actions.proximal_logprobs.detach() - actions.behaviour_logprobs).exp()
    is_capped = weights > settings.importance_cap
    over_cap = settings.importance_cap if settings.over_cap == "truncate" else 0.0
    is_masked = _is_masked(weights, actions, settings)
    return weights.masked_fill(is_capped, over_cap).masked_fill(is_masked, 0) * losses, {
        "clipped_share": Mean(int(is_clipped.sum()), len(losses)),
        "capped_share": Mean(int(is_capped.sum()), len(losses)),
        "masked_share": Mean(int(is_masked.sum()), len(losses)),
    }


def _is_masked(weights: Tensor, actions: Actions, settings: TrainerSettings) -> Tensor:
    """IcePop's lower bound (Ling Team, 2025), and DeepSeek-V3.2's off-policy sequence mask."""
    is_masked = weights < settings.importance_floor
    if settings.max_sequence_kl:
        divergences = _sequence_means(
            actions.behaviour_logprobs - actions.logprobs.detach(), actions
        )
        is_masked |= (divergences > settings.max_sequence_kl) & (actions.advantages < 0)
    return is_masked
