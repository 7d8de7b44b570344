"""Which settings may change in a run that has begun, and which jobs must restart for each."""

import math
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from hpc_rl.cluster.resources import layout_of, takes_turns
from hpc_rl.errors import BadInput
from hpc_rl.fs.checksums import checksum
from hpc_rl.launch.estimates import least_trainer_ranks
from hpc_rl.launch.inputs import Show, data_files, stage_code, stage_inputs, total_steps
from hpc_rl.roles.family import family_of
from hpc_rl.rundir.journal.ledger import Ledger
from hpc_rl.rundir.journal.segments import read_tail
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Inputs, Role, State, roles_of, served_role
from hpc_rl.spec.checks.unused_keys import unused_keys
from hpc_rl.spec.imports import import_strings, python_files, using_copies
from hpc_rl.spec.job import Job
from hpc_rl.spec.overrides import differences
from hpc_rl.spec.revisions import INPUT_KEYS, LEARNING_KEYS, ROLLOUT_KEYS, TRAINER_KEYS, among
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.base import values_of_kind
from hpc_rl.spec.served import served_job

_TRAINER: tuple[Role, ...] = ("trainer",)
_REPLICAS: tuple[Role, ...] = ("rollout",)
_BOTH = _TRAINER + _REPLICAS

# What changes a run: the command that started it, used again, or `resume`, or `fork`.
ChangedBy = Literal["start", "resume", "fork"]

