"""A rank's share of each batch. The next one is fetched while this one is trained."""

import threading
from contextlib import closing, suppress

from hpc_rl.rollout.protocol import wire
from hpc_rl.rollout.protocol.client import BatchShare, ControllerClient
from hpc_rl.rollout.protocol.requests import GetBatch, PrefetchBatch, WaitResult
from hpc_rl.train.ranks import Ranks


class Batches:
    """What is fetched ahead is only a copy: the controller still decides each batch in its turn."""

    def __init__(self, controller: ControllerClient, ranks: Ranks, prefetch: bool) -> None:
        self._controller = controller
        self._ranks = ranks
        self._prefetch = prefetch
        self._ahead = BatchShare([], [])
        self._fetching: threading.Thread | None = None

    def get(self, step: int, timeout: float | None) -> list[bytes] | WaitResult:
        """This rank's groups, or else whatever ended the wait."""
        if self._fetching:
            self._fetching.join()
        request = GetBatch(step, timeout, self._ranks.rank, self._ranks.size, self._ahead.extents)
        share = self._controller.get_batch(request)
        if isinstance(share, WaitResult):
            return share
        groups = self._ahead.groups if share.extents == self._ahead.extents else share.groups
        self._ahead = BatchShare([], [])
        if self._prefetch:
            # A daemon, since it may wait for the end of a step that has failed.
            self._fetching = threading.Thread(target=self._fetch, args=[step + 1], daemon=True)
            self._fetching.start()
        return groups

    def _fetch(self, step: int) -> None:
        # The main thread's next request reports a controller that has gone.
        with suppress(wire.Disconnected), closing(self._controller.connect_again()) as controller:
            share = controller.get_batch(PrefetchBatch(step, self._ranks.rank, self._ranks.size))
            assert isinstance(share, BatchShare)
            self._ahead = share
