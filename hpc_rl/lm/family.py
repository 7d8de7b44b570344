"""Language models, as a family of the spine. Importing this is cheap."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpc_rl.rollout.actor import Actor
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job

if TYPE_CHECKING:
    from hpc_rl.lm.sample import Sample
    from hpc_rl.train.objective import Objective

_DESCRIBED = ("group_index", "rollout_id", "prompt", "response", "reward", "version")


def prepare(job: Job, folder: Path, show: Callable[[str], None]) -> Inputs:
    from hpc_rl.lm.prepare import prepare

    return prepare(job, folder, show)


def try_out(job: Job, inputs: Inputs, show: Callable[[str], None]) -> int:
    from hpc_rl.lm.prepare import try_out

    return try_out(job, inputs, show)


def build_actor(job: Job, inputs: Inputs, index: int = 0) -> Actor:
    from hpc_rl.lm.rollout.actor import LanguageActor, ServingActor

    inputs.check_model()
    return (LanguageActor if inputs.train_items else ServingActor)(job, inputs, index)


def build_objective(job: Job, inputs: Inputs) -> "Objective[Any]":
    from hpc_rl.lm.training.objective import build

    inputs.check_model()
    return build(job, inputs)


def describe(data: bytes) -> Iterator[dict[str, Any]]:
    from hpc_rl.lm.sample import decode_group

    return map(describe_sample, decode_group(data))


def describe_sample(sample: "Sample") -> dict[str, Any]:
    extras = {
        name: value for name in ("messages", "reward_notes") if (value := getattr(sample, name))
    }
    return {name: getattr(sample, name) for name in _DESCRIBED} | extras
