"""Groups of random tokens, on which `hpc-rl bench` trains."""

import math

import numpy as np

from hpc_rl.lm.sample import Sample, encode_group
from hpc_rl.spec.sections.rollout import RolloutSettings


def made_up_group(
    number: int, rollout: RolloutSettings, prompt_tokens: int, vocabulary: int
) -> bytes:
    """Each response is as long as the job allows, and has a reward of its own."""
    chance, length = np.random.default_rng(number), rollout.sampling.max_new_tokens
    prompt, samples = chance.integers(vocabulary, size=prompt_tokens).tolist(), []
    for index in range(rollout.group_size):
        sample = Sample(tokens=prompt, group_index=number, rollout_id=index, reward=chance.random())
        response = chance.integers(vocabulary, size=length).tolist()
        sample.append_response_tokens(response, [-math.log(vocabulary)] * length, version=0)
        samples.append(sample)
    return encode_group(samples)
