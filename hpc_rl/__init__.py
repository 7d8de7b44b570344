"""Asynchronous reinforcement learning as ordinary Slurm jobs."""

from importlib import import_module
from typing import Any

# Exported lazily: login nodes are slow, and most commands need none of these.
_HOMES = {
    "ActorCritic": "hpc_rl.control.policies.actor_critic",
    "Callback": "hpc_rl.train.callbacks",
    "ModuleSet": "hpc_rl.control.policies.actor_critic",
    "Policy": "hpc_rl.control.policies.policy",
    "RolloutController": "hpc_rl.scripting.rollout_controller",
    "Run": "hpc_rl.api",
    "Sample": "hpc_rl.lm.sample",
    "Sandbox": "hpc_rl.sandbox.sandbox",
    "SandboxError": "hpc_rl.errors",
    "ServedModelError": "hpc_rl.errors",
    "Trainer": "hpc_rl.scripting.trainer",
    "WorkflowContractError": "hpc_rl.errors",
    "load_job": "hpc_rl.spec.load",
    "repeatable": "hpc_rl.lm.repeatable",
    "served_model": "hpc_rl.lm.served.client",
    "submit": "hpc_rl.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hpc_rl' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
