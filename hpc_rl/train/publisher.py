"""The trainer's side of a weight update. Writing and sending overlap the next step."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from hpc_rl.rollout.protocol.client import BackgroundSender, ControllerClient
from hpc_rl.rollout.protocol.requests import BeginPublish, PublishTarget, SharePublished
from hpc_rl.rundir.journal.records import Form
from hpc_rl.spec.job import Job
from hpc_rl.train.learner import Learner
from hpc_rl.weights.broadcast.sender import Sender
from hpc_rl.weights.buckets import PublishedFiles, plan_buckets
from hpc_rl.weights.disk.writer import Writer
from hpc_rl.weights.export import Export


class Publisher:
    """Publishes the learner's weights, from `first_step` on: a replay publishes nothing before."""

    def __init__(
        self, root: Path, job: Job, learner: Learner, controller: ControllerClient, first_step: int
    ) -> None:
        self._root = root
        self._learner = learner
        self._ranks = ranks = learner.mesh.world
        self._controller = controller
        self._first_step = first_step
        self._bucket_size = job.weights.bucket_size
        self._background = BackgroundSender(controller, "The weights could not be published")
        self._whole = learner.objective.export()
        self._form: Form = "whole" if job.weights.via == "disk" else job.weights.via
        self._writer = self._sender = None
        if adapter := learner.objective.export_adapter():
            self._form, self._writer = "adapter", self._writer_for(adapter, is_usual=True)
        elif self._form != "broadcast":
            self._writer = self._writer_for(self._whole, is_usual=True)
        else:
            self._buckets = plan_buckets(self._whole, self._bucket_size)
            if ranks.rank == 0:
                self._sender = Sender(job, root, ranks.device, self._background.thread)
                # Where the weights are whole in host memory, a copy is the quickest way out.
                in_host = ranks.device.type == "cpu" and not self._whole.sharding.is_divided
                self._sender.set_buckets(self._buckets, keep_copies=in_host)

    def publish(self, *, again: bool = False) -> None:
        """A collective. `again` says that the weights have not changed since the last call.

        The weights may change as soon as it returns.
        """
        if self._learner.step >= self._first_step and self._publish(self._form, again).also_whole:
            self._publish("whole", again=True)

    def close(self) -> None:
        if self._sender:
            self._background.thread.submit(self._sender.close)
        self._background.close()

    def _publish(self, form: Form, again: bool) -> PublishTarget:
        self._background.wait()
        version = self._learner.step
        store = self._sender.store_address() if self._sender else None
        request = BeginPublish(version, form, again, self._ranks.size, store)
        target = self._controller.ask(request, PublishTarget)
        if not target.folder:
            return target
        finish = self._broadcast(target) if target.form == "broadcast" else self._write(target)
        probe = None if again else self._learner.objective.probe()
        if finish:
            self._background.send(lambda: SharePublished(version, *finish(), probe))
        return target

    def _write(self, target: PublishTarget) -> Callable[[], PublishedFiles]:
        is_usual = target.form == self._form or self._form == "delta"
        writer = self._writer if is_usual else None
        writer = writer or self._writer_for(self._whole, is_usual=False)
        writer.copy(as_delta=target.form == "delta")
        return self._background.thread.submit(writer.write, self._root / target.folder).result

    def _broadcast(self, target: PublishTarget) -> Callable[[], PublishedFiles] | None:
        """Rank 0 sends. The others only take part in gathering."""
        if self._sender:
            return self._sender.send(target.group_spec)
        for bucket in self._buckets:
            bucket.visit(None)
        return None

    def _writer_for(self, export: Export, *, is_usual: bool) -> Writer:
        writer = partial(Writer, export, self._bucket_size, self._ranks.rank, self._ranks.size)
        # torch never gives pinned memory back.
        if is_usual and self._ranks.device.type == "cuda":
            return writer(keep="pinned")
        return writer(keep="pageable" if is_usual and self._form == "delta" else None)
