"""What the rest of hpc-rl knows about the torch engine."""

from collections.abc import Iterator
from typing import Any

from hpc_rl.spec.sections.backend import EngineDescription, engine_with_server
from hpc_rl.spec.sections.rollout import RolloutSettings


class TorchDescription(EngineDescription):
    """The torch engine's entry in the table of engines."""

    title = "The torch engine"

    def build(self, model: Any, rollout: RolloutSettings, placement: Any) -> Any:
        from hpc_rl.lm.engines.torch.engine import TorchEngine

        return TorchEngine(model, rollout.max_sequences, rollout.routing_replay)

    def unused_keys(self, rollout: RolloutSettings) -> Iterator[tuple[str, str]]:
        other = engine_with_server(rollout)
        fix = f"Set rollout.backend: {other.name}, or remove it."
        for key in ("rollout.python", "cluster.ports", "rollout.server_args"):
            yield key, f"is only for {other.title}'s servers. {fix}"
