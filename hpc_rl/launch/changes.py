"""Which settings may change in a run that has begun, and which jobs must restart for each."""

import math
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.cluster.resources import layout_of, takes_turns
from hpc_rl.errors import BadInput
from hpc_rl.fs.checksums import checksum
from hpc_rl.launch.inputs import Show, data_files, stage_inputs, total_steps
from hpc_rl.rundir.journal.ledger import Ledger
from hpc_rl.rundir.journal.segments import read_tail
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Inputs, Role, State, roles_of, served_role
from hpc_rl.spec.checks.unused_keys import unused_keys
from hpc_rl.spec.imports import python_files
from hpc_rl.spec.job import Job
from hpc_rl.spec.overrides import differences
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.served import served_job

_TRAINER: tuple[Role, ...] = ("trainer",)
_REPLICAS: tuple[Role, ...] = ("rollout",)
_BOTH = _TRAINER + _REPLICAS

# The keys that may change, with the roles that must restart. All others say what is being
# trained, and a replay after a change to one of those would not repeat the journal's steps.
# The first entry that matches a key applies.
_CHANGEABLE = {
    "run_dir": (),
    "rollout.backend": (),
    "rollout.sbatch": _REPLICAS,
    "rollout.python": _REPLICAS,
    "rollout.server_args": _REPLICAS,
    "rollout.servers": _REPLICAS,
    "rollout.reward_processes": _REPLICAS,
    "rollout.tool_parser": _REPLICAS,
    "rollout.max_sequences": _REPLICAS,
    "rollout.timeout": _REPLICAS,
    "rollout.restarts": _REPLICAS,
    "rollout.restart_delay": _REPLICAS,
    "rollout.retries": _TRAINER,
    "rollout.max_concurrent": _TRAINER,
    "sandbox": _REPLICAS,
    "trainer.steps": _TRAINER,
    "trainer.epochs": _TRAINER,
    "trainer.stop_at_reward": _TRAINER,
    "trainer.zero": _TRAINER,
    "trainer.sequence_parallel": _TRAINER,
    "trainer.expert_parallel": _TRAINER,
    "trainer.offload": _TRAINER,
    "trainer.deepspeed": _TRAINER,
    "trainer.micro_batch_tokens": _TRAINER,
    "trainer.share_prompts": _TRAINER,
    "trainer.skip_flat_groups": _BOTH,
    "trainer.activation_checkpointing": _TRAINER,
    "trainer.step_timeout": _TRAINER,
    "trainer.max_crashes": (),
    "trainer.sbatch": _TRAINER,
    "weights": _BOTH,
    "checkpoint": _TRAINER,
    "eval.every": _TRAINER,
    "callbacks": _TRAINER,
    "wandb": _TRAINER,
    **dict.fromkeys(("cluster.site", "cluster.runs", "cluster.cache", "cluster.spares"), ()),
    "cluster.gpu_memory": (),
    # It also restarts the served models.
    "cluster": _BOTH,
}
_CHANGEABLE_IN_SERVED = ("backend", "max_sequences", "python", "server_args", "sbatch")


def revise(run: RunDir, job: Job, accept_changes: bool, show: Show) -> tuple[State, set[Role]]:
    """The run's state under `job`, and the roles whose live jobs would be out of date."""
    state = run.state.read()
    outdated = outdated_roles(run, state.job, job)
    ledger = read_tail(run.journal).ledger
    if accept_changes:
        state = _with_new_inputs(run, state, job, ledger, show)
        outdated = set(roles_of(job))
    else:
        _keep_old_inputs(state, job, show)
    steps = total_steps(job, state.inputs)
    if steps < (least := _steps_under_way(ledger, job)):
        raise BadInput(
            f"{run.path} has already given out the tasks of {least} steps, so it can't end after "
            f"{steps}. Use at least {least}, or `hpc-rl cancel` and `hpc-rl export`."
        )
    return replace(state, job=replace(job, run_dir=state.job.run_dir), steps=steps), outdated


