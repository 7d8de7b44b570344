"""The `sandbox` section: what a program that the model wrote may see and use."""

from typing import Annotated, Literal

from msgspec import Meta

from hpc_rl.spec.sections.base import Bytes, LocalPath, Seconds, Section


class SandboxSettings(Section, kw_only=True, frozen=True):
    """The limits apply to each program that a sandbox runs, together with its children."""

    time: Seconds = 10
    memory: Bytes = 2**30
    processes: Annotated[int, Meta(ge=2)] = 64
    output: Bytes = 2**20
    disk: Bytes = 256 * 2**20
    mounts: list[LocalPath] = []
    env: dict[str, str] = {}
    # With an image it runs on Apptainer, and otherwise on bubblewrap.
    image: LocalPath | None = None
    isolation: Literal["required", "none"] = "required"
