"""What a controller does about a replica of another release, as after an upgrade in mid-run."""

from collections import Counter

from hpc_rl.errors import RunError
from hpc_rl.rollout.messages import PROTOCOL, Hello

# A restart that brings the same release again shows that it is installed there.
_MOST_RESTARTS = 3


class Outdated(Exception):
    """This trainer is the older part. It ends as in a crash, and so starts again."""


class Releases:
    """Has the older of two parts restarted, so that it runs what is installed now."""

    def __init__(self) -> None:
        self._restarts: Counter[int] = Counter()

    def must_restart(self, hello: Hello) -> bool:
        """Whether the replica must. Raises Outdated if the trainer must."""
        if hello.protocol > PROTOCOL:
            raise Outdated(
                f"Replica {hello.index} runs a newer hpc-rl than the trainer. "
                "Upgrade the trainer's, then resume the run."
            )
        if hello.protocol == PROTOCOL:
            return False
        self._restarts[hello.index] += 1
        if self._restarts[hello.index] > _MOST_RESTARTS:
            raise RunError(
                f"Replica {hello.index} on {hello.host} still runs an older hpc-rl than the "
                "trainer after restarts. Upgrade the replicas', then resume the run."
            )
        return True
