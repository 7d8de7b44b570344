"""A whole job: the typed form of a job file."""

from typing import Literal

from hpc_rl.spec.cluster import Cluster
from hpc_rl.spec.control import Env, Module, WarmStart
from hpc_rl.spec.data import Data as Data
from hpc_rl.spec.rollout import Rollout, Sampling
from hpc_rl.spec.section import (
    Bytes,
    ImportString,
    LocalPath,
    Natural,
    PathOrHubName,
    Positive,
    Seconds,
    Section,
)
from hpc_rl.spec.trainer import Trainer
from hpc_rl.spec.weights import Weights


class Checkpoint(Section, kw_only=True, frozen=True):
    every: Natural = 50
    interval: Seconds = 900
    keep: Positive = 2
    keep_best: Natural = 0
    export_every: Natural = 0
    keep_rollouts: Bytes = 256 * 2**20


class Eval(Section, kw_only=True, frozen=True):
    every: Natural | None = None
    samples: Positive = 1
    pass_at: list[Positive] = []
    pass_reward: float = 1.0
    episodes: Positive = 10
    max_steps: Positive = 100_000
    replicas: Natural = 0
    sampling: Sampling | None = None


class Wandb(Section, kw_only=True, frozen=True):
    project: str = "hpc-rl"
    entity: str | None = None
    offline: bool = False


class Job(Section, kw_only=True, frozen=True):
    name: str
    run_dir: LocalPath
    seed: Natural = 0
    model: PathOrHubName | None = None
    trust_remote_code: bool = False
    data: Data | None = None
    env: Env | None = None
    modules: dict[str, Module] = {}
    warm_start: WarmStart | None = None
    rollout: Rollout = Rollout()
    trainer: Trainer = Trainer()
    weights: Weights = Weights()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    callbacks: list[ImportString] = []
    wandb: Wandb | None = None
    cluster: Cluster = Cluster()

    @property
    def family(self) -> Literal["lm", "control"]:
        return "control" if self.env else "lm"
