"""Which replicas are in a broadcast's group, and when broadcasts give way to the disk."""

import secrets
from collections.abc import Callable

from hpc_rl.rollout.controller.replica_pool import Replica, ReplicaPool
from hpc_rl.rollout.protocol.messages import ReceiveBroadcast
from hpc_rl.rundir.journal.records import Weights
from hpc_rl.weights.broadcast.group_spec import GroupSpec, StoreAddress

_MAX_VERSIONS_ON_DISK = 64


class Broadcasts:
    """Forms the groups for broadcasts. A group is kept for as long as its members stay the same."""

    def __init__(self, pool: ReplicaPool, event: Callable[..., None], ranks_each: int) -> None:
        self._pool = pool
        self._event = event
        self._ranks_each = ranks_each
        # The last broadcast's name, its group, and who was in that.
        self._name = ""
        self._group: GroupSpec | None = None
        self._membership: object = None
        # How many of the broadcasts before the last one failed in a row.
        self._earlier_failures = 0
        # The disk is used up to this version, because of this many failures.
        self._avoided_until = self._avoided_after = 0

    def have_ended(self) -> bool:
        """Whether all members have answered. One that has not is left out of the next."""
        loading = (replica.loading for replica in self._pool.replicas.values())
        return not any(weights and weights.form == "broadcast" for weights in loading)

    def should_use_disk(self, version: int) -> bool:
        """One unreachable member fails every broadcast. The disk then keeps the run going."""
        failures = self._failures()
        if failures > 1 and failures != self._avoided_after:
            self._avoided_until = version + min(2**failures, _MAX_VERSIONS_ON_DISK)
            self._event("broadcast_avoided", failures=failures, until=self._avoided_until)
        self._avoided_after = failures
        return version < self._avoided_until

    def begin(
        self, members: list[Replica], weights: Weights, store: StoreAddress
    ) -> GroupSpec | None:
        """Tell the members to receive. Returns their group, unless there are none."""
        if not members:
            return None
        members = sorted(members, key=lambda replica: replica.index)
        membership = store.port, [(replica.index, replica.boot) for replica in members]
        self._earlier_failures, group = self._failures(), self._group
        if not group or membership != self._membership or self._earlier_failures:
            on_gpus = {store.device, *(replica.device for replica in members)} == {"cuda"}
            size = 1 + len(members) * self._ranks_each
            group = GroupSpec(f"hpc-rl-{secrets.token_hex(8)}", "nccl" if on_gpus else "gloo", size)
        self._name, self._group, self._membership = weights.folder, group, membership
        commands = {
            replica: ReceiveBroadcast(weights, replica.boot, store, group, 1 + n * self._ranks_each)
            for n, replica in enumerate(members)
        }
        self._pool.begin_broadcast(commands)
        return group

    def _failures(self) -> int:
        """How many in a row have failed, up to the last."""
        return self._earlier_failures + 1 if self._name in self._pool.damaged else 0
