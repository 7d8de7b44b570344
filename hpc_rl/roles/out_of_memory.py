"""Safer settings for a trainer whose GPU has run out of memory. A replay would only crash again."""

import hashlib
import logging

import msgspec
from msgspec.structs import replace

from hpc_rl.fs.atomic import is_listed, write_atomic
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job

log = logging.getLogger(__name__)


class _Crashes(msgspec.Struct):
    """How often the trainer has run out of memory under a job's settings."""

    settings: str
    count: int


def crashes_so_far(run: RunDir, job: Job) -> int:
    """The count starts again when the user changes the trainer's settings."""
    if not is_listed(run.out_of_memory):
        return 0
    crashes = msgspec.json.decode(run.out_of_memory.read_bytes(), type=_Crashes)
    return crashes.count if crashes.settings == _fingerprint(job) else 0


def record_crash(run: RunDir, job: Job, count: int) -> None:
    """Several ranks may call it, and all write the same."""
    write_atomic(run.out_of_memory, msgspec.json.encode(_Crashes(_fingerprint(job), count)))


def with_safer_settings(job: Job, crashes: int, ranks: int) -> Job:
    """None of them changes the gradient. A control job has no such settings."""
    if not (crashes and job.model):
        return job
    # A row of one token has room for no second sample.
    changes: dict[str, object] = {"micro_batch_tokens": 1}
    if job.trainer.activation_checkpointing == "auto":
        changes["activation_checkpointing"] = True
    if crashes > 1:
        changes["zero"] = 3
    # It takes host memory that the job may not have, so only where ZeRO has no more to give.
    if crashes > 1 and job.trainer.offload == "none" and (job.trainer.zero == 3 or ranks == 1):
        changes["offload"] = "optimizer"
    shown = " ".join(f"trainer.{key}={value}" for key, value in changes.items())
    log.warning("The trainer has run out of GPU memory before, and now uses %s.", shown)
    return replace(job, trainer=replace(job.trainer, **changes))


def _fingerprint(job: Job) -> str:
    settings = replace(job.trainer, steps=None, epochs=None)
    return hashlib.sha256(msgspec.json.encode(settings)).hexdigest()
