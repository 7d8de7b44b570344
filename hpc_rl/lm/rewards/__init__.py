"""Rewards: functions from a sample to a number. Importing them needs no torch."""

from hpc_rl.lm.rewards.built_in import gsm8k, math

__all__ = ["gsm8k", "math"]
