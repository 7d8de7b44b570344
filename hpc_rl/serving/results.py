"""Finished tasks, and the place where they wait for the script that asked for them."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from hpc_rl.lm.sample import Sample, decode_group
from hpc_rl.rollout.backlog import Ticket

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


def result_of(ticket: Ticket) -> Result | None:
    data = ticket.outcome.result()
    return None if data is None else Result(decode_group(data))


class Inbox:
    """Any thread may use it."""

    def __init__(self, progress: Callable[[], str]) -> None:
        # Tasks that were asked for and have not been taken, finished or not.
        self.outstanding = 0
        self._progress = progress
        self._finished: deque[Ticket] = deque()
        self._changed = threading.Condition()

    def expect(self, ticket: Ticket) -> None:
        def arrive(_: object) -> None:
            with self._changed:
                self._finished.append(ticket)
                self._changed.notify_all()

        with self._changed:
            self.outstanding += 1
        ticket.outcome.add_done_callback(arrive)

    def take(self, count: int, timeout: float | None) -> list[Ticket]:
        """The first to have finished. Where it raises, it takes only the task that is to blame."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            with self._changed:
                patience = max(0, min(_PROGRESS_SECONDS, deadline - time.monotonic()))
                if self._changed.wait_for(lambda: self._is_ready(count), patience):
                    return self._take(count)
                arrived = len(self._finished)
            standing = f"{arrived} of {count} results have arrived ({self._progress()})."
            if time.monotonic() >= deadline:
                raise TimeoutError(standing)
            log.info("%s", standing)

    def _is_ready(self, count: int) -> bool:
        return len(self._finished) >= count or any(t.outcome.exception() for t in self._finished)

    def _take(self, count: int) -> list[Ticket]:
        for ticket in self._finished:
            if error := ticket.outcome.exception():
                self._finished.remove(ticket)
                self.outstanding -= 1
                raise error
        self.outstanding -= count
        return [self._finished.popleft() for _ in range(count)]
