"""A workflow that returns a list of samples. They are one rollout, and are trained together."""

import copy

from hpc_rl import Sample


async def until_two_agree(engine, sample: Sample, most: int) -> list[Sample]:
    attempts: list[Sample] = []
    while len(attempts) < most and len({each.response for each in attempts}) == len(attempts):
        attempts.append(await engine.generate(copy.deepcopy(sample)))
    engine.record("attempts", len(attempts))
    return attempts
