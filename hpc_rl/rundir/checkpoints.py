"""Checkpoint folders: their names, files and manifests. One counts once the journal records it."""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import entries_matching, sync, write_atomic
from hpc_rl.fs.checksums import checksum
from hpc_rl.fs.owned import OwnFiles, files_matching
from hpc_rl.rundir.journal.records import Batched, Checkpointed
from hpc_rl.rundir.journal.segments import history, incarnations

CHECKPOINT_NAME = r"step-\d+\.\d+\.\d+"
_MANIFEST = r"manifest-\d+-of-\d+\.json"
# The files that a trainer writes before a manifest lists them, with our and safetensors' drafts.
_UNLISTED = rf"learner-\d+\.safetensors|learner\.json|\.tmp\w{{6}}|\.{_MANIFEST}\.[0-9a-f]{{8}}"


def checkpoint_name(step: int, incarnation: int, serial: int) -> str:
    return f"step-{step:08d}.{incarnation}.{serial}"


def written_by_run(journal: Path, names: Collection[str]) -> set[str]:
    """Those of the checkpoint names that this journal accounts for. It reads the whole journal.

    That includes each incarnation's next name: it may have been killed between writing that
    checkpoint and recording it.
    """
    recorded, last_serials, last_step = set(), Counter[int](), 0
    with suppress(RunError):
        for record in history(journal):
            if isinstance(record, Checkpointed):
                recorded.add(record.folder)
                _, incarnation, serial = _numbers_in(record.folder)
                last_serials[incarnation] = serial
            elif isinstance(record, Batched):
                last_step = record.step
    started = set(map(int, incarnations(journal)))

    def is_unrecorded(step: int, incarnation: int, serial: int) -> bool:
        is_next = incarnation in started and serial == last_serials[incarnation] + 1
        return is_next and step <= last_step

    return {name for name in names if name in recorded or is_unrecorded(*_numbers_in(name))}


def checkpoint_files(folder: Path) -> OwnFiles:
    """The files that we wrote into a checkpoint, or into a draft of one."""
    names, manifests = files_matching(folder, _UNLISTED).names, entries_matching(folder, _MANIFEST)
    for manifest in manifests:
        with suppress(OSError, msgspec.DecodeError):
            names += _read_manifest(manifest)
    return OwnFiles(folder, [*dict.fromkeys(names), *(manifest.name for manifest in manifests)])


def draft_name(name: str) -> str:
    return f".{name}"


def write_rank_manifest(folder: Path, files: Iterable[Path], rank: int, ranks: int) -> None:
    """Flush the files that one rank wrote to the disk, and list them in that rank's manifest."""
    checksums = {}
    for file in sorted(files):
        sync(file)
        checksums[str(file.relative_to(folder))] = checksum(file)
    write_atomic(folder / f"manifest-{rank}-of-{ranks}.json", msgspec.json.encode(checksums))


def find_damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """Verify this rank's share of the manifests. Returns what is wrong, if anything."""
    manifests = entries_matching(folder, _MANIFEST)
    if not manifests or not manifests[0].name.endswith(f"-of-{len(manifests)}.json"):
        return f"{folder} lacks a manifest"
    for manifest in manifests[rank::ranks]:
        try:
            for name, written in _read_manifest(manifest).items():
                if checksum(folder / name) != written:
                    return f"{folder / name} has changed since it was written"
        except OSError as error:
            return f"{error.filename} can't be read: {error.strerror}"
        except msgspec.DecodeError:
            return f"{manifest} is not a manifest"
    return None


def _read_manifest(manifest: Path) -> dict[str, str]:
    return msgspec.json.decode(manifest.read_bytes(), type=dict[str, str])


def _numbers_in(name: str) -> list[int]:
    return [int(part) for part in name.removeprefix("step-").split(".")]
