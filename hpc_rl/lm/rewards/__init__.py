"""Rewards: functions from a sample to a number. Importing them needs no torch."""

from hpc_rl.lm.rewards.built_in import gsm8k, math
from hpc_rl.lm.rewards.programs import code

__all__ = ["code", "gsm8k", "math"]
