"""The controller's side of publishing weights: which form, which folder, and when files go."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from hpc_rl.fs.private import PRIVATE_FOLDER
from hpc_rl.rollout.controller.broadcasts import Broadcasts
from hpc_rl.rollout.controller.dispatcher import Dispatcher, Recorder
from hpc_rl.rollout.controller.replica_pool import ReplicaPool, same_weights
from hpc_rl.rollout.protocol.requests import BeginPublish, PublishTarget, SharePublished
from hpc_rl.rundir.journal.records import Form, Weights
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.weights.disk import cleanup
from hpc_rl.weights.disk.kept import has_private_weights
from hpc_rl.weights.disk.version_folders import Manifest, folder_name, seal_of, write_manifest

# A new node reads a whole version and every delta since. Past this many, or once they are as
# large as it is, the newest version is written whole as well, and the older files can go.
_MAX_DELTAS = 64


@dataclass
class _Publication:
    request: BeginPublish
    folder: str
    form: Form
    deleting: "asyncio.Task[None]"
    shares: list[SharePublished] = field(default_factory=list)


class WeightVersions:
    """Publishes one version at a time: `begin` says where and how, and `add_share` completes it."""

    def __init__(
        self, run: RunDir, job: Job, pool: ReplicaPool, dispatcher: Dispatcher, recorder: Recorder
    ) -> None:
        self.broadcasts = Broadcasts(pool, recorder.event, parse_backend(job.rollout.backend).tp)
        self._run = run
        self._pool = pool
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._timeout = job.weights.timeout
        self._mode = PRIVATE_FOLDER if has_private_weights(job) else 0o777
        self._current: _Publication | None = None
        self._serial = self._highest_version = 0
        self._is_whole_wanted = False
        # The sizes of the last whole version and of the deltas since.
        self._chain: list[int] = []
        self._bytes_moved = 0

    @property
    def is_publishing(self) -> bool:
        return self._current is not None

    @property
    def must_republish(self) -> bool:
        """Whether the newest weights have to be published once more."""
        return not self._current and bool(self._needs_whole() or self._pool.missed_broadcast())

    def want_whole(self) -> None:
        self._is_whole_wanted = True

    async def wait_for_publication(self) -> None:
        await self._dispatcher.wait_until(lambda: not self._current)

    async def begin(self, request: BeginPublish) -> PublishTarget:
        await self.wait_for_publication()
        # Folders must sort by age, and a script may number its versions in any order.
        self._highest_version = max(self._highest_version, request.version)
        self._serial += 1
        folder = folder_name(self._highest_version, self._recorder.incarnation, self._serial)
        form, group = await self._choose_form(request), None
        if form == "broadcast":
            assert request.store_address
            pool, weights = self._pool, Weights(request.version, "", folder, form)
            members = pool.missed_broadcast() if request.again else pool.broadcast_members()
            group = self.broadcasts.begin(members, weights, request.store_address)
        else:
            await asyncio.to_thread((self._run.weights / folder).mkdir, self._mode)
        # Deleting now lets the new files reuse the old ones' pages. On a virtual machine that
        # hands free memory back, fresh pages take six times as long.
        deleting = asyncio.create_task(self.delete_unused())
        self._current, self._is_whole_wanted = _Publication(request, folder, form, deleting), False
        return PublishTarget(folder, form, group)

    async def add_share(self, share: SharePublished) -> None:
        """With the last rank's share, the version becomes the newest."""
        current = self._current
        assert current
        current.shares.append(share)
        if len(current.shares) == (1 if current.form == "broadcast" else current.request.ranks):
            is_first = not self._pool.newest
            weights = await self._seal(current)
            self._recorder.record_published(weights, again=current.request.again)
            self._pool.set_newest(weights)
            self.end()
            await current.deleting
            if is_first:
                # What earlier incarnations left, since this one may never publish again.
                await self.delete_unused()

    def end(self) -> None:
        """End the publication, whether or not it has all its shares."""
        self._current = None
        self._pool.end_broadcast()
        self._dispatcher.wake()

    async def delete_unused(self) -> None:
        if newest := self._pool.newest:
            in_use = [each.loading for each in self._pool.replicas.values() if each.loading]
            in_use += self._pool.tasks.weights_in_use()
            # An evaluation's weights may go only once its result is on the disk.
            await self._dispatcher.commit()
            unused = partial(cleanup.unused_versions, self._run, newest, in_use)
            await asyncio.to_thread(
                lambda: cleanup.delete_if_current(unused(), self._recorder.check_current)
            )

    def delete_all(self) -> None:
        cleanup.delete_if_current(cleanup.published(self._run), self._recorder.check_current)

    def take_bytes_moved(self) -> int:
        moved, self._bytes_moved = self._bytes_moved, 0
        return moved

    async def _choose_form(self, request: BeginPublish) -> Form:
        lacks_base = request.form == "delta" and (not self._pool.newest or self._is_damaged())
        if lacks_base or (request.again and self._needs_whole()):
            return "whole"
        if request.form == "broadcast":
            await self._dispatcher.wait_until(self.broadcasts.have_ended, self._timeout)
            if self.broadcasts.should_use_disk(request.version):
                return "whole"
        return request.form

    async def _seal(self, current: _Publication) -> Weights:
        """Write the manifest, and describe the version."""
        shares, form, anchor = current.shares, current.form, ""
        files = {name: each for share in shares for name, each in share.checksums.items()}
        deltas = [name for share in shares for name in share.deltas]
        manifest, size = Manifest(files=files), sum(share.size for share in shares)
        self._bytes_moved += size
        if deltas:
            base = self._pool.newest
            assert base
            anchor, self._chain = base.anchor or base.folder, [*self._chain, size]
            manifest = Manifest(
                files=files, deltas=deltas, base_folder=base.folder, base_seal=base.seal
            )
        else:
            form, self._chain = "whole" if form == "delta" else form, [size]
        if form != "broadcast":
            await asyncio.to_thread(write_manifest, self._run.weights / current.folder, manifest)
        seal, last = seal_of(files), self._pool.newest
        if last and current.request.again:
            return replace(last, folder=current.folder, form=form, seal=seal, anchor=anchor)
        probe = next((share.probe for share in shares if share.probe), None)
        return Weights(current.request.version, seal, current.folder, form, seal, anchor, probe)

    def _is_damaged(self) -> bool:
        """Whether a folder of the newest weights is. An evaluation may have one of its own."""
        pool = self._pool
        copies = (w for w in (pool.newest, *pool.tasks.weights_in_use()) if w)
        return any(
            same_weights(w, pool.newest) and w.form != "broadcast" and w.folder in pool.damaged
            for w in copies
        )

    def _needs_whole(self) -> bool:
        whole, *deltas = self._chain or [1]
        is_too_long = len(deltas) >= _MAX_DELTAS or sum(deltas) > whole
        return self._is_whole_wanted or is_too_long or self._is_damaged()
