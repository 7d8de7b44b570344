"""Fragments, which are a control job's groups, and how they are encoded."""

from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from hpc_rl.stats import Mean, Stats

# A number is an outlier at this many times the usual size. The factor is so large because a
# legitimate sparse reward can be a million times its mean.
OUTLIER_FACTOR = 1e8


class PackedTrajectories(msgspec.Struct, frozen=True, kw_only=True):
    """One module's trajectories, end to end. Unless stated, shapes begin with [steps].

    A trajectory is one agent's consecutive steps within an episode.
    """

    # [trajectories]. One that is not terminated was truncated, or cut by the fragment's end.
    lengths: np.ndarray
    terminated: np.ndarray
    # The vector and each image, [steps + trajectories]: each ends with the observation it led to.
    observations: list[np.ndarray]
    actions: np.ndarray
    logprobs: np.ndarray
    rewards: np.ndarray
    # The discounted sum of the episode's rewards so far, by whose deviation rewards are scaled.
    discounted: np.ndarray
    # By trajectory, the version that chose its first action, if that was in an earlier fragment.
    carried: dict[int, int] = {}


class Episode(msgspec.Struct, frozen=True, array_like=True):
    """The returns of one finished episode."""

    # The mean return of the agents whose modules are trained.
    reward: float
    # The mean return of each module's agents, if it had any.
    by_module: dict[str, float]
    # The share of the agents that succeeded, among those whose last `info` had `is_success`.
    success: float | None = None

    def success_stats(self) -> Stats:
        return {} if self.success is None else {"is_success": Mean(self.success)}


class Fragment(msgspec.Struct, frozen=True, kw_only=True):
    """A stretch of steps from several copies of an environment."""

    task: int
    version: int
    env_steps: int
    # By module. One that is frozen or took no step is left out.
    trajectories: dict[str, PackedTrajectories] = msgspec.field(name="trails")
    # The episodes that ended in this fragment, in the order in which they ended.
    episodes: list[Episode]


def without_actions_before(version: int, fragment: Fragment) -> Fragment:
    """Admission bounds a fragment's age, but a carried action may be older than its fragment."""
    kept = {name: _without_stale(each, version) for name, each in fragment.trajectories.items()}
    return replace(fragment, trajectories={name: t for name, t in kept.items() if t.lengths.size})


def _without_stale(packed: PackedTrajectories, oldest: int) -> PackedTrajectories:
    stale = np.array([n for n, version in packed.carried.items() if version < oldest], int)
    if not stale.size:
        return packed
    steps = (packed.lengths.cumsum() - packed.lengths)[stale]
    lengths = packed.lengths - np.isin(np.arange(len(packed.lengths)), stale)
    # A trajectory with no step left loses its last observation too.
    rows = np.append(steps + stale, (steps + stale + 1)[lengths[stale] == 0])
    return PackedTrajectories(
        lengths=lengths[lengths > 0],
        terminated=packed.terminated[lengths > 0],
        observations=[np.delete(each, rows, axis=0) for each in packed.observations],
        actions=np.delete(packed.actions, steps, axis=0),
        logprobs=np.delete(packed.logprobs, steps),
        rewards=np.delete(packed.rewards, steps),
        discounted=np.delete(packed.discounted, steps),
    )


def encode_fragment(fragment: Fragment) -> bytes:
    return msgspec.msgpack.encode(fragment, enc_hook=_pack_array)


def decode_fragment(data: bytes) -> Fragment:
    return msgspec.msgpack.decode(data, type=Fragment, dec_hook=_unpack_array)


def _pack_array(array: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _unpack_array(_: type, packed: Any) -> np.ndarray:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape)
