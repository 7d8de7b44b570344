"""A script's results: the queues in which they wait, and the files that other tools read."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import msgspec

from hpc_rl.errors import BadInput
from hpc_rl.fs.atomic import write_atomic
from hpc_rl.fs.lines import encode
from hpc_rl.lm.sample import Sample, decode_group
from hpc_rl.rollout.controller.task_queue import QueuedTask
from hpc_rl.rundir.heartbeat import ReplicaInfo
from hpc_rl.rundir.layout import RunDir

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 30


class Result(list[Sample]):
    """One task's samples: those of all its rollouts, in order."""

    def tensors(self, pad_id: int = 0) -> dict[str, "Tensor"]:
        """Padded on the right. All but `rewards` have shape [samples, longest]."""
        import torch
        from torch.nn.utils.rnn import pad_sequence

        def padded(field: Callable[[Sample], Any], dtype: torch.dtype, filler: int = 0) -> "Tensor":
            rows = map(field, self)
            whole = [
                torch.tensor([filler] * (len(sample.tokens) - len(row)) + row, dtype=dtype)
                for sample, row in zip(self, rows, strict=True)
            ]
            return pad_sequence(whole, batch_first=True, padding_value=filler)

        lengths = torch.tensor([len(sample.tokens) for sample in self])
        temperatures = padded(Sample.aligned_temperatures, torch.float32)
        rewards = [float("nan") if sample.reward is None else sample.reward for sample in self]
        return {
            "input_ids": padded(attrgetter("tokens"), torch.long, pad_id),
            "attention_mask": torch.arange(int(lengths.max())) < lengths[:, None],
            "loss_mask": padded(attrgetter("loss_mask"), torch.bool),
            "logprobs": padded(attrgetter("logprobs"), torch.float32),
            "versions": padded(attrgetter("versions"), torch.long, -1),
            "temperatures": temperatures.masked_fill(temperatures == 0, 1),
            "rewards": torch.tensor(rewards),
        }


def result_of(queued: QueuedTask) -> Result | None:
    data = queued.outcome.result()
    return None if data is None else Result(decode_group(data))


class ResultQueue:
    """Finished tasks that wait for the script. Any thread may use it."""

    def __init__(self, progress: Callable[[], str]) -> None:
        # Tasks that were asked for and have not been taken, finished or not.
        self.outstanding = 0
        self._progress = progress
        self._finished: deque[QueuedTask] = deque()
        self._changed = threading.Condition()

    def expect(self, queued: QueuedTask) -> None:
        def arrive(_: object) -> None:
            with self._changed:
                self._finished.append(queued)
                self._changed.notify_all()

        with self._changed:
            self.outstanding += 1
        queued.outcome.add_done_callback(arrive)

    def take(self, count: int, timeout: float | None) -> list[QueuedTask]:
        """The first to have finished. If a task has failed, it takes that alone and raises."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            with self._changed:
                limit = max(0, min(_PROGRESS_SECONDS, deadline - time.monotonic()))
                if self._changed.wait_for(lambda: self._is_ready(count), limit):
                    return self._take(count)
                arrived = len(self._finished)
            status = f"{arrived} of {count} results have arrived ({self._progress()})."
            if time.monotonic() >= deadline:
                raise TimeoutError(status)
            log.info("%s", status)

    def _is_ready(self, count: int) -> bool:
        return len(self._finished) >= count or any(t.outcome.exception() for t in self._finished)

    def _take(self, count: int) -> list[QueuedTask]:
        for queued in self._finished:
            if error := queued.outcome.exception():
                self._finished.remove(queued)
                self.outstanding -= 1
                raise error
        self.outstanding -= count
        return [self._finished.popleft() for _ in range(count)]


class BatchPrefetcher:
    """Batches from a data loader, with the next ones always under way."""

    def __init__(self, results: ResultQueue, batch_size: int, ahead: int) -> None:
        self.results = results
        self._batch_size = batch_size
        self._ahead = ahead
        self._loader: Iterable[Any] | None = None
        self._items: Iterator[Any] = iter(())
        # Kept across a timeout.
        self._batch: list[Result | None] = []

    def next_batch(
        self,
        loader: Iterable[Any],
        enqueue: Callable[[Any], object],
        count_rejected: bool,
        timeout: float | None,
    ) -> list[Result]:
        if loader is not self._loader:
            self._loader, self._items = loader, _cycled(loader)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            while self.results.outstanding < self._ahead:
                enqueue(next(self._items))
            if len(self._batch) >= self._batch_size:
                batch, self._batch = self._batch, []
                return [result for result in batch if result is not None]
            (queued,) = self.results.take(1, deadline - time.monotonic())
            if (result := result_of(queued)) is not None or count_rejected:
                self._batch.append(result)


def _cycled(loader: Iterable[Any]) -> Iterator[Any]:
    """It may give items or lists of them. It is gone through anew, so that it can shuffle."""
    while True:
        empty = True
        for given in loader:
            is_chat = isinstance(given, list) and all(map(_is_message, given))
            for item in given if isinstance(given, list | tuple) and not is_chat else [given]:
                empty = False
                yield item
        if empty:
            raise BadInput("The data loader gave nothing. Pass one that can be gone through again.")


def _is_message(item: object) -> bool:
    return isinstance(item, dict) and "role" in item


def write_targets(
    run: RunDir, servers: Mapping[ReplicaInfo, str], role: str, provided: bool
) -> None:
    """In the form of Prometheus's file-based discovery."""
    labels = {"role": role, "source": "provided" if provided else "started"}
    targets = [
        {"targets": [address], "labels": labels | {"replica": str(each.index), "host": each.host}}
        for each, address in servers.items()
    ]
    write_atomic(run.targets, msgspec.json.encode(targets), durable=False)


def write_timeline(run: RunDir, ticket: QueuedTask) -> None:
    with run.trace.open("ab") as file:
        file.write(encode([{"task": ticket.task.id, "timeline": ticket.timeline}]))
