"""Preparing and trying a control job on the login node, before it is queued."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import fmean
from threading import Event

import xxhash
from msgspec.structs import replace

from hpc_rl.control.initial_weights import initial_weights, write_initial_module
from hpc_rl.control.policies.policy import Policy
from hpc_rl.control.policies.saved import ModuleDescription
from hpc_rl.control.rollout.environment import as_bad_input
from hpc_rl.control.rollout.policy_mapping import read_mapping, resolve_mapping
from hpc_rl.control.rollout.runner import EnvRunner
from hpc_rl.errors import BadInput
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.control import NetworkSettings


def prepare(job: Job, folder: Path, show: Callable[[str], None]) -> Inputs:
    """Write the policy mapping and each module into `folder`: the trainer needs nothing else."""
    assert job.env
    if all(module.frozen for module in job.modules.values()):
        raise BadInput("Every module is frozen. Let one be trained, or use `hpc-rl eval`.")
    mapping = resolve_mapping(job)
    folder.mkdir(parents=True, exist_ok=True)
    mapping.save(folder)
    for name, spaces in mapping.spaces.items():
        module, source = job.modules[name], initial_weights(job, name)
        if module.conv != NetworkSettings().conv and not spaces.images:
            raise BadInput(
                f"modules.{name}.conv does nothing, since its agents see no image: they have "
                f"{spaces}. Remove it. docs/control.md says what counts as an image."
            )
        # Frozen weights are in no checkpoint, so save them here. A fresh default network is left
        # to the trainer, so that submitting imports no torch.
        if source or module.frozen or module.network:
            write_initial_module(job, name, spaces, source, folder / name)
        else:
            ModuleDescription(spaces=spaces, shape=module.shape).save(folder / name)
        who = f", {name} for {mapping.modules.count(name)} agent(s)" * (len(mapping.modules) > 1)
        start = f", from {source.folder}" if source else ""
        show(f"{job.env.id}{who}: {spaces}{start}{', frozen' * module.frozen}")
    return Inputs(
        folder=str(folder),
        eval_items=job.eval.episodes,
        fingerprints={"model": _folder_checksum(folder)},
    )


def try_out(job: Job, inputs: Inputs, show: Callable[[str], None]) -> int:
    """Act at random for one fragment, in one copy. Returns the number of warnings."""
    assert job.env
    mapping = read_mapping(Path(inputs.folder))
    policies = {name: Policy.untrained(spaces) for name, spaces in mapping.spaces.items()}
    runner = EnvRunner(replace(job, env=replace(job.env, copies=1)), mapping)
    with as_bad_input(f"The environment {job.env.id} failed on random actions."), closing(runner):
        runner.open()
        fragment = runner.fragment(policies, 0, 0, Event())
    returns = [episode.reward for episode in fragment.episodes]
    mean = f", with a mean reward of {fmean(returns):g}" if returns else ""
    show(f"{fragment.env_steps} random steps end {len(returns)} episode(s){mean}.")
    idle = [
        name
        for name, each in job.modules.items()
        if not (each.frozen or name in fragment.trajectories)
    ]
    for name in idle:
        show(
            f"WARNING: {name} has no step to train on among them. "
            "If its agents wait long for their turn, raise env.fragment_steps."
        )
    return len(idle)


def _folder_checksum(folder: Path) -> str:
    digest = xxhash.xxh3_128()
    for file in sorted(folder.rglob("*.*")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
