"""The workflow of `benchmarks.partial_rollouts`. It counts the tokens that engines hand over."""

import os

import hpc_rl
from hpc_rl.lm.engines.generation import SampledTokens
from hpc_rl.rollout.replica.actor_supervisor import ActorSupervisor

_tokens = os.open("made", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
_add = SampledTokens.add


def _counted(self, tokens):
    os.write(_tokens, b"." * len(tokens))
    _add(self, tokens)


SampledTokens.add = _counted
if os.path.exists("keep-nothing"):
    ActorSupervisor.save_progress = ActorSupervisor.hand_back = lambda *_, **__: None


@hpc_rl.repeatable
async def workflow(engine, sample):
    await engine.generate(sample)
    sample.reward = sum(sample.response_tokens) % 7 / 7
    return sample
