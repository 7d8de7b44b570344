"""Who is in a broadcast. The group is kept for as long as its members are the same."""

import secrets
from typing import Any

from hpc_rl.rollout.controller.replica_pool import Replica, ReplicaPool
from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.journal.records import Weights
from hpc_rl.weights.broadcast.group_spec import GroupSpec, StoreAddress


class Broadcasts:
    def __init__(self, roster: ReplicaPool[Any], ranks_each: int) -> None:
        self._roster = roster
        self._ranks_each = ranks_each
        # Of the broadcasts before the last, how many in a row failed.
        self._failures = 0
        self._last: tuple[object, str, GroupSpec] | None = None

    @property
    def settled(self) -> bool:
        """Whether all have done with the last one. Any that hasn't is left out of the next."""
        loading = (replica.loading for replica in self._roster.replicas.values())
        return not any(weights and weights.form == "broadcast" for weights in loading)

    @property
    def failures(self) -> int:
        """How many in a row have failed, up to the last."""
        return self._failures + 1 if self._last and self._last[1] in self._roster.damaged else 0

    def call(
        self, members: list[Replica], weights: Weights, store_address: StoreAddress
    ) -> GroupSpec | None:
        if not members:
            return None
        members = sorted(members, key=lambda replica: replica.index)
        company = store_address.port, [(replica.index, replica.boot) for replica in members]
        self._failures = self.failures
        if self._last and self._last[0] == company and not self._failures:
            group_spec = self._last[2]
        else:
            on_gpus = {store_address.device, *(replica.device for replica in members)} == {"cuda"}
            size = 1 + len(members) * self._ranks_each
            group_spec = GroupSpec(
                f"hpc-rl-{secrets.token_hex(8)}", "nccl" if on_gpus else "gloo", size
            )
        self._last, self._roster.broadcasting = (company, weights.folder, group_spec), True
        for number, replica in enumerate(members):
            rank = 1 + number * self._ranks_each
            order = messages.ReceiveBroadcast(
                weights, replica.boot, store_address, group_spec, rank
            )
            self._roster.order(replica, order)
        return group_spec
