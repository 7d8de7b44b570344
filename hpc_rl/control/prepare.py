"""Preparing a control job on the login node: its modules' initial weights, and a trial run."""

import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean
from threading import Event
from typing import NamedTuple

import xxhash
from msgspec.structs import replace

from hpc_rl.control.policies.policy import Policy
from hpc_rl.control.policies.saved import ModuleDescription, is_module, modules_in, read_description
from hpc_rl.control.policies.spaces import Spaces
from hpc_rl.control.rollout.environment import as_bad_input
from hpc_rl.control.rollout.policy_mapping import read_mapping, resolve_mapping
from hpc_rl.control.rollout.runner import EnvRunner
from hpc_rl.errors import BadInput
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.control import NetworkSettings


class SavedWeights(NamedTuple):
    """A folder of saved weights, and the job key or option that named it."""

    key: str
    folder: Path

    def module(self, name: str, fix: str) -> "SavedWeights":
        """The module of that name in a saved set. A single saved module serves any name."""
        key, folder = self
        if is_module(folder):
            return self
        if not (names := modules_in(folder)):
            final = folder / "final"
            example = final if modules_in(final) else "a folder such as RUN/final"
            raise BadInput(f"{key} {folder} holds no saved module. Name {example}.")
        if name not in names:
            raise BadInput(f"{key} {folder} has {', '.join(names)}, but no module {name}. {fix}")
        return SavedWeights(key, folder / name)

    def description_for(self, name: str, spaces: Spaces) -> ModuleDescription:
        """The saved module's description. Raises BadInput unless it was made for these spaces."""
        with self.key_in_errors():
            saved = read_description(self.folder)
            if saved.spaces.unscaled() != spaces.unscaled():
                alike = ", with other keys, bounds or types" * (str(saved.spaces) == str(spaces))
                raise BadInput(
                    f"{self.folder} has {saved.spaces}, but the agents of {name} have {spaces}"
                    f"{alike}. Name a module that was made for this environment."
                )
        return saved

    @contextmanager
    def key_in_errors(self) -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            raise BadInput(f"{self.key}: {error}") from None


def initial_weights(job: Job, name: str) -> SavedWeights | None:
    """None for a module that starts with fresh weights."""
    if own := job.modules[name].load_from:
        return SavedWeights(f"modules.{name}.load_from", Path(own))
    start = job.warm_start
    if start and (start.modules is None or name in start.modules):
        fix = "List those that it has in warm_start.modules, or give this one a load_from."
        return SavedWeights("warm_start.path", Path(start.path)).module(name, fix)
    return None


def write_initial_module(
    job: Job, name: str, spaces: Spaces, source: SavedWeights | None, folder: Path
) -> None:
    """Build the module, try it and save it with its first weights."""
    import torch

    from hpc_rl.control.policies.actor_critic import ActorCritic

    description = ModuleDescription(spaces=spaces, shape=job.modules[name].shape)
    if source:
        saved = source.description_for(name, spaces)
        _require_same_shape(saved, description, name, source)
        # Keep the saved action scales, so that its outputs keep their meaning.
        description = ModuleDescription(spaces=saved.spaces, shape=description.shape)
    problem = f"The network of the module {name} failed. See its class in docs/control.md."
    with torch.random.fork_rng(devices=[]), as_bad_input(problem):
        torch.default_generator.manual_seed(zlib.crc32(name.encode(), job.seed))
        module = ActorCritic(description)
        found, wanted = list(module.outputs(spaces.blank(2)).shape), [2, spaces.actions.outputs]
    if found != wanted:
        raise BadInput(
            f"modules.{name}.network gives outputs of shape {found} for a batch of 2, not "
            f"{wanted}. Make it return (outputs, values), with as many outputs as it is given."
        )
    if not (job.modules[name].frozen or any(each.requires_grad for each in module.parameters())):
        raise BadInput(
            f"modules.{name}.network has no parameter to train. Set modules.{name}.frozen: true."
        )
    if source:
        with source.key_in_errors():
            module.load_weights(source.folder)
    module.save(folder)


def _require_same_shape(
    saved: ModuleDescription, wanted: ModuleDescription, name: str, source: SavedWeights
) -> None:
    """A user's class may have moved or changed its arguments, as long as its tensors fit."""
    old, new = saved.with_network(wanted.shape.network).shape, wanted.shape
    settings = ["network", "hidden", "normalize_observations", "normalize_returns"]
    for setting in settings + ["conv"] * bool(wanted.spaces.images):
        had, has = (json.dumps(getattr(each, setting)) for each in (old, new))
        if had != has:
            raise BadInput(
                f"{source.key}: {source.folder} was saved with {setting} {had}, but "
                f"modules.{name}.{setting} is {has}. Set that to {had}, or name another module."
            )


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
