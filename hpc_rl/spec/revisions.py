"""The settings that decide what a step learns, and comparing jobs by their settings.

A run may change these between two steps. It keeps the earlier values, for a replay.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from hpc_rl.spec.job import Job
from hpc_rl.spec.overrides import differences
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.public import without_private_settings

_OPTIMIZER = (
    *("lr", "critic_lr", "lr_schedule", "warmup_steps", "decay_until", "lr_floor", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "passes", "minibatches"),
)
_LOSS = (
    *("algorithm", "scale_advantages", "overlong_buffer", "gae_lambda", "value_weight", "loss"),
    *("clip", "clip_high", "importance_cap", "over_cap", "importance_floor", "max_sequence_kl"),
    *("average", "kl_weight", "entropy_weight", "teacher_weight"),
)
_WORKFLOW = ("workflow", "workflow_kwargs", "tools", "agent", "env", "env_kwargs", "openenv")

# Only the trainer reads these.
TRAINER_KEYS = tuple(f"trainer.{name}" for name in (*_OPTIMIZER, *_LOSS))
# The replicas read these too.
ROLLOUT_KEYS = (
    *("rollout.sampling", "rollout.reward", "rollout.reward_kwargs", "rollout.filter"),
    *("eval.sampling", "trainer.advantage", "trainer.gamma"),
)
# The inputs are prepared from these, so only a fork may change them.
INPUT_KEYS = ("data", "serve", "env", "eval.episodes", *(f"rollout.{name}" for name in _WORKFLOW))
# The tasks that are under way rest on these, so only a fork may change them.
TASK_KEYS = (
    *("seed", "trainer.batch_size", "trainer.teacher", "rollout.group_size"),
    *("rollout.max_staleness", "rollout.max_rollout_tokens", "rollout.top_p_replay"),
    *("rollout.routing_replay", "eval.samples", "eval.pass_at", "eval.pass_reward"),
    "eval.max_steps",
)
LEARNING_KEYS = (*TRAINER_KEYS, *ROLLOUT_KEYS, *INPUT_KEYS, *TASK_KEYS)

_PRIVATE = "private"
_SHOWN_CHARACTERS = 80


def among(keys: Iterable[str], names: Iterable[str]) -> list[str]:
    """The dotted keys that are one of the names, or lie below one."""
    prefixes = tuple(f"{name}." for name in names)
    return [key for key in keys if f"{key}.".startswith(prefixes)]


def with_learning_of(job: Job, other: Job) -> Job:
    """A job that learns as `other` does, and is carried out as `job` is."""

    def taken(section: Any, source: Any, key: str) -> Any:
        name, _, rest = key.partition(".")
        value = getattr(source, name)
        return replace(
            section, **{name: taken(getattr(section, name), value, rest) if rest else value}
        )

    for key in LEARNING_KEYS:
        job = taken(job, other, key)
    return job


def differing_settings(jobs: Sequence[Job], *, is_public: bool) -> dict[str, list[Any]]:
    """Each job's value of every key in which any two differ, apart from the name and the folder.

    In public, a free-form setting is named, but its keys and values are not.
    """
    shown = [Layer.from_job(without_private_settings(j) if is_public else j) for j in jobs]
    found = {}
    for key in dict.fromkeys(key for job in jobs[1:] for key in differences(jobs[0], job)):
        values = [layer.get(key) for layer in shown]
        if is_public and all(value == values[0] for value in values):
            while "." in key and all(layer.get(key) is None for layer in shown):
                key = key.rpartition(".")[0]
            values = [_PRIVATE] * len(jobs)
        found[key] = values
    return {key: values for key, values in found.items() if key not in ("name", "run_dir")}


def describe_changes(old: Job, new: Job) -> list[str]:
    """The changes in what is learned, in words that anyone may see."""
    found = differing_settings([old, new], is_public=True)
    return [
        key if before == after else f"{key} from {shown_value(before)} to {shown_value(after)}"
        for key in among(found, LEARNING_KEYS)
        for before, after in [found[key]]
    ]


def shown_value(value: Any) -> str:
    """Much as a job file has it. A long path keeps its end."""
    if isinstance(value, float):
        return repr(value).replace("e-0", "e-")
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[1 - _SHOWN_CHARACTERS :]}"
