"""The reward of the GSM8K workload. `peers/trl_grpo.py` has its twin."""

import zlib


def scattered(sample):
    """It differs wherever responses do, so no group can be skipped."""
    return zlib.crc32(str(sample.response_tokens).encode()) / 2**32
