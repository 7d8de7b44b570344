"""The `serve` section: frozen judges, reward models and teachers."""

from typing import Any

from hpc_rl.spec.sections.base import LocalPath, PathOrHubName, Positive, SbatchOptions, Section
from hpc_rl.spec.sections.trainer import Precision


class ServeSettings(Section, kw_only=True, frozen=True):
    """One served model. The keys mean what those of `rollout`, `data` and `trainer` do."""

    model: PathOrHubName
    backend: str = "torch:d1t1"
    precision: Precision = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    max_sequences: Positive = 64
    python: LocalPath | None = None
    server_args: dict[str, Any] = {}
    sbatch: SbatchOptions = {}
