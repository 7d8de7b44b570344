"""A control task's group: a stretch of steps from several copies of an environment."""

from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

# A number is wild at this many times the usual size.
# A sparse reward can be a million times its mean, and still be meant.
OUTLIER_FACTOR = 1e8


class PackedTrajectories(msgspec.Struct, frozen=True, kw_only=True):
    """What one module did. A trail is one agent's consecutive steps within an episode.

    They lie end to end. Unless stated, shapes begin [steps].
    """

    # [trails]. One that is not terminated was truncated, or cut by the fragment's end.
    lengths: np.ndarray
    terminated: np.ndarray
    # The vector and each image, [steps + trails]: after each trail, the one that it led to.
    observations: list[np.ndarray]
    actions: np.ndarray
    logprobs: np.ndarray
    rewards: np.ndarray
    # The discounted sum of the episode's rewards so far, by whose deviation rewards are scaled.
    discounted: np.ndarray
    # By trail, the version that chose its first move, where an earlier fragment left that open.
    carried: dict[int, int] = {}


class Episode(msgspec.Struct, frozen=True, array_like=True):
    # The mean return of the agents whose modules are trained.
    reward: float
    # The mean return of each module's agents, if it had any.
    by_module: dict[str, float]


class Fragment(msgspec.Struct, frozen=True, kw_only=True):
    task: int
    version: int
    env_steps: int
    # By module. One that is frozen or took no step is left out.
    trajectories: dict[str, PackedTrajectories] = msgspec.field(name="trails")
    # Those that ended here, whole, in the order in which they ended.
    episodes: list[Episode]


def without_actions_before(version: int, fragment: Fragment) -> Fragment:
    """Admission bounds a fragment's age, but a carried move may be older than its fragment."""
    trajectories = {
        name: _without_first_moves(each, version) for name, each in fragment.trajectories.items()
    }
    return replace(
        fragment,
        trajectories={name: each for name, each in trajectories.items() if each.lengths.size},
    )


def _without_first_moves(trajectories: PackedTrajectories, oldest: int) -> PackedTrajectories:
    stale = np.array([n for n, version in trajectories.carried.items() if version < oldest], int)
    if not stale.size:
        return trajectories
    steps = (trajectories.lengths.cumsum() - trajectories.lengths)[stale]
    lengths = trajectories.lengths - np.isin(np.arange(len(trajectories.lengths)), stale)
    # A trail with no step left loses its closing observation too.
    rows = np.append(steps + stale, (steps + stale + 1)[lengths[stale] == 0])
    return PackedTrajectories(
        lengths=lengths[lengths > 0],
        terminated=trajectories.terminated[lengths > 0],
        observations=[np.delete(each, rows, axis=0) for each in trajectories.observations],
        actions=np.delete(trajectories.actions, steps, axis=0),
        logprobs=np.delete(trajectories.logprobs, steps),
        rewards=np.delete(trajectories.rewards, steps),
        discounted=np.delete(trajectories.discounted, steps),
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
