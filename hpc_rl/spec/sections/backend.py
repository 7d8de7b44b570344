"""Backend strings, such as `sglang:d4t2`, and the table of the engines that they can name."""

import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from hpc_rl.errors import BadInput
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.rollout import RolloutSettings

# To add an engine, write its folder under lm/engines/ and name its description here. These are
# import strings because `spec` lies below `lm`.
ENGINES = {
    "sglang": "hpc_rl.lm.engines.sglang.description:SGLangDescription",
    "torch": "hpc_rl.lm.engines.torch.description:TorchDescription",
}

_FORM = re.compile(r"(\w+)(?::(?=.)(?:d([1-9][0-9]{0,4}))?(?:t([1-9][0-9]{0,2}))?)?")


class EngineDescription(ABC):
    """All that the rest of hpc-rl knows about one kind of engine.

    Login nodes import it, so its module must import neither torch nor the engine itself.
    """

    # Its name in messages.
    title: str
    # Whether one replica can use several GPUs.
    has_tensor_parallelism = False
    # For an engine with a server: the package that `rollout.python` must have, the ports that one
    # server needs, and the environment variable that holds the key to `rollout.servers`.
    package = ""
    ports = 0
    key_variable = ""
    # The server option that limits its share of a GPU's memory.
    memory_option = ""
    # What to check if its server doesn't start on a GPU node.
    needs = ""
    # Groups of layers whose weights it can take only together, in one update.
    inseparable_layers: tuple[tuple[str, ...], ...] = ()

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def find_package(self) -> str:
        """A Python program that fails unless its interpreter has the package."""
        return f"import importlib.util as u; raise SystemExit(not u.find_spec({self.package!r}))"

    @abstractmethod
    def build(self, model: Any, rollout: RolloutSettings, placement: Any) -> Any:
        """An `Engine`, not yet started, from a `ServedModel` and an `EnginePlacement`."""

    @abstractmethod
    def unused_keys(self, rollout: RolloutSettings) -> Iterator[tuple[str, str]]:
        """The job keys that do nothing with this engine, each with the rest of its message."""

    def follower(self, model: Any, rollout: RolloutSettings, ports: range, node: int) -> Any:
        """The `FollowerLauncher` that runs the engine's part on a replica's other nodes."""
        raise BadInput(f"{self.title} runs on one node. Remove rollout.sbatch.nodes.")

    def check_model(self, config: Any) -> None:  # noqa: B027
        """Raise BadInput if it can't serve a model with this `transformers` config."""

    def context_length(self, rollout: RolloutSettings) -> int | None:
        """The context length that the job gives it in place of the model's, if any."""
        return None

    def default_options(
        self, job: Job, model_type: str, takes_turns: bool, is_trained: bool
    ) -> dict[str, Any]:
        """The `rollout.server_args` that suit this job. The job's own override them."""
        return {}


class Backend(NamedTuple):
    """A parsed `rollout.backend`."""

    engine: str
    replicas: int
    tp: int

    def __str__(self) -> str:
        return f"{self.engine}:d{self.replicas}t{self.tp}"

    @property
    def description(self) -> EngineDescription:
        return _description_of(self.engine)


def parse_backend(text: str) -> Backend:
    match = _FORM.fullmatch(text)
    if not match or match[1] not in ENGINES:
        raise BadInput(
            f'"{text}" is not a backend. Write the engine ({" or ".join(ENGINES)}), the number of '
            f"replicas and the GPUs of each, as in {next(iter(ENGINES))}:d4t2."
        )
    backend = Backend(match[1], int(match[2] or 1), int(match[3] or 1))
    if backend.tp > 1 and not backend.description.has_tensor_parallelism:
        able = " or ".join(each.name for each in all_engines() if each.has_tensor_parallelism)
        raise BadInput(f'"{text}" splits a replica over GPUs, which only {able} can do. Use t1.')
    return backend


def all_engines() -> list[EngineDescription]:
    return list(map(_description_of, ENGINES))


def engine_with_server(rollout: RolloutSettings) -> EngineDescription:
    """The job's engine if that has a server, and else the first that has: the one to suggest."""
    engines = [parse_backend(rollout.backend).description, *all_engines()]
    return next(each for each in engines if each.package)


def server_engine(rollout: RolloutSettings) -> EngineDescription | None:
    """The engine that `rollout.python` is meant to run, for `hpc-rl doctor` to look for."""
    is_used = rollout.python or parse_backend(rollout.backend).description.package
    return engine_with_server(rollout) if is_used and not rollout.servers else None


def _description_of(name: str) -> EngineDescription:
    description: EngineDescription = pkgutil.resolve_name(ENGINES[name])(name)
    return description


def with_replicas(job: Job, count: int) -> Job:
    backend = parse_backend(job.rollout.backend)._replace(replicas=count)
    return replace(job, rollout=replace(job.rollout, backend=str(backend)))


def within_autoscale(job: Job) -> Job:
    """With the number of replicas that the run starts with."""
    if not (limits := job.rollout.autoscale):
        return job
    return with_replicas(job, limits.clamp(parse_backend(job.rollout.backend).replicas))
