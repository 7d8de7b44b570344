"""Rewards: functions from a sample to a number. Importing them needs no torch."""

from hpc_rl.lm.rewards.expressions import math
from hpc_rl.lm.rewards.plain_numbers import gsm8k

__all__ = ["gsm8k", "math"]
