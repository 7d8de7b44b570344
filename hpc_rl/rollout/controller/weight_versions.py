"""The controller's part in a publication, from the trainer's offer to its last rank's delivery."""

import asyncio
import math
from dataclasses import dataclass, field
from functools import partial

from hpc_rl.errors import RunError
from hpc_rl.rollout.controller.broadcasts import Broadcasts
from hpc_rl.rollout.controller.replica_pool import same_weights
from hpc_rl.rollout.controller.training.recorder import Controller
from hpc_rl.rollout.protocol import requests
from hpc_rl.rundir.journal.records import Form, Weights
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.weights.disk import version_folders

# A new node reads a whole version and every delta since. Past this many, or once they are as
# large as it is, the newest version is written whole as well, and the older files can go.
_LONGEST_CHAIN = 64
# In versions.
_LONGEST_AVOIDANCE = 64


@dataclass
class _UnderWay:
    offer: requests.BeginPublish
    folder: str
    form: Form
    parts: list[requests.SharePublished] = field(default_factory=list)


class WeightVersions:
    def __init__(self, controller: Controller, job: Job) -> None:
        self.under_way: _UnderWay | None = None
        # Written or broadcast since somebody last reset it.
        self.bytes_moved = 0
        self._controller = controller
        self._dispatcher = controller.dispatcher
        self._timeout = job.weights.timeout
        self._broadcasts = Broadcasts(self._dispatcher, parse_backend(job.rollout.backend).tp)
        self._serial = 0
        self._whole_wanted = False
        # After how many failed broadcasts none is tried, and until which version.
        self._avoidance = 0, 0
        # The sizes of the last whole version and of the deltas since.
        self._chain: list[int] = []
        self._clearing: asyncio.Task[None] | None = None

    @property
    def is_owed(self) -> bool:
        """Whether the newest weights must be published once more."""
        return not self.under_way and bool(self._needs_whole() or self._dispatcher.left_behind())

    def want_whole(self) -> None:
        self._whole_wanted = True

    async def finish(self) -> None:
        await self._controller.wait_until(lambda: not self.under_way, None)

    async def commission(self, offer: requests.BeginPublish) -> requests.PublishTarget:
        controller, dispatcher = self._controller, self._dispatcher
        await self.finish()
        self._serial += 1
        folder = version_folders.folder_name(
            offer.version, controller.journal.incarnation, self._serial
        )
        form, group_spec = offer.form, None
        lacks_base = form == "delta" and (not dispatcher.serving or self._is_damaged())
        if lacks_base or (offer.again and self._needs_whole()):
            form = "whole"
        if form == "broadcast":
            await controller.wait_until(lambda: self._broadcasts.settled, self._timeout)
            form = "whole" if self._avoids_broadcast(offer.version) else form
        if form == "broadcast":
            assert offer.store_address
            members = dispatcher.left_behind() if offer.again else dispatcher.listeners()
            weights = Weights(offer.version, "", folder, form)
            group_spec = self._broadcasts.call(members, weights, offer.store_address)
        else:
            controller.with_next_commit(partial(controller.archive.begin_version, folder))
        self._clearing = asyncio.create_task(self._clear_spent())
        self.under_way, self._whole_wanted = _UnderWay(offer, folder, form), False
        return requests.PublishTarget(folder, form, group_spec)

    async def take(self, part: requests.SharePublished) -> None:
        work = self.under_way
        assert work and self._clearing
        if part.probe and not all(map(math.isfinite, part.probe.logprobs)):
            cause = (
                f"Training diverged at step {work.offer.version}. Lower trainer.lr."
                if work.offer.version
                else "The starting model has weights that are NaN or infinite. Use another copy."
            )
            raise RunError(f"The model's output is not finite. {cause}")
        work.parts.append(part)
        if len(work.parts) == (1 if work.form == "broadcast" else work.offer.ranks):
            is_first, clearing = not self._dispatcher.serving, self._clearing
            self._publish(await self._sealed(work), work.offer.again)
            await clearing
            if is_first:
                # What earlier incarnations left, since this one may never publish again.
                await self._clear_spent()

    async def _sealed(self, work: _UnderWay) -> Weights:
        last, form, anchor = self._dispatcher.serving, work.form, ""
        files = {name: each for part in work.parts for name, each in part.checksums.items()}
        deltas = [name for part in work.parts for name in part.deltas]
        manifest, size = (
            version_folders.Manifest(files=files),
            sum(part.size for part in work.parts),
        )
        self.bytes_moved += size
        if deltas:
            assert last
            anchor, self._chain = last.anchor or last.folder, [*self._chain, size]
            manifest = version_folders.Manifest(
                files=files, deltas=deltas, base_folder=last.folder, base_seal=last.seal
            )
        else:
            form, self._chain = "whole" if form == "delta" else form, [size]
        if form != "broadcast":
            await asyncio.to_thread(self._controller.archive.seal_version, work.folder, manifest)
        seal = version_folders.seal_of(files)
        probe = next((part.probe for part in work.parts if part.probe), None)
        if last and work.offer.again:
            return Weights(last.version, last.checksum, work.folder, form, seal, anchor, last.probe)
        return Weights(work.offer.version, seal, work.folder, form, seal, anchor, probe)

    def _publish(self, weights: Weights, again: bool) -> None:
        controller, dispatcher = self._controller, self._dispatcher
        if not again and (earlier := controller.ledger.weights.get(weights.version)):
            controller.event(
                "republished", version=weights.version, identical=same_weights(earlier, weights)
            )
        dispatcher.publish(weights)
        self.under_way = None
        controller.stir()

    async def _clear_spent(self) -> None:
        """Just as the next version is written, which so gets the pages and blocks that they had.

        On a virtual machine that hands free memory back, fresh pages take six times as long.
        """
        controller, dispatcher = self._controller, self._dispatcher
        if not (newest := dispatcher.serving):
            return
        in_use = [
            *(replica.loading for replica in dispatcher.replicas.values() if replica.loading),
            *(evaluation.weights for evaluation in controller.ledger.evaluations.values()),
        ]
        # An evaluation's weights may go only once its result is on the disk.
        await controller.commit()
        archive = controller.archive
        await asyncio.to_thread(lambda: archive.delete(archive.spent_weights(newest, in_use)))

    def _avoids_broadcast(self, version: int) -> bool:
        """One member that can't be reached fails them all. The disk then keeps the run going."""
        failures, (judged, until) = self._broadcasts.failures, self._avoidance
        if failures > 1 and failures != judged:
            until = version + min(2**failures, _LONGEST_AVOIDANCE)
            self._controller.event("broadcast_avoided", failures=failures, until=until)
        self._avoidance = failures, until
        return version < until

    def _is_damaged(self) -> bool:
        """Of the newest weights' folders: an evaluation may have one of its own."""
        serving = self._dispatcher.serving
        judged = (each.weights for each in self._controller.ledger.evaluations.values())
        copies = [each for each in (serving, *judged) if each and same_weights(each, serving)]
        return any(c.form != "broadcast" and c.folder in self._dispatcher.damaged for c in copies)

    def _needs_whole(self) -> bool:
        whole, *deltas = self._chain or [1]
        too_long = len(deltas) >= _LONGEST_CHAIN or sum(deltas) > whole
        return self._whole_wanted or too_long or self._is_damaged()
