"""The settings of the replicas."""

import re
from typing import Annotated, Any

from msgspec import Meta

from hpc_rl.spec.sections.base import (
    Fraction,
    ImportString,
    LocalPath,
    Natural,
    Positive,
    SbatchOptions,
    Seconds,
    Section,
)


class Sampling(Section, kw_only=True, frozen=True):
    """How tokens are sampled: `rollout.sampling` and `eval.sampling`."""

    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Positive | None = None
    min_p: Fraction = 0.0
    stop: list[Annotated[str, Meta(min_length=1)]] = []
    max_new_tokens: Positive = 512


class RewardSettings(Section, kw_only=True, frozen=True):
    """One of several rewards."""

    function: ImportString
    weight: float = 1.0
    kwargs: dict[str, Any] = {}


class OpenEnvSettings(Section, kw_only=True, frozen=True):
    """The OpenEnv servers that each replica starts, for `rollout.env: openenv`."""

    # As uvicorn takes it. Only the servers' interpreter imports it.
    app: str
    folder: LocalPath | None = None
    python: LocalPath | None = None
    servers: Positive = 4
    action_key: str | None = None
    observation_key: str | None = None


class AutoscaleSettings(Section, kw_only=True, frozen=True):
    """The limits within which a run chooses its number of replicas."""

    min: Positive = 1
    max: Annotated[int, Meta(ge=1, le=99_999)]
    # Once the whole run has used these, it keeps only `min`.
    gpu_hours: Annotated[float, Meta(gt=0)] | None = None

    def clamp(self, replicas: int) -> int:
        return max(self.min, min(replicas, self.max))


class RolloutSettings(Section, kw_only=True, frozen=True):
    """The `rollout` section of a job."""

    backend: str = "torch:d1t1"
    autoscale: AutoscaleSettings | None = None
    workflow: ImportString = "rlvr"
    workflow_kwargs: dict[str, Any] = {}
    tools: list[ImportString] = []
    tool_parser: ImportString | None = None
    agent: ImportString | None = None
    env: ImportString | None = None
    env_kwargs: dict[str, Any] = {}
    openenv: OpenEnvSettings | None = None
    reward: ImportString | list[ImportString] | dict[str, ImportString | RewardSettings] | None = (
        None
    )
    reward_kwargs: dict[str, Any] = {}
    reward_processes: Positive = 8
    filter: ImportString | None = None
    group_size: Positive = 8
    sampling: Sampling = Sampling()
    max_rollout_tokens: Positive | None = None
    top_p_replay: bool = True
    routing_replay: bool = False
    max_staleness: Natural = 1
    max_concurrent: Positive | None = None
    timeout: Seconds = 1800
    retries: Natural = 2
    restarts: Annotated[int, Meta(ge=-1)] = 3
    restart_delay: Seconds = 5
    max_sequences: Positive = 64
    python: LocalPath | None = None
    server_args: dict[str, Any] = {}
    servers: list[str] = []
    sbatch: SbatchOptions = {}

    @property
    def rewards(self) -> dict[str, RewardSettings]:
        """The rewards by name. A single one has an empty name, and in a list its function's."""
        given = self.reward or {}
        if isinstance(given, str):
            return {"": RewardSettings(function=given, kwargs=self.reward_kwargs)}
        if isinstance(given, list):
            given = {re.split("[.:]", function)[-1]: function for function in given}
        return {
            k: RewardSettings(function=v) if isinstance(v, str) else v for k, v in given.items()
        }

    @property
    def server_options(self) -> dict[str, Any]:
        """`server_args`, with each name spelt as on a command line."""
        return {key.lstrip("-").replace("_", "-"): each for key, each in self.server_args.items()}


# The keys that a control job refuses.
LANGUAGE_ONLY = [
    *("workflow", "workflow_kwargs", "reward", "reward_kwargs", "reward_processes"),
    *("max_sequences", "group_size", "sampling", "python", "server_args", "filter"),
    *("tools", "tool_parser", "agent", "max_rollout_tokens", "top_p_replay", "routing_replay"),
    *("servers", "env", "env_kwargs", "openenv"),
]