def outdated_roles(run: RunDir, old: Job, new: Job) -> set[Role]:
    """The roles that must restart for the change. Raises BadInput if it is not allowed."""
    outdated: set[Role] = set()
    fixed = []
    # A job file is refused if it has an unused key, so removing that key must be allowed.
    unused = unused_keys(old) if takes_turns(old) == takes_turns(new) else {}
    changeable = _CHANGEABLE | {"cluster": tuple(roles_of(old))}
    changeable |= {f"serve.{name}.{key}": () for name in old.serve for key in _CHANGEABLE_IN_SERVED}
    if old.trainer.is_supervised:
        changeable["eval.replicas"] = _BOTH
    for key in differences(old, new):
        found = [roles for name, roles in changeable.items() if f"{key}.".startswith(f"{name}.")]
        outdated.update(*found[:1])
        if not found and key not in unused:
            fixed.append(key)
    if takes_turns(new) and not takes_turns(old):
        # The groups that are under way may be older than taking turns allows.
        fixed.append("cluster.layout")
    if fixed:
        raise BadInput(
            f"{run.path} holds a different job: {', '.join(fixed)} can't change once a run has "
            f"begun, and nothing was changed. Its settings are in {run.job_file.name} there. "
            "For a new run, give another name or run_dir."
        )
    for name in old.serve:
        if served_job(old, name).rollout != served_job(new, name).rollout:
            outdated.add(served_role(name))
    before, after = (parse_backend(job.rollout.backend) for job in (old, new))
    resized = layout_of(old) == "het" and before.replicas != after.replicas
    if resized or (before.engine, before.tp) != (after.engine, after.tp):
        outdated.add("rollout")
    if "rollout" in outdated and layout_of(old) != "array":
        outdated.add("trainer")
    return outdated


def _keep_old_inputs(state: State, job: Job, show: Show) -> None:
    if new := [str(file) for file in python_files(job) if str(file) not in state.copies]:
        raise BadInput(
            f"The run has no copy of {', '.join(new)}. Add --accept-changes to take one."
        )
    for inputs in (state.inputs, *state.inputs.served.values()):
        inputs.check_model()
    for path, taken in state.checksums.items():
        if not Path(path).is_file() or checksum(Path(path)) != taken:
            show(f"{path} has changed. The run keeps its copy; --accept-changes takes the new one.")


def _with_new_inputs(run: RunDir, state: State, job: Job, ledger: Ledger, show: Show) -> State:
    if gone := [str(file) for file in (*python_files(job), *data_files(job)) if not file.is_file()]:
        raise BadInput(f"{', '.join(gone)} no longer exists. Leave out --accept-changes.")
    old, (new, copies, checksums) = state.inputs, stage_inputs(job, run.inputs, show)
    counts = [(inputs.train_sizes, inputs.eval_items) for inputs in (old, new)]
    if (ledger.cursor or ledger.evaluations) and counts[0] != counts[1]:
        raise BadInput(
            "The data now has another number of rows, so the run's position in it is not valid. "
            "Leave out --accept-changes, or start a new run from `hpc-rl export`."
        )
    if (ledger.weights or ledger.batched) and not _is_same_model(old, new):
        model = job.model or "What the modules start from"
        raise BadInput(f"{model} is not the model that the run began with. Start a new run.")
    changed = [path for path, taken in checksums.items() if state.checksums.get(path) != taken]
    return replace(state, inputs=new, copies=copies, checksums=checksums, accepted=changed)


def _is_same_model(old: Inputs, new: Inputs) -> bool:
    now = {name: stamp.digest for name, stamp in new.model_files.items()}
    same_files = all(now.get(name) == stamp.digest for name, stamp in old.model_files.items())
    return same_files and old.fingerprints.get("model") == new.fingerprints.get("model")


def _steps_under_way(ledger: Ledger, job: Job) -> int:
    running = sum(task.eval_step is None for task in ledger.running)
    waiting = running + len(ledger.finished) + len(ledger.lost)
    return ledger.batched + math.ceil(waiting / job.trainer.batch_size)
