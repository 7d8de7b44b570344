"""Losses and advantage functions as users write them, well and badly."""

from hpc_rl.stats import Mean


def reinforce(actions, settings):
    surprise = -actions.logprobs
    return actions.advantages * surprise, {"surprise": Mean(surprise.max().item())}


def averaged(actions, settings):
    return -actions.logprobs.mean(), {}


def detached(actions, settings):
    return -actions.proximal_logprobs, {}


def plain_figure(actions, settings):
    return -actions.logprobs, {"size": 3}


def taken_name(actions, settings):
    return -actions.logprobs, {"loss": Mean(1)}


async def awaited(actions, settings):
    pass


def best_wins(samples):
    rewards = [sample.reward for sample in samples]
    return [10 * each for each in rewards], [float(each == max(rewards)) for each in rewards]


def only_advantages(samples):
    return [sample.reward for sample in samples]


def not_finite(samples):
    return [0] * len(samples), [float("nan")] * len(samples)
