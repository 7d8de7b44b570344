"""The control family's side of `roles.family.Family`. Each function imports what it needs."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpc_rl.fs.atomic import is_listed
from hpc_rl.rollout.actor import Actor
from hpc_rl.rundir.scores import EvaluationSize
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job

if TYPE_CHECKING:
    from hpc_rl.control.training.objective import PpoObjective

# A replica plays one fragment at a time. A second task would wait there while other replicas idle.
MAX_RUNNING_TASKS = 1


def prepare(job: Job, folder: Path, show: Callable[[str], None]) -> Inputs:
    from hpc_rl.control.prepare import prepare

    return prepare(job, folder, show)


def try_out(job: Job, inputs: Inputs, show: Callable[[str], None]) -> int:
    from hpc_rl.control.prepare import try_out

    return try_out(job, inputs, show)


def build_actor(job: Job, inputs: Inputs, index: int, node_group: object = None) -> Actor:
    from hpc_rl.control.rollout.actor import ControlActor
    from hpc_rl.control.rollout.policy_mapping import read_mapping

    return ControlActor(job, read_mapping(Path(inputs.folder)))


def build_objective(job: Job, inputs: Inputs, sharding: object = None) -> "PpoObjective":
    from hpc_rl.control.policies.actor_critic import ActorCritic
    from hpc_rl.control.policies.saved import WEIGHTS_FILE, read_description
    from hpc_rl.control.training.objective import PpoObjective

    modules = {}
    for name in job.modules:
        folder = Path(inputs.folder, name)
        modules[name] = ActorCritic(read_description(folder))
        if is_listed(folder / WEIGHTS_FILE):
            modules[name].load_weights(folder)
    frozen = [name for name, module in job.modules.items() if module.frozen]
    return PpoObjective(modules, job.trainer, frozen, job.rollout.max_staleness)


build_for_export = build_objective


def evaluation_size(job: Job, inputs: Inputs) -> EvaluationSize:
    return EvaluationSize({"": inputs.eval_items})


def describe(data: bytes) -> Iterator[dict[str, Any]]:
    from hpc_rl.control.fragment import decode_fragment

    fragment = decode_fragment(data)
    yield {
        "group_index": fragment.task,
        "rollout_id": fragment.task,
        "reward": sum(float(each.rewards.sum()) for each in fragment.trajectories.values()),
        "version": fragment.version,
        "env_steps": fragment.env_steps,
        "returns": [episode.reward for episode in fragment.episodes],
    }