# The keys that say how a run is carried out, with the roles that must restart for a change. The
# first entry that matches a key applies. `spec.revisions` has the keys that say what is learned.
_CHANGEABLE = {
    "run_dir": (),
    "rollout.backend": (),
    "rollout.autoscale": (),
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
_REVISABLE = dict.fromkeys((*TRAINER_KEYS, "data.curriculum"), _TRAINER)
_REVISABLE |= dict.fromkeys(ROLLOUT_KEYS, _BOTH)
# A job file that was edited for the next experiment must not change the last one's run.
_CHANGEABLE_BY: dict[ChangedBy, tuple[str, ...]] = {
    "start": (),
    "resume": tuple(_REVISABLE),
    "fork": (*LEARNING_KEYS, "name", "eval"),
}


def revise(
    run: RunDir, state: State, job: Job, by: ChangedBy, accept_changes: bool, show: Show
) -> tuple[State, set[Role]]:
    """The run's state under `job`, and the roles whose live jobs would be out of date."""
    outdated, changed = outdated_roles(run, state.job, job, by), _changed_keys(state.job, job)
    ledger, before = read_tail(run.journal).ledger, state
    learning = [key for key in among(changed, LEARNING_KEYS) if not among([key], _served_keys(job))]
    if accept_changes or among(set(learning) - {"data.curriculum"}, INPUT_KEYS):
        pinned = {} if accept_changes else _old_copies(state, show)
        state = _with_new_inputs(run, state, job, ledger, pinned, show)
        outdated = set(roles_of(job))
    else:
        state = _with_old_inputs(run, state, job, changed, show)
    if "trainer" in outdated:
        inputs = replace(state.inputs, least_trainer_ranks=least_trainer_ranks(job))
        state = replace(state, inputs=inputs)
    steps = total_steps(job, state.inputs)
    if by == "fork" and steps < ledger.batched:
        raise BadInput(
            f"A fork from step {ledger.batched} can't end after {steps}. Set trainer.steps to at "
            f"least {ledger.batched}, or choose an earlier --step."
        )
    # A fork takes back the tasks that are under way, and need not train on them all.
    if by != "fork" and steps < (least := min(before.steps, _steps_under_way(ledger, job))):
        raise BadInput(
            f"The run has already given out the tasks of {least} steps, so it can't end after "
            f"{steps}. Use at least {least}, or `hpc-rl cancel` and `hpc-rl export`."
        )
    state = replace(state, job=replace(job, run_dir=state.job.run_dir), steps=steps)
    if among(changed, ["rollout.autoscale"]):
        state = replace(state, scaled_by_hand=False, scaling_note="")
    if learning or before.revisions[-1].edited_in(state.revisions[-1]):
        state = replace(state, earlier=before.revisions)
    return state, outdated


def outdated_roles(run: RunDir, old: Job, new: Job, by: ChangedBy) -> set[Role]:
    """The roles that must restart for the change. Raises BadInput if it is not allowed."""
    changeable = _CHANGEABLE | {"cluster": tuple(roles_of(old))}
    changeable |= dict.fromkeys(_served_keys(old), ())
    if old.trainer.is_supervised:
        changeable["eval.replicas"] = _BOTH
    changed = _changed_keys(old, new)
    if fixed := _fixed_keys(old, new, changed, [*changeable, *_CHANGEABLE_BY[by]]):
        raise BadInput(_refusal(run, old, new, fixed, by))
    changeable |= _REVISABLE
    outdated: set[Role] = set()
    for key in changed:
        outdated.update(*[roles for name, roles in changeable.items() if among([key], [name])][:1])
    for name in old.serve.keys() & new.serve:
        if served_job(old, name).rollout != served_job(new, name).rollout:
            outdated.add(served_role(name))
    before, after = (parse_backend(job.rollout.backend) for job in (old, new))
    resized = layout_of(old) == "het" and before.replicas != after.replicas
    if resized or (before.engine, before.tp) != (after.engine, after.tp):
        outdated.add("rollout")
    if "rollout" in outdated and layout_of(old) != "array":
        outdated.add("trainer")
    return outdated


def _served_keys(job: Job) -> list[str]:
    return [f"serve.{name}.{key}" for name in job.serve for key in _CHANGEABLE_IN_SERVED]


def _changed_keys(old: Job, new: Job) -> list[str]:
    """A job file is refused if it has an unused key, so removing such a key is no change."""
    unused = unused_keys(old) if takes_turns(old) == takes_turns(new) else {}
    return [key for key in differences(old, new) if key not in unused or among([key], _CHANGEABLE)]


def _fixed_keys(old: Job, new: Job, changed: list[str], allowed: list[str]) -> list[str]:
    fixed = [key for key in changed if not among([key], allowed)]
    if takes_turns(new) and not takes_turns(old):
        # The groups that are under way may be older than taking turns allows.
        fixed.append("cluster.layout")
    # A checkpoint has a critic or none, and a batch has labels or rollouts.
    kinds = {(job.trainer.advantage == "gae", job.trainer.is_supervised) for job in (old, new)}
    if len(kinds) > 1:
        fixed += among(changed, ["trainer.algorithm"]) or ["trainer.advantage"]
    return list(dict.fromkeys(fixed))


def _refusal(run: RunDir, old: Job, new: Job, fixed: list[str], by: ChangedBy) -> str:
    keys = ", ".join(fixed)
    able = [
        name for name, more in _CHANGEABLE_BY.items() if not _fixed_keys(old, new, fixed, [*more])
    ]
    afresh = "Save the weights with `hpc-rl export`, and start a new run from them."
    if by == "fork":
        return f"A fork can't change {keys}, since it goes on from its parent's state. {afresh}"
    fix = f"`hpc-rl {able[0]}` can change that." if able else afresh
    if by == "resume":
        return f"`resume` can't change {keys}, and nothing was changed. {fix}"
    return (
        f"{run.path} holds a different job: {keys} would change, and nothing was changed. Its "
        f"settings are in {run.job_file.name} there. For a new run, give another name or run_dir."
        + f" {fix}"
        * bool(able)
    )


def _old_copies(state: State, show: Show, of_data: bool = False) -> dict[str, str]:
    """The run's copies of the user's code. It tells which originals have changed since."""
    for path, taken in state.checksums.items():
        is_kept = of_data or path in state.copies
        if is_kept and (not Path(path).is_file() or checksum(Path(path)) != taken):
            show(f"{path} has changed. The run keeps its copy; --accept-changes takes the new one.")
    return state.copies


def _with_old_inputs(run: RunDir, state: State, job: Job, changed: list[str], show: Show) -> State:
    for inputs in (state.inputs, *state.inputs.served.values()):
        inputs.check_model()
    pinned = _old_copies(state, show, of_data=True)
    if job.family == "lm" and among(changed, ROLLOUT_KEYS):
        with using_copies(pinned):
            state = replace(state, inputs=family_of(job).check_change(job, state.inputs))
    if set(import_strings(job)) <= set(import_strings(state.job)):
        return state
    copies, checksums = stage_code(job, run.inputs, pinned)
    return replace(state, copies=copies, checksums=state.checksums | checksums)


def _with_new_inputs(
    run: RunDir, state: State, job: Job, ledger: Ledger, pinned: dict[str, str], show: Show
) -> State:
    files = [file for file in python_files(job) if str(file) not in pinned]
    sources = (text for _, text in values_of_kind(job, "data_source"))
    files += [Path(source) for source in sources if source in state.checksums]
    if gone := [str(file) for file in (*files, *data_files(job)) if not file.is_file()]:
        raise BadInput(
            f"{', '.join(gone)} no longer exists. Put it back: a change of the data, and "
            "--accept-changes, read the original files again."
        )
    old = state.inputs
    first = replace(job, seed=old.first_seed(job))
    new, copies, checksums = stage_inputs(first, run.inputs, show, pinned)
    other_eval = ledger.evaluations and old.eval_items != new.eval_items
    if other_eval or (ledger.cursor and old.train_sizes != new.train_sizes):
        raise BadInput(
            "The data now has another number of rows, so the run's position in it is not valid. "
            "Keep the run's data, or start a new run from `hpc-rl export`."
        )
    if (ledger.weights or ledger.batched) and not _is_same_model(old, new):
        model = job.model or "What the modules start from, with their spaces,"
        raise BadInput(f"{model} is not the model that the run began with. Start a new run.")
    changed = [path for path, taken in checksums.items() if state.checksums.get(path) != taken]
    new = replace(new, inherited_seed=old.inherited_seed)
    return replace(state, inputs=new, copies=copies, checksums=checksums, accepted=changed)


def _is_same_model(old: Inputs, new: Inputs) -> bool:
    now = {name: stamp.digest for name, stamp in new.model_files.items()}
    same_files = all(now.get(name) == stamp.digest for name, stamp in old.model_files.items())
    return same_files and old.fingerprints.get("model") == new.fingerprints.get("model")


def _steps_under_way(ledger: Ledger, job: Job) -> int:
    running = sum(task.eval_step is None for task in ledger.running)
    waiting = running + len(ledger.finished) + len(ledger.lost)
    return ledger.batched + math.ceil(waiting / job.trainer.batch_size)
