"""What an engine is asked for, and what it gives back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpc_rl.spec.rollout import Rollout, Sampling

# Below this SGLang takes the likeliest token, and reports log-probabilities at temperature 1.
GREEDY_BELOW = 1e-6
# SGLang reports kept sets only under a top-k, and gives up on one that ties take past 4096.
MAX_KEPT_TOKENS = 2048


class Replay(NamedTuple):
    """What to record, so that the trainer can do as the sampler did."""

    # The ids that top-k, top-p and min-p left to choose from.
    kept_sets: bool = False
    routing: bool = False


NO_REPLAY = Replay()


def replay_for(rollout: Rollout, sampling: Sampling) -> Replay:
    leaves_out_tokens = sampling.top_p < 1 or sampling.min_p > 0 or sampling.top_k is not None
    return Replay(rollout.top_p_replay and leaves_out_tokens, rollout.routing_replay)


def top_k_fault(rollout: Rollout, sampling: Sampling) -> str | None:
    """Why tokens that are sampled in this way could not be replayed, if they could not."""
    if rollout.top_p_replay and (sampling.top_k or 0) > MAX_KEPT_TOKENS:
        return (
            f"top_k is {sampling.top_k}, but at most {MAX_KEPT_TOKENS} kept tokens can be recorded for "
            "the trainer. Lower it, or set rollout.top_p_replay: false."
        )
    return None


class Generation(NamedTuple):
    """One request to an engine: to go on from `tokens`."""

    tokens: list[int]
    sampling: Sampling
    seed: int = 0
    replay: Replay = NO_REPLAY
    # Whether each token is wanted as soon as it is sampled.
    streaming: bool = False

    @property
    def is_greedy(self) -> bool:
        return self.sampling.temperature < GREEDY_BELOW or self.sampling.top_k == 1

    @property
    def temperature(self) -> float:
        """That of its log-probabilities. A greedy choice has none of its own, so it is 1."""
        return 1.0 if self.is_greedy else self.sampling.temperature

    @property
    def top_k(self) -> int | None:
        """The most tokens that it chooses among."""
        if self.is_greedy:
            return 1
        return self.sampling.top_k or (MAX_KEPT_TOKENS if self.replay.kept_sets else None)


class Token(NamedTuple):
    """A sampled token, and the version of the weights that sampled it."""

    id: int
    # After temperature. It is normalised over `kept` if that is given, and else over all ids.
    logprob: float
    version: int
    kept: np.ndarray | None = None


class Chunk(NamedTuple):
    """The next tokens of a generation."""

    tokens: list[Token]
    # In the last chunk: the experts of the whole sequence, under the newest weights that saw it.
    routed_experts: np.ndarray | None = None
    # In the last chunk, from an engine that until then knew only how old tokens might be.
    earlier_versions: Sequence[int] = ()
    # In the last chunk: whether the last token completed a stop string.
    at_stop_string: bool = False
