"""Checks a job's inputs, fetches them and copies them into the run, before any job is queued."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.algorithms.user_functions import check_functions
from hpc_rl.cluster.fit import check_fit
from hpc_rl.errors import BadInput
from hpc_rl.fs.atomic import remove
from hpc_rl.fs.checksums import checksum
from hpc_rl.fs.owned import record_files
from hpc_rl.host.children import call_isolated
from hpc_rl.launch.estimates import describe_needs, least_trainer_ranks
from hpc_rl.roles.family import family_of
from hpc_rl.roles.wandb_process import check_wandb
from hpc_rl.rundir.state import Inputs, SubmitOrigin
from hpc_rl.spec.imports import import_strings, python_files, using_copies
from hpc_rl.spec.job import Job
from hpc_rl.spec.local_modules import local_modules
from hpc_rl.spec.parsing.scalars import glob_matches
from hpc_rl.spec.sections.base import values_of_kind
from hpc_rl.spec.sections.trainer import ADVANTAGES, LOSSES

Show = Callable[[str], None]
ByPath = dict[str, str]


def check_resources(job: Job, origin: SubmitOrigin) -> None:
    check_fit(job, origin)
    if job.wandb and not job.cluster.container:
        check_wandb()
    for name, value in job.cluster.env.items():
        if value is None and name not in os.environ:
            raise BadInput(f"cluster.env passes on {name}, which is not set here. Export it first.")


def stage_inputs(
    job: Job, root: Path, show: Show, pinned: ByPath | None = None
) -> tuple[Inputs, ByPath, ByPath]:
    """Returns the inputs, the copies of the user's code, and the originals' checksums.

    The code files in `pinned` are taken from those copies.
    """
    with _new_folder(root) as folder, using_copies(pinned or {}):
        checksums = {str(file): checksum(file) for file in data_files(job)}
        _check_trainers_code(job)
        use_cache(job.cluster.cache)
        for line in describe_needs(job):
            show(line)
        inputs = family_of(job).prepare(job, folder, show)
        inputs = replace(inputs, least_trainer_ranks=least_trainer_ranks(job))
        copies, of_code = _copy_code(job, folder, pinned or {})
    return inputs, copies, checksums | of_code


def stage_code(job: Job, root: Path, pinned: ByPath) -> tuple[ByPath, ByPath]:
    """For a job that names other functions: the copies, with any new file, and their checksums."""
    with _new_folder(root) as folder, using_copies(pinned):
        _check_trainers_code(job)
        return _copy_code(job, folder, pinned)


@contextmanager
def _new_folder(root: Path) -> Iterator[Path]:
    """Jobs may still be reading an earlier one."""
    folder = root / secrets.token_hex(4)
    folder.mkdir()
    try:
        yield folder
        record_files(folder)
    except BaseException:
        remove(folder)
        raise


def _check_trainers_code(job: Job) -> None:
    if job.callbacks:
        call_isolated("importing the callbacks", _check_callbacks, job.callbacks)
    if job.trainer.loss not in LOSSES or job.trainer.advantage not in ADVANTAGES:
        call_isolated("importing the trainer's functions", check_functions, job.trainer)


def _copy_code(job: Job, folder: Path, pinned: ByPath) -> tuple[ByPath, ByPath]:
    copies = dict(pinned)
    for number, file in enumerate(code_files(job)):
        if str(file) not in pinned:
            copies[str(file)] = str(shutil.copyfile(file, folder / f"{number}-{file.name}"))
    checksums = {file: checksum(Path(copy)) for file, copy in copies.items()}
    return copies, checksums


def code_files(job: Job) -> list[Path]:
    """The Python files that the job names, and the user's modules that they import."""
    named = import_strings(job)
    imported = (
        call_isolated("importing your code", local_modules, named, os.getcwd()) if named else []
    )
    return list(dict.fromkeys([*python_files(job), *imported]))


def data_files(job: Job) -> list[Path]:
    sources = (text for _, text in values_of_kind(job, "data_source") if os.path.isabs(text))
    data = [path for source in sources for path in glob_matches(source) if path.is_file()]
    template = [Path(job.data.chat_template)] if job.data and job.data.chat_template else []
    return [*data, *template]


def total_steps(job: Job, inputs: Inputs) -> int:
    if job.trainer.steps:
        return job.trainer.steps
    if not (job.trainer.epochs and inputs.train_items):
        return 0
    # Rounded up, so that the last pass leaves no prompt out.
    return -(-job.trainer.epochs * inputs.train_items // job.trainer.batch_size)


def use_cache(folder: str | None) -> None:
    """Call it before Hugging Face's libraries are imported. HF_HOME stays: it has the token."""
    if folder:
        for name, part in {"HF_HUB": "hub", "HF_DATASETS": "datasets", "HF_XET": "xet"}.items():
            os.environ.setdefault(f"{name}_CACHE", os.path.join(folder, part))


def _check_callbacks(names: list[str]) -> None:
    from hpc_rl.train.callbacks import check

    check(names)
