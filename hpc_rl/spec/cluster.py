"""The settings of where a run's jobs go."""

from typing import Literal

from hpc_rl.spec.section import LocalPath, Positive, SbatchOptions, Seconds, Section

Layout = Literal["array", "het", "colocated"]


class Cluster(Section, kw_only=True, frozen=True):
    executor: Literal["slurm", "local"] | None = None
    layout: Layout = "array"
    replicas_per_node: Positive | Literal["fill"] = 1
    site: LocalPath | None = None
    sbatch: SbatchOptions = {}
    env: dict[str, str | None] = {}
    setup: list[str] = []
    interface: str | None = None
    # Below Linux's ephemeral range, so that no outgoing connection takes one meanwhile.
    ports: str = "20000-31999"
    silence_limit: Seconds = 60
    idle_limit: Seconds = 900

    @property
    def port_range(self) -> range:
        first, _, last = self.ports.partition("-")
        return range(int(first), int(last or first) + 1)
