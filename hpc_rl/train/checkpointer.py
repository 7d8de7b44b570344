"""The trainer's end of a checkpoint. Every method but `wait` and `close` is a collective."""

import time
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.rollout.protocol.client import ControllerClient
from hpc_rl.rollout.protocol.requests import Restored, ShareSaved
from hpc_rl.rundir.checkpoints import draft_name, find_damage, write_rank_manifest
from hpc_rl.rundir.journal.records import Checkpointed
from hpc_rl.train.background_sender import BackgroundSender
from hpc_rl.train.learner import Learner
from hpc_rl.train.ranks import Ranks


class Checkpointer:
    def __init__(self, root: Path, link: ControllerClient, ranks: Ranks) -> None:
        self._root = root
        self._link = link
        self._ranks = ranks
        self._courier = BackgroundSender(link, "A checkpoint could not be saved")

    def checkpoint(self, learner: Learner, name: str) -> Path:
        """Returns once the files are written. They are synced and sealed beside the next step."""
        self.wait()
        began, step, ranks = time.perf_counter(), learner.step, self._ranks
        files = learner.save(draft := self._root / draft_name(name))

        def seal() -> ShareSaved:
            write_rank_manifest(draft, files, ranks.rank, ranks.size)
            return ShareSaved(Checkpointed(step, name, time.perf_counter() - began), ranks.size)

        self._courier.send(seal)
        return self._root / name

    def wait(self) -> None:
        """Until the last checkpoint counts."""
        self._courier.wait()

    def close(self) -> None:
        self._courier.close()

    def restore(self, learner: Learner, checkpoints: list[Checkpointed]) -> Path | None:
        """Load the newest whole checkpoint, if there is one."""
        damaged: dict[str, str] = {}
        whole = None
        for checkpoint in reversed(checkpoints):
            if not (fault := self._damage(self._root / checkpoint.folder)):
                whole = checkpoint
                learner.load(self._root / whole.folder)
                break
            damaged[checkpoint.folder] = fault
        self._link.tell(Restored(whole, damaged))
        return self._root / whole.folder if whole else None

    def write(self, learner: Learner, folder: Path) -> None:
        write_rank_manifest(folder, learner.save(folder), self._ranks.rank, self._ranks.size)
        self._ranks.barrier()

    def read(self, learner: Learner, folder: Path) -> None:
        if fault := self._damage(folder):
            raise BadInput(f"{folder} is not a whole checkpoint: {fault}.")
        learner.load(folder)

    def _damage(self, folder: Path) -> str:
        mine = find_damage(folder, self._ranks.rank, self._ranks.size) or ""
        return max(self._ranks.gather(mine, str))
