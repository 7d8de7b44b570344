"""The settings of where a run's jobs go."""

from typing import Literal

from hpc_rl.spec.section import LocalPath, SbatchOptions, Seconds, Section


class Cluster(Section, kw_only=True, frozen=True):
    executor: Literal["slurm", "local"] | None = None
    layout: Literal["array", "colocated"] = "array"
    site: LocalPath | None = None
    sbatch: SbatchOptions = {}
    env: dict[str, str | None] = {}
    setup: list[str] = []
    interface: str | None = None
    silence_limit: Seconds = 60
    idle_limit: Seconds = 900
