"""Groups of random tokens, on which `hpc-rl bench` trains."""

import math

import numpy as np

from hpc_rl.lm.sample import TEACHER_LOGPROBS, Sample, encode_group
from hpc_rl.spec.job import Job


def made_up_group(number: int, job: Job, prompt_tokens: int, vocabulary: int) -> bytes:
    """Each response is as long as the job allows, and has a reward of its own."""
    chance, length = np.random.default_rng(number), job.rollout.sampling.max_new_tokens
    prompt, samples = chance.integers(vocabulary, size=prompt_tokens).tolist(), []
    for index in range(1 if job.trainer.is_supervised else job.rollout.group_size):
        sample = Sample(tokens=prompt, group_index=number, rollout_id=index, reward=chance.random())
        response = chance.integers(vocabulary, size=length).tolist()
        sample.append_response_tokens(response, [-math.log(vocabulary)] * length, version=0)
        if job.trainer.teacher:
            sample.token_data[TEACHER_LOGPROBS] = sample.logprobs
        samples.append(sample)
    return encode_group(samples)
