"""The language family: what the rest of hpc-rl calls. Imports are lazy, so this one is cheap."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from hpc_rl.rollout.actor import Actor, Group, ServingActor
from hpc_rl.rundir.journal.records import Task
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend

if TYPE_CHECKING:
    from hpc_rl.lm.sample import Sample
    from hpc_rl.rollout.replica.node_group import FollowerLauncher, NodeGroup
    from hpc_rl.rundir.scores import EvaluationSize
    from hpc_rl.train.objective import Objective
    from hpc_rl.weights.export import Sharding

# An engine batches its generations, so a replica runs as many tasks as it is given.
MAX_RUNNING_TASKS: int | None = None
_DESCRIBED = (
    *("group_index", "rollout_id", "prompt", "response", "reward", "version", "label", "metadata"),
    *("status", "response_length", "reward_parts"),
)
_DESCRIBED_IF_SET = ("messages", "reward_notes", "turn_rewards", "only_reasoning", "removed")


def prepare(job: Job, folder: Path, show: Callable[[str], None]) -> Inputs:
    from hpc_rl.lm.prepare import prepare

    return prepare(job, folder, show)


def check_change(job: Job, inputs: Inputs) -> Inputs:
    from hpc_rl.lm.prepare import check_change

    return check_change(job, inputs)


def try_out(job: Job, inputs: Inputs, show: Callable[[str], None]) -> int:
    from hpc_rl.lm.check.trial import try_out

    return try_out(job, inputs, show)


def evaluation_size(job: Job, inputs: Inputs) -> "EvaluationSize":
    from hpc_rl.lm.rollout.evaluation import evaluation_size

    return evaluation_size(inputs, job.eval)


def build_actor(
    job: Job, inputs: Inputs, index: int = 0, node_group: "NodeGroup | None" = None
) -> Actor:
    from hpc_rl.lm.rollout.actor import LanguageActor

    inputs.check_model()
    return LanguageActor(job, inputs, index, node_group)


def build_served(job: Job, inputs: Inputs) -> ServingActor:
    from hpc_rl.lm.served.actor import ServedActor

    assert inputs.model
    inputs.check_model()
    return ServedActor(job, Path(inputs.model))


def label_reader(job: Job, inputs: Inputs) -> Callable[[Task], Group]:
    from hpc_rl.lm.data.rows import TRAIN_FILE, RowFile
    from hpc_rl.lm.sample import encode_group
    from hpc_rl.rollout.data_order import visits_of

    rows, visit_of = RowFile(Path(inputs.folder, TRAIN_FILE)), visits_of(job, inputs)

    def read(task: Task) -> Group:
        sample = rows[visit_of(task).row].as_sample(task.id)
        return Group(encode_group([sample]), version=0, cost=len(sample.tokens))

    return read


def build_follower(job: Job, inputs: Inputs, node: int) -> "FollowerLauncher":
    from hpc_rl.lm.engines.engine import ServedModel

    assert inputs.model
    model = ServedModel.read(Path(inputs.model), job.trainer.precision, job.trust_remote_code)
    follower = parse_backend(job.rollout.backend).description.follower
    return cast("FollowerLauncher", follower(model, job.rollout, job.cluster.port_range, node))


def build_objective(job: Job, inputs: Inputs, sharding: "Sharding") -> "Objective[Any]":
    from hpc_rl.lm.model.files import custom_template
    from hpc_rl.lm.training.objective import LanguageObjective

    assert inputs.model
    inputs.check_model()
    template = custom_template(Path(inputs.folder))
    return LanguageObjective(
        Path(inputs.model),
        job.trainer,
        job.rollout.sampling,
        job.trust_remote_code,
        template,
        sharding,
    )


def build_for_export(job: Job, inputs: Inputs) -> "Objective[Any]":
    import torch

    from hpc_rl.weights.export import UNSHARDED

    # Without LoRA a checkpoint has every weight, so the model needs no memory of its own.
    with torch.device("cpu" if job.trainer.lora else "meta"):
        return build_objective(job, inputs, UNSHARDED)


def describe(data: bytes) -> Iterator[dict[str, Any]]:
    from hpc_rl.lm.sample import decode_group

    return map(describe_sample, decode_group(data))


def describe_sample(sample: "Sample") -> dict[str, Any]:
    extras = [name for name in _DESCRIBED_IF_SET if getattr(sample, name)]
    fields = {name: getattr(sample, name) for name in (*_DESCRIBED, *extras)}
    return fields | {"status": str(sample.status)}
