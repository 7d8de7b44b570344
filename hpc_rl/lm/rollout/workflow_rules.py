"""What a workflow must return, so that the trainer sees exactly what was sampled."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from hpc_rl.lm.sample import NO_VERSION, Sample, Status, are_offsets


class RuleError(Exception):
    """A rule that a workflow broke. `GroupRunner` adds the workflow and the task to the message."""


def checked_siblings(result: object, rollout_id: int, group_index: int) -> list[Sample]:
    """The samples that a workflow returned. There are none if it rejected the rollout."""
    if result is None:
        return []
    siblings: list[Any] = result if isinstance(result, list) else [result]
    for sample in siblings:
        if not isinstance(sample, Sample):
            raise RuleError(
                f"it must return a Sample, a list of them or None, not a {type(sample).__name__}"
            )
        if (sample.rollout_id, sample.group_index) != (rollout_id, group_index):
            raise RuleError(
                f"every sample must keep rollout_id {rollout_id} and group_index {group_index}, "
                f"but one has {sample.rollout_id} and {sample.group_index}"
            )
    # Drop a sample for which the rollout's budget left no token. That breaks no rule.
    siblings = [
        each for each in siblings if each.response_length or each.status != Status.TRUNCATED
    ]
    for sample in siblings:
        _check_lengths(sample)
        _check_trainable_tokens(sample)
        _check_recorded_choices(sample)
        _check_credit(sample)
    return siblings


def require_rewards(samples: list[Sample]) -> None:
    if any(sample.reward is None for sample in samples):
        raise RuleError("it must set sample.reward, since the job has no rollout.reward")


def _check_lengths(sample: Sample) -> None:
    length = sample.response_length
    if length < 1:
        raise RuleError("a sample needs response tokens, which `await engine.generate` appends")
    if length >= len(sample.tokens):
        raise RuleError(
            f"tokens must hold a prompt and then the response, but it has {len(sample.tokens)} "
            f"entries and response_length is {length}"
        )
    for name in ("loss_mask", "logprobs", "versions"):
        if (found := len(getattr(sample, name))) != length:
            raise RuleError(
                f"{name} needs an entry for each of the {length} response tokens, but has {found}"
            )


def _check_trainable_tokens(sample: Sample) -> None:
    if not set(sample.loss_mask) <= {0, 1}:
        raise RuleError("loss_mask may hold only 0 and 1")
    if not all(map(math.isfinite, sample.logprobs)):
        raise RuleError("logprobs must be finite")
    if not all(0 <= each < math.inf for each in sample.aligned_temperatures()):
        raise RuleError("temperatures must be finite, and not negative")
    if (1, NO_VERSION) in zip(sample.loss_mask, sample.versions, strict=True):
        raise RuleError("a trainable token needs the version of the weights that sampled it")


def _check_credit(sample: Sample) -> None:
    length = sample.response_length
    ends = [0, *(end for end, _ in sample.turn_rewards)]
    if ends[-1] > length or any(1 not in sample.loss_mask[a:b] for a, b in pairwise(ends)):
        raise RuleError("each of turn_rewards needs a trainable token since the one before it")
    for name, values in sample.token_data.items():
        try:
            is_valid = np.shape(values) == (length,) and np.isfinite(np.asarray(values, "f4")).all()
        except (TypeError, ValueError):
            is_valid = False
        if not (is_valid and isinstance(name, str)):
            raise RuleError(
                f"token_data[{name!r}] needs a finite number for each of the {length} response "
                "tokens, and text for its name"
            )


def _check_recorded_choices(sample: Sample) -> None:
    rows, experts = len(sample.tokens) - 1, sample.routed_experts
    if experts is not None and (experts.ndim != 3 or len(experts) != rows):
        raise RuleError(
            f"routed_experts needs {rows} rows, one for each token but the last, but its shape is "
            f"{experts.shape}. Set it to None to have it recorded again"
        )
    ids, offsets = sample.kept_ids, sample.kept_offsets
    if ids is None and offsets is None:
        return
    length = sample.response_length
    if ids is None or offsets is None or not are_offsets(offsets, length, len(ids)):
        raise RuleError(
            f"kept_offsets must divide kept_ids into a set for each of the {length} response tokens"
        )
    sizes = np.diff(offsets)
    owners = np.repeat(np.arange(length), sizes)
    covered = owners[ids == np.asarray(sample.response_tokens)[owners]]
    # A token with an empty set was sampled from the whole vocabulary.
    if not np.isin(np.flatnonzero(sizes * sample.loss_mask), covered).all():
        raise RuleError("a trainable token must be in its own kept set")
