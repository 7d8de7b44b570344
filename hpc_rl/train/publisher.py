"""The trainer's end of a weight update. A courier's thread does all that can overlap a step."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from hpc_rl.rollout.link import Link
from hpc_rl.rollout.requests import Commission, Delivered, Offer, Undelivered
from hpc_rl.rollout.runner import describe
from hpc_rl.rollout.wire import Disconnected
from hpc_rl.rundir.records import Form, Probe
from hpc_rl.spec.job import Job
from hpc_rl.train.learner import Learner
from hpc_rl.train.ranks import Ranks
from hpc_rl.weights.buckets import gathered, plan
from hpc_rl.weights.export import Export
from hpc_rl.weights.sender import Sender
from hpc_rl.weights.writer import Sent, Writer

Errand = Callable[[], Sent]


class Publisher:
    """`first_step` is the journal's last: a replay publishes nothing before it."""

    def __init__(
        self, root: Path, job: Job, learner: Learner, ranks: Ranks, link: Link, first_step: int
    ) -> None:
        self._root = root
        self._job = job
        self._learner = learner
        self._ranks = ranks
        self._link = link
        self._first_step = first_step
        self._courier = ThreadPoolExecutor(1, thread_name_prefix="courier")
        self._prober = ThreadPoolExecutor(1, thread_name_prefix="probe")
        self._couriers_link: Link | None = None
        self._delivery: Future[None] | None = None
        self._whole = learner.objective.export()
        self._form: Form = "whole" if job.weights.via == "disk" else job.weights.via
        self._writer = self._sender = None
        if adapter := learner.objective.export_adapter():
            self._form, self._writer = "adapter", self._writer_of(adapter)
        elif self._form != "broadcast":
            self._writer = self._writer_of(self._whole)
        else:
            self._buckets = plan(self._whole, job.weights.bucket_size)
            if ranks.rank == 0:
                self._sender = Sender(job, root, ranks.device, self._courier)
                # Where the weights are whole in host memory, a copy is the quickest way out.
                copies = ranks.device.type == "cpu" and job.trainer.zero < 3
                self._sender.lay_out(self._buckets, keep_copies=copies)

    def publish(self, *, again: bool = False) -> None:
        """A collective. `again` says that the weights have not changed since the last call."""
        if self._learner.step < self._first_step:
            return
        self._wait()
        venue = self._sender.venue() if self._sender else None
        offer = Offer(self._learner.step, self._form, again, self._ranks.size, venue)
        commission = self._link.ask(offer, Commission)
        errand = (
            self._send(commission) if commission.form == "broadcast" else self._take(commission)
        )
        sent = self._courier.submit(errand) if errand else None
        prober = (lambda: None) if again else self._learner.objective.prober()
        if sent:
            # The controller takes rank 0's.
            probe = self._learner.reader = (
                self._prober.submit(prober) if self._ranks.rank == 0 else None
            )
            self._delivery = self._courier.submit(self._deliver, sent, probe)

    def close(self) -> None:
        self._courier.submit(self._hang_up)
        self._courier.shutdown()
        self._prober.shutdown()

    def _wait(self) -> None:
        if self._delivery:
            self._delivery.result()

    def _writer_of(self, export: Export, *, lasting: bool = True) -> Writer:
        ranks, size = self._ranks, self._job.weights.bucket_size
        # torch never gives pinned memory back.
        pinned = lasting and ranks.device.type == "cuda"
        return Writer(export, size, ranks.rank, ranks.size, pinned=pinned)

    def _take(self, commission: Commission) -> Errand:
        is_usual = commission.form == self._form or self._form == "delta"
        writer = (self._writer if is_usual else None) or self._writer_of(self._whole, lasting=False)
        writer.take(as_delta=commission.form == "delta")
        return partial(writer.write, self._root / commission.folder)

    def _send(self, commission: Commission) -> Errand | None:
        if self._sender:
            return self._sender.send(commission.meeting)
        for bucket in self._buckets:
            bucket.visit(gathered, None)
        return None

    def _deliver(self, sent: Future[Sent], probe: Future[Probe | None] | None) -> None:
        """A failure goes to the controller too: the trainer may be waiting for a batch."""
        news: Delivered | Undelivered
        try:
            news = Delivered(*sent.result(), probe.result() if probe else None)
        except Exception as error:
            news = Undelivered(describe(error))
        self._couriers_link = self._couriers_link or self._link.sibling()
        self._couriers_link.tell(news)

    def _hang_up(self) -> None:
        if self._sender:
            self._sender.close()
        if self._couriers_link:
            with suppress(Disconnected):
                self._couriers_link.close()
