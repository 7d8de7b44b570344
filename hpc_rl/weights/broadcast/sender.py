"""The sending end of a broadcast. One bucket is gathered while another is on its way."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor, Future
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash
from torch import Tensor

from hpc_rl.fs.atomic import write_atomic
from hpc_rl.host import addresses
from hpc_rl.spec.job import Job
from hpc_rl.weights.broadcast.group_spec import (
    BroadcastFailed,
    GroupSpec,
    StoreAddress,
    interface_for,
)
from hpc_rl.weights.broadcast.process_group import BroadcastGroup, c10d, digest
from hpc_rl.weights.buckets import Bucket, PublishedFiles

log = logging.getLogger(__name__)


class Sender:
    """Broadcasts buckets on `thread`. `root` is the run's folder of versions."""

    def __init__(self, job: Job, root: Path, device: torch.device, thread: Executor) -> None:
        self._job = job
        self._root = root
        self._device = device
        self._thread = thread
        self._store: Any = None
        self._group: BroadcastGroup | None = None
        self._layout = ""
        self._buckets: list[Bucket] = []
        self._copies: dict[Bucket, Tensor] = {}

    def set_buckets(self, buckets: list[Bucket], *, keep_copies: bool) -> None:
        """With copies, the caller need not wait for any bucket to be sent."""
        text = msgspec.json.encode([bucket.entries for bucket in buckets])
        self._buckets, self._layout = buckets, f"layout-{xxhash.xxh3_64_hexdigest(text)}.json"
        write_atomic(self._root / self._layout, text)
        self._copies = {bucket: self._allocate(bucket) for bucket in buckets if keep_copies}

    def store_address(self) -> StoreAddress:
        """Call it, and `send`, only when the last broadcast has ended."""
        if not self._store:
            listener = addresses.listener(loopback=self._job.cluster.executor == "local")
            self._store = c10d.TCPStore(
                addresses.LOOPBACK,
                listener.getsockname()[1],
                is_master=True,
                timeout=timedelta(seconds=self._job.weights.timeout),
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        return StoreAddress(self._store.port, self._device.type, self._layout)

    def send(self, group_spec: GroupSpec | None) -> Callable[[], PublishedFiles]:
        """Returns when the weights may change again. The result waits for the rest.

        A failure is the receivers' to report: they know best who has everything.
        """
        steps: list[Future[Any]] = [self._thread.submit(self._join_group, group_spec)]
        for bucket in self._buckets:
            payload = self._copies.get(bucket)
            if payload is None:
                if len(steps) > 2:
                    steps[-2].result()
                payload = self._allocate(bucket)
            bucket.fill(payload)
            if payload.is_cuda:
                torch.cuda.current_stream(self._device).synchronize()
            steps.append(self._thread.submit(self._send_bucket, payload, group_spec))

        def outcome() -> PublishedFiles:
            _, *digests = (step.result() for step in steps)
            size = sum(bucket.size for bucket in self._buckets) if group_spec else 0
            return PublishedFiles(
                {str(number): each for number, each in enumerate(digests)}, [], size
            )

        return outcome

    def close(self) -> None:
        """Closing the store also frees those who still wait there for the others."""
        if self._group:
            self._group.close()
        self._group = self._store = None

    def _allocate(self, bucket: Bucket) -> Tensor:
        return torch.empty(bucket.size, dtype=torch.uint8, device=self._device)

    def _join_group(self, group_spec: GroupSpec | None) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        if not group_spec or (self._group and self._group.group_spec == group_spec):
            return
        if self._group:
            self._group.close()
        try:
            timeout, interface = self._job.weights.timeout, interface_for(self._job.cluster)
            self._group = BroadcastGroup(self._store, group_spec, 0, timeout, interface)
        except BroadcastFailed as error:
            self._abort(error)

    def _send_bucket(self, payload: Tensor, group_spec: GroupSpec | None) -> str:
        if group_spec and self._group:
            try:
                self._group.broadcast(payload.to(self._group.device))
            except BroadcastFailed as error:
                self._abort(error)
        return digest(payload)

    def _abort(self, error: BroadcastFailed) -> None:
        log.warning("A broadcast of weights failed: %s", error)
        self.close()
