"""Where the trainer saves and restores checkpoints. `checkpoint_files.py` writes the tensors."""

import time
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.fs.atomic import listing
from hpc_rl.rollout.protocol.client import BackgroundSender, ControllerClient
from hpc_rl.rollout.protocol.requests import Restored, ShareSaved
from hpc_rl.rundir.checkpoints import draft_name, find_damage, write_rank_manifest
from hpc_rl.rundir.journal.records import Checkpointed
from hpc_rl.train.learner import Learner


class Checkpointer:
    """Saves and loads the learner. Every method but `wait` and `close` is a collective."""

    def __init__(self, root: Path, learner: Learner, controller: ControllerClient) -> None:
        self._root = root
        self._learner = learner
        self._ranks = learner.mesh.world
        self._controller = controller
        self._background = BackgroundSender(controller, "A checkpoint could not be saved")

    def save(self, name: str) -> Path:
        """Returns at once. The files are written and synced during the next step."""
        self.wait()
        began, step, ranks = time.perf_counter(), self._learner.step, self._ranks
        files = self._learner.save(draft := self._root / draft_name(name))

        def sync() -> ShareSaved:
            write_rank_manifest(draft, files.result(), ranks.rank, ranks.size)
            return ShareSaved(Checkpointed(step, name, time.perf_counter() - began), ranks.size)

        self._background.send(sync)
        return self._root / name

    def wait(self) -> None:
        """Block until the controller has committed the last checkpoint."""
        self._background.wait()

    def close(self) -> None:
        self._background.close()

    def restore(self, checkpoints: list[Checkpointed]) -> Path | None:
        """Load the newest whole checkpoint, if there is one."""
        damaged: dict[str, str] = {}
        whole = None
        for checkpoint in reversed(checkpoints):
            if not (damage := self._find_damage(self._root / checkpoint.folder)):
                whole = checkpoint
                self._learner.load(self._root / whole.folder)
                break
            damaged[checkpoint.folder] = damage
        self._controller.tell(Restored(whole, damaged))
        return self._root / whole.folder if whole else None

    def save_to(self, folder: Path) -> None:
        """Write a checkpoint to a folder of the user's."""
        if folder.is_file() or listing(folder):
            raise BadInput(f"{folder} is in the way, and is never overwritten. Name a new folder.")
        # Or a slow rank would find the files of a quick one in the way.
        self._ranks.barrier()
        folder.mkdir(parents=True, exist_ok=True)
        files = self._learner.save(folder).result()
        write_rank_manifest(folder, files, self._ranks.rank, self._ranks.size)
        self._ranks.barrier()

    def load_from(self, folder: Path) -> None:
        """Load any checkpoint in place of the current step's state."""
        if damage := self._find_damage(folder):
            raise BadInput(f"{folder} is not a whole checkpoint: {damage}.")
        self._learner.load(folder, keep_step=True)

    def _find_damage(self, folder: Path) -> str:
        mine = find_damage(folder, self._ranks.rank, self._ranks.size) or ""
        return max(self._ranks.gather(mine, str))
