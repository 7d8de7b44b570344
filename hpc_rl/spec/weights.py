"""The settings of how weights reach the replicas."""

from typing import Annotated, Literal

from msgspec import Meta

from hpc_rl.spec.section import Bytes, Seconds, Section

Way = Literal["disk", "delta", "broadcast"]


class Weights(Section, kw_only=True, frozen=True):
    via: Way = "disk"
    bucket_size: Bytes = 512 * 2**20
    # Not a LocalPath: it is on the compute nodes, and may hold their variables.
    scratch: str | None = None
    timeout: Seconds = 120
    probe_tolerance: Annotated[float, Meta(gt=0)] | None = None


# The keys that a control job refuses.
LANGUAGE_ONLY = ["bucket_size", "timeout", "probe_tolerance"]
