"""The typed form of a job file: `Job`, and the sections that are too small for a module each."""

from typing import Annotated, Literal

from msgspec import Meta

from hpc_rl.spec.sections.base import (
    Bytes,
    ImportString,
    LocalPath,
    Natural,
    PathOrHubName,
    Positive,
    Seconds,
    Section,
)
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.control import EnvSettings, ModuleSettings, WarmStartSettings
from hpc_rl.spec.sections.data import DataSettings
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from hpc_rl.spec.sections.sandbox import SandboxSettings
from hpc_rl.spec.sections.serve import ServeSettings
from hpc_rl.spec.sections.trainer import TrainerSettings


class WeightsSettings(Section, kw_only=True, frozen=True):
    """The `weights` section: how new weights reach the replicas."""

    via: Literal["disk", "delta", "broadcast"] = "disk"
    bucket_size: Bytes = 512 * 2**20
    # Not a LocalPath: it is on the compute nodes, and may use their environment variables.
    scratch: str | None = None
    timeout: Seconds = 120
    probe_tolerance: Annotated[float, Meta(gt=0)] | None = None


class CheckpointSettings(Section, kw_only=True, frozen=True):
    """The `checkpoint` section: what is saved, how often, and how much is kept."""

    every: Natural = 50
    # None chooses it from what checkpoints cost, and how often the trainer dies.
    interval: Seconds | None = None
    keep: Positive = 2
    keep_best: Natural = 0
    export_every: Natural = 0
    keep_rollouts: Bytes = 256 * 2**20


class EvalSettings(Section, kw_only=True, frozen=True):
    """The `eval` section: when and how the run evaluates."""

    every: Natural | None = None
    samples: Positive = 1
    pass_at: list[Positive] = []
    pass_reward: float = 1.0
    episodes: Positive = 10
    max_steps: Positive = 100_000
    replicas: Natural = 0
    sampling: Sampling | None = None


class WandbSettings(Section, kw_only=True, frozen=True):
    """The `wandb` section: where Weights & Biases gets the metrics."""

    project: str = "hpc-rl"
    entity: str | None = None
    offline: bool = False


class Job(Section, kw_only=True, frozen=True):
    """All the settings of a run."""

    name: str
    run_dir: LocalPath
    seed: Natural = 0
    model: PathOrHubName | None = None
    trust_remote_code: bool = False
    data: DataSettings | None = None
    env: EnvSettings | None = None
    modules: dict[str, ModuleSettings] = {}
    warm_start: WarmStartSettings | None = None
    rollout: RolloutSettings = RolloutSettings()
    serve: dict[str, ServeSettings] = {}
    sandbox: SandboxSettings = SandboxSettings()
    trainer: TrainerSettings = TrainerSettings()
    weights: WeightsSettings = WeightsSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    callbacks: list[ImportString] = []
    wandb: WandbSettings | None = None
    cluster: ClusterSettings = ClusterSettings()

    @property
    def family(self) -> Literal["lm", "control"]:
        return "control" if self.env else "lm"

    @property
    def is_trained(self) -> bool:
        """False for the replicas of a script, and for a served model."""
        return bool(self.trainer.steps or self.trainer.epochs)

    @property
    def has_seeds_as_tasks(self) -> bool:
        """Whether a language job's environment makes its own prompts, with no rows to go by."""
        return self.rollout.workflow == "env" and not (self.data and self.data.train)

    @property
    def is_evaluated(self) -> bool:
        """Whether it has anything to evaluate on."""
        return not self.data or bool(self.data.eval) or self.has_seeds_as_tasks

    @property
    def names_sandbox(self) -> bool:
        """Whether it has a `sandbox` section, or a built-in that runs there."""
        rollout = self.rollout
        has_code = any(reward.function == "code" for reward in rollout.rewards.values())
        has_built_in = has_code or "python" in rollout.tools or rollout.env == "reasoning_gym"
        return has_built_in or self.sandbox != SandboxSettings()

    @property
    def needs_gpus(self) -> bool:
        """Whether its trainer and replicas get GPUs even when no sbatch option asks for any."""
        return self.family == "lm"
