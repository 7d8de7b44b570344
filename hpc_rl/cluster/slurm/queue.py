"""Each job's Slurm comment names its run, so that runs are found without a crawl.

Anybody can write any comment: a path from here is a hint, to be opened with care.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from hpc_rl.cluster.executors.base import SchedulerUnavailable
from hpc_rl.cluster.slurm.commands import cluster_from_environment, run_command

_MARK = re.compile(r"(?:^| )hpc-rl=(/[\w./%~-]*)$", re.MULTILINE | re.ASCII)
_JOB_ID = re.compile(r"\d+(?:[_+]\d+)?", re.ASCII)


def run_comment(run: Path, users_own: str = "") -> str:
    return f"{users_own} hpc-rl={quote(os.fsencode(run))}".lstrip()


def runs_in_queue() -> list[Path]:
    """Of all users, as far as Slurm shows their jobs. Raises SchedulerSilent."""
    return _runs_in(
        run_command(
            "squeue", "--noheader", "--all", "--format=%k", cluster=cluster_from_environment()
        )
    )


def run_of_job(job_id: str) -> Path | None:
    """For an id such as 12, 12_3 or 12+1. sacct knows ended jobs, where it stores comments."""
    if not _JOB_ID.fullmatch(job_id):
        return None
    for question in (
        ("squeue", "--noheader", "--all", "--states=all", "--format=%k"),
        ("sacct", "-nXP", "--format=Comment"),
    ):
        with suppress(SchedulerUnavailable):
            if runs := _runs_in(
                run_command(*question, f"--jobs={job_id}", cluster=cluster_from_environment())
            ):
                return runs[0]
    return None


def _runs_in(comments: str) -> list[Path]:
    paths = {os.fsdecode(unquote_to_bytes(path)) for path in _MARK.findall(comments)}
    return sorted(Path(path) for path in paths if "\0" not in path)
