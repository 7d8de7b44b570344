"""Engines: what samples tokens on a replica."""

from pathlib import Path

from hpc_rl.errors import RunError
from hpc_rl.lm.engines.engine import Engine, ServedModel
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.trainer import Precision

__all__ = ["Engine", "build_engine"]


def build_engine(
    folder: Path,
    rollout: RolloutSettings,
    precision: Precision,
    replica: int = 0,
    trust_remote_code: bool = False,
) -> Engine:
    """The engine that `rollout.backend` names, not yet started. Slow: call it in a thread."""
    if rollout.servers and replica >= len(rollout.servers):
        raise RunError(f"Replica {replica} has no URL in rollout.servers. Add one for each.")
    model = ServedModel.read(folder, precision, trust_remote_code)
    if parse_backend(rollout.backend).engine == "sglang":
        from hpc_rl.lm.engines.sglang.engine import SGLangEngine

        return SGLangEngine(model, rollout, rollout.servers[replica] if rollout.servers else None)

    from hpc_rl.lm.engines.torch.engine import TorchEngine

    return TorchEngine(model, rollout.max_sequences, rollout.routing_replay)
