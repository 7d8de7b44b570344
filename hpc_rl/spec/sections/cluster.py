"""The `cluster` section."""

from typing import Literal

from hpc_rl.spec.sections.base import (
    Bytes,
    LocalPath,
    Natural,
    Positive,
    SbatchOptions,
    Seconds,
    Section,
)

ExecutorName = Literal["slurm", "local", "allocation"]
JobLayout = Literal["array", "het", "colocated"]


class ContainerSettings(Section, kw_only=True, frozen=True):
    """The container that the jobs run in.

    Its paths are passed to the runtime as typed, since an image may be named as in docker://name.
    """

    runtime: Literal["apptainer", "singularity", "pyxis"] = "apptainer"
    image: str
    rollout_image: str | None = None
    python: str = "python3"
    mounts: list[str] = []
    args: list[str] = []


class ClusterSettings(Section, kw_only=True, frozen=True):
    """Where and how a run's jobs are started."""

    executor: ExecutorName | None = None
    layout: JobLayout = "array"
    replicas_per_node: Positive | Literal["fill"] = 1
    site: LocalPath | None = None
    runs: LocalPath | None = None
    cache: LocalPath | None = None

    sbatch: SbatchOptions = {}
    drop_options: list[str] = []
    gpu_option: Literal["gpus-per-node", "gres", "gpus"] | None = None
    gpu_type: str | None = None
    gpu_memory: Bytes | None = None
    jobs_may_submit: bool = True
    spares: Natural = 3

    env: dict[str, str | None] = {}
    setup: list[str] = []
    container: ContainerSettings | None = None

    interface: str | None = None
    # Below Linux's ephemeral range, so that no outgoing connection takes one meanwhile.
    ports: str = "20000-31999"
    silence_limit: Seconds = 60
    idle_limit: Seconds = 900

    @property
    def port_range(self) -> range:
        first, _, last = self.ports.partition("-")
        return range(int(first), int(last or first) + 1)

    @property
    def is_confined(self) -> bool:
        """Whether the run's jobs are unable to submit others. They may not even have sbatch."""
        if self.executor == "local":
            return False
        return self.executor == "allocation" or bool(self.container) or not self.jobs_may_submit
