"""The trainer's end of a weight update. A courier's thread does all that can overlap a step."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from torch import nn

from hpc_rl.rollout.protocol.client import ControllerClient
from hpc_rl.rollout.protocol.requests import BeginPublish, PublishTarget, SharePublished
from hpc_rl.rundir.journal.records import Form
from hpc_rl.spec.job import Job
from hpc_rl.train.background_sender import BackgroundSender
from hpc_rl.train.learner import Learner
from hpc_rl.train.ranks import Ranks
from hpc_rl.weights.broadcast.sender import Sender
from hpc_rl.weights.buckets import gathered, plan_buckets
from hpc_rl.weights.disk.writer import PublishedFiles, Writer
from hpc_rl.weights.export import Export


class Publisher:
    """`first_step` is the journal's last: a replay publishes nothing before it."""

    def __init__(
        self,
        root: Path,
        job: Job,
        learner: Learner,
        ranks: Ranks,
        link: ControllerClient,
        first_step: int,
    ) -> None:
        self._root = root
        self._job = job
        self._learner = learner
        self._ranks = ranks
        self._link = link
        self._first_step = first_step
        self._courier = BackgroundSender(link, "The weights could not be published")
        self._prober = ThreadPoolExecutor(1, thread_name_prefix="probe")
        self._is_in_host_memory = ranks.device.type == "cpu" and job.trainer.zero < 3
        self._whole = learner.objective.export()
        self._form: Form = "whole" if job.weights.via == "disk" else job.weights.via
        self._writer = self._sender = None
        if adapter := learner.objective.export_adapter():
            self._form, self._writer = "adapter", self._writer_of(adapter)
        elif self._form != "broadcast":
            self._writer = self._writer_of(self._whole)
        else:
            self._buckets = plan_buckets(self._whole, job.weights.bucket_size)
            if ranks.rank == 0:
                self._sender = Sender(job, root, ranks.device, self._courier.thread)
                # Where the weights are whole in host memory, a copy is the quickest way out.
                self._sender.lay_out(self._buckets, keep_copies=self._is_in_host_memory)

    def publish(self, *, again: bool = False) -> None:
        """A collective. `again` says that the weights have not changed since the last call."""
        if self._learner.step < self._first_step:
            return
        self._courier.wait()
        store_address = self._sender.store_address() if self._sender else None
        offer = BeginPublish(self._learner.step, self._form, again, self._ranks.size, store_address)
        commission = self._link.ask(offer, PublishTarget)
        self._learner.readers = []
        sent = self._send(commission) if commission.form == "broadcast" else self._write(commission)
        prober = (lambda: None) if again else self._learner.objective.prober()
        if sent:
            # The controller takes rank 0's.
            probe = self._prober.submit(prober) if self._ranks.rank == 0 else None
            self._learner.readers += [probe] if probe else []
            self._courier.send(
                lambda: SharePublished(*sent.result(), probe.result() if probe else None)
            )

    def close(self) -> None:
        if self._sender:
            self._courier.thread.submit(self._sender.close)
        self._courier.close()
        self._prober.shutdown()

    def _writer_of(self, export: Export, *, lasting: bool = True) -> Writer:
        ranks, size = self._ranks, self._job.weights.bucket_size
        # torch never gives pinned memory back.
        pinned = lasting and ranks.device.type == "cuda"
        # Parameters change only in the optimizer's step, which can wait. Buffers change sooner.
        steady = all(isinstance(s, nn.Parameter) for each in export.pieces for s in each.sources)
        lent = self._is_in_host_memory and steady and self._form != "delta"
        return Writer(export, size, ranks.rank, ranks.size, pinned=pinned, lent=lent)

    def _write(self, commission: PublishTarget) -> Future[PublishedFiles]:
        is_usual = commission.form == self._form or self._form == "delta"
        writer = (self._writer if is_usual else None) or self._writer_of(self._whole, lasting=False)
        writer.take(as_delta=commission.form == "delta")
        sent = self._courier.thread.submit(writer.write, self._root / commission.folder)
        self._learner.readers += [sent] if writer.lent else []
        return sent

    def _send(self, commission: PublishTarget) -> Future[PublishedFiles] | None:
        if self._sender:
            return self._courier.thread.submit(self._sender.send(commission.group_spec))
        for bucket in self._buckets:
            bucket.visit(gathered, None)
        return None
