"""The one place that knows a run directory's paths."""

import os
import secrets
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from hpc_rl.errors import BadInput
from hpc_rl.fs import atomic, private
from hpc_rl.fs.atomic import is_listed, listing, write_atomic
from hpc_rl.fs.owned import OwnFiles, files_matching, has_recorded_files, recorded_files
from hpc_rl.fs.shared_value import SharedValue
from hpc_rl.rundir.heartbeat import Heartbeat, NameRecords, Usage
from hpc_rl.rundir.journal.segments import incarnations
from hpc_rl.rundir.public import public_exit_reason, public_state
from hpc_rl.rundir.state import Ending, ExitReason, PreviousLocation, Role, State, decode_state

# The name of a file in `RunDir.heads`: a replica's index, then a time.
HEAD_NAME = r"\d+\.\d{19}"
# The name of a folder in `RunDir.inputs`.
INPUTS_NAME = "[0-9a-f]{8}"
LOG_FOLDERS = ("trainer", "rollout", "serve")
# Disk space that is held back, and freed to record a failure on a full disk.
_RESERVE_BYTES = 2**20
# Root, and the id that a filesystem which squashes root gives it.
_ROOT_IDS = (0, 65534)
# Others may list the logs, and so tell whether a job has begun, but can open none of them.
_LISTABLE = 0o744


