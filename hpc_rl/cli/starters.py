"""What `hpc-rl init` writes: a shipped job with the folder of its name, or a profile."""

import os
from pathlib import Path

from hpc_rl.errors import BadInput, did_you_mean
from hpc_rl.spec.load import SHIPPED_JOBS

DEFAULT_STARTER = "arithmetic"


def starter_names() -> list[str]:
    """The default comes first."""
    names = sorted(job.stem for job in SHIPPED_JOBS.glob("*.yaml"))
    return sorted(names, key=lambda name: name != DEFAULT_STARTER)


def write_starter(name: str, folder: Path) -> Path:
    """Returns the job file. If any of the starter's files exists, none is written."""
    names = starter_names()
    if name not in names:
        raise BadInput(
            f'There is no starter "{name}".{did_you_mean(name, names)} '
            f"The starters are {', '.join(names)}; a folder to write to comes after one."
        )
    beside = sorted(file for file in (SHIPPED_JOBS / name).glob("*") if file.is_file())
    sources = [*beside, SHIPPED_JOBS / f"{name}.yaml"]
    targets = [folder / source.relative_to(SHIPPED_JOBS) for source in sources]
    if taken := [target for target in targets if os.path.lexists(target)]:
        raise BadInput(
            f"{taken[-1]} already exists, so nothing was written. "
            f"Name another folder: hpc-rl init {name} DIR."
        )
    for source, target in zip(sources, targets, strict=True):
        _write_new(target, source.read_bytes())
    return targets[-1]


def write_site(folder: Path) -> Path:
    from hpc_rl.doctor.draft import draft_profile

    _write_new(target := folder / "site.yaml", draft_profile().encode())
    return target


def _write_new(target: Path, data: bytes) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(data)
    except OSError as error:
        raise BadInput(f"Can't write {target}: {error.strerror}. Name another folder.") from None