class RunDir:
    """A run's folder: its paths, and the small records in state/.

    With `is_public`, even the owner reads only the events that other users see.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, is_public: bool = False, node: str = ""
    ) -> None:
        """`node` is the scheduler's name for this host, which exit reasons record."""
        self._node = node
        self.is_public = is_public
        self.path = Path(os.path.abspath(path))
        self.job_file = self.path / "job.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.evaluations = self.path / "eval.jsonl"
        self.events = self.path / "events.jsonl"
        self.inputs = self.path / "inputs"
        self.journal = self.path / "journal"
        self.checkpoints = self.path / "checkpoints"
        self.weights = self.path / "weights"
        self.exports = self.path / "exports"
        self.best = self.path / "best"
        self.final = self.path / "final"
        self.tensorboard = self.path / "tensorboard"
        self.wandb = self.path / "wandb"
        self.report = self.path / "report.html"
        # Only a RolloutController writes these two.
        self.targets = self.path / "targets.json"
        self.trace = self.path / "trace.jsonl"
        self._logs = self.path / "logs"
        self._names = self.path / "names"
        self.state_folder = self.path / "state"
        self._values = self.state_folder / "values"
        self._exit_reasons = self.state_folder / "farewells"
        # Where the first node of each replica that spans several can be reached.
        self.heads = self.state_folder / "heads"
        self.out_of_memory = self.state_folder / "out-of-memory.json"
        self._secret = self.state_folder / "secret"
        self._reserve = self.state_folder / "reserve"
        self._usage = self.state_folder / "usage"
        # What the run has written into final/, best/ and exports/.
        self.kept = self.state_folder / "kept"
        self.public_events = self.state_folder / "events.jsonl"
        self.lease = self.state_folder / "leases"
        self.heartbeat = NameRecords(self._names, Heartbeat)
        self.usage = NameRecords(self._usage, Usage)
        self.state = SharedValue(self._values, self._decode_state, public=public_state)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        run = cls(path)
        if not run.holds_run():
            raise BadInput(
                f"{path} is not a run directory. Give the folder that `run` or `submit` printed, "
                "which is runs/<name> unless the job sets run_dir."
            )
        try:
            run.state.read()
        except (OSError, msgspec.DecodeError) as error:
            raise BadInput(f"The state of {path} can't be read: {error}") from error
        return run

    @classmethod
    def open_to_modify(cls, path: str | os.PathLike[str]) -> Self:
        """Open a run to execute its code or write its state. Root is refused a user's run."""
        run = cls.open(path)
        if os.geteuid() == 0 and (owner := run.owner()) not in _ROOT_IDS:
            raise BadInput(
                f"{path} is another user's. As root, this would run their code or leave files that "
                f"they can't replace. Put `sudo -u '#{owner}'` before the command."
            )
        return run

    def holds_run(self) -> bool:
        return self.state_folder.name in listing(self.path) and self.state.serial() > 0

    def is_gone(self, label: str) -> bool:
        """Whether the run with this label has been deleted or moved. Another may be here now."""
        try:
            return self.state.read().label != label
        except FileNotFoundError:
            return True

    def foreign_files(self) -> list[str]:
        """The entries that would be in the way of a new run, in a folder that holds none."""
        present = listing(self.path)
        if self._secret.name in listing(self.state_folder):
            return []  # A submission was interrupted here.
        return [name for name in self.own_names() if name in present]

    def own_names(self) -> list[str]:
        return [path.name for path in (*self._own_paths(), self.exports, self.best, self.final)]

    def make_folders(self) -> None:
        """Make all at submission, so that no job looks for one that another host has just made."""
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in self._folders():
            atomic.make_folder(folder, 0o755)
        self.keep_private()
        present = listing(self.state_folder)
        if self._secret.name not in present:
            write_atomic(self._secret, secrets.token_hex(32).encode(), mode=private.PRIVATE_FILE)
        if self._reserve.name not in present:
            write_atomic(self._reserve, os.urandom(_RESERVE_BYTES))

    def keep_private(self) -> None:
        """Hide from other users whatever holds or may print a private setting."""
        for folder in (self.inputs, self.wandb):
            private.restrict(folder, private.PRIVATE_FOLDER)
        for folder in map(self.logs, LOG_FOLDERS):
            private.restrict(folder, _LISTABLE)
        private.restrict(self.job_file, private.PRIVATE_FILE)
        self.state.hide_past()

    def erase(self) -> None:
        """Undo a submission whose trainer never started. The user's own files stay."""
        if incarnations(self.journal):
            return
        if self.holds_run():
            self.job_file.unlink(missing_ok=True)
        self.state.erase()
        SharedValue(self.lease, bytes).erase()
        job = r"\d+(?:_\d+)?"
        inputs = atomic.entries_matching(self.inputs, INPUTS_NAME)
        parts = [
            *map(recorded_files, filter(has_recorded_files, inputs)),
            files_matching(
                self._logs, rf"(?:trainer|rollout|serve)/{job}_(?:replica)?\d+_log\.(?:out|err)"
            ),
            files_matching(self._exit_reasons, rf"\.?{job}(?:\.\d+)?(?:\.public)?"),
            files_matching(self.heads, HEAD_NAME),
            *(OwnFiles(folder, []) for folder in (self.lease, *reversed(self._folders()))),
        ]
        for part in parts:
            part.delete()
        self._reserve.unlink(missing_ok=True)
        # If some folders had to stay, the secret stays too: it tells the next submission that
        # they are ours.
        left = [path for path in self._own_paths() if is_listed(path)]
        if left == [self.state_folder] and listing(self.state_folder) == [self._secret.name]:
            OwnFiles(self.state_folder, [self._secret.name]).delete()
        OwnFiles(self.path, []).delete()

    def logs(self, role: Role) -> Path:
        return self._logs / role.partition(".")[0]

    def owner(self) -> int:
        return self.state_folder.stat().st_uid

    def secret(self) -> bytes:
        return self._secret.read_bytes()

    def end(self, ending: Ending, term: int | None = None) -> State:
        """Record the run's ending, unless this term already has one or is over."""

        def change(state: State) -> State:
            late = state.ending or term not in (None, state.term)
            return state if late else replace(state, ending=ending)

        if ending.state == "failed":
            # If the disk is full, cancelling the other jobs needs some room too.
            self._reserve.unlink(missing_ok=True)
        self._write_using_reserve(lambda: self.state.update(change))
        return self.state.read()

    def write_exit_reason(self, job_id: str, exit_reason: ExitReason) -> None:
        """Only the first is kept: when one rank ends, the others soon crash."""
        exit_reason = replace(exit_reason, node=self._node)
        whole, public = map(msgspec.json.encode, (exit_reason, public_exit_reason(exit_reason)))
        if not is_listed(path := self._exit_reasons / job_id):
            self._write_using_reserve(lambda: private.write_with_public_copy(path, whole, public))

    def exit_reason(self, job_id: str) -> ExitReason | None:
        path = self._exit_reasons / job_id
        if not is_listed(path):
            return None
        return msgspec.json.decode(private.read_or_public_copy(path), type=ExitReason)

    def clear_exit_reason(self, job_id: str) -> None:
        if is_listed(path := self._exit_reasons / job_id):
            path.unlink(missing_ok=True)
            private.public_copy_of(path).unlink(missing_ok=True)

    def _folders(self) -> list[Path]:
        """The folders that are made at submission, each after its parent."""
        top = (self.inputs, self.journal, self.checkpoints, self.weights, self._names, self._logs)
        state = (self.state_folder, self._values, self._exit_reasons, self.heads, self._usage)
        return [*top, *map(self.logs, LOG_FOLDERS), *state]

    def _own_paths(self) -> list[Path]:
        """The entries that a run writes at the top of its folder, other than exported weights."""
        folders = [folder for folder in self._folders() if folder.parent == self.path]
        files = (self.job_file, self.metrics, self.evaluations, self.events)
        return [*folders, self.tensorboard, *files]

    def _decode_state(self, data: bytes) -> State:
        """A run that was moved or copied finds its files here, and none of the original's jobs."""
        state = decode_state(data)
        old_path = state.job.run_dir
        with suppress(OSError):
            if old_path == str(self.path) or os.path.samefile(old_path, self.path):
                return state
        return replace(
            state.moved_to(self.path),
            label=f"{state.label}-{zlib.crc32(os.fsencode(self.path)) % 2**16:04x}",
            jobs={},
            previous_locations=[*state.previous_locations, PreviousLocation(old_path, state.label)],
        )

    def _write_using_reserve(self, write: Callable[[], object]) -> None:
        try:
            write()
        except OSError as error:
            if not atomic.is_disk_full(error):
                raise
            self._reserve.unlink(missing_ok=True)
            write()
