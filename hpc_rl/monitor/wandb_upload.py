"""Sends a run's metrics to Weights & Biases. Sending again adds only the new steps."""

import os
import re
import select
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from hpc_rl.cluster.job_env import STOP_SIGNALS
from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import entries_matching, make_folder
from hpc_rl.fs.lines import LineReader
from hpc_rl.fs.owned import OwnFiles, files_matching
from hpc_rl.fs.private import PRIVATE_FOLDER
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job, WandbSettings
from hpc_rl.spec.public import without_private_settings

# What W&B writes into the folder of an offline run.
_OFFLINE_FILES = (
    r"run-[^/]+\.wandb(?:\.\w+)?|logs/debug[\w-]*\.log|"
    r"files/(?:requirements\.txt|config\.yaml|wandb-[\w-]+\.json)"
)
_OFFLINE_FOLDERS = ("files", "logs", "tmp/code", "tmp", "")


def upload(run: RunDir, settings: WandbSettings, goes_on: Callable[[], bool]) -> str:
    """Sends until `goes_on`, which also waits, returns False. Returns the URL or folder."""
    import wandb

    state = run.state.read()
    offline = settings.offline or os.environ.get("WANDB_MODE") == "offline"
    run_id = state.label.replace("+", "-")
    own_folders = rf"offline-run-[\d_]+-{re.escape(run_id)}"
    superseded = entries_matching(run.wandb, own_folders) if offline else []
    # W&B would make it with its parents, and so bring a deleted run back.
    with suppress(PermissionError):
        make_folder(run.wandb, PRIVATE_FOLDER)
    try:
        remote = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=state.job.name,
            id=run_id,
            # An offline run can't be resumed, so each holds all the steps.
            resume=None if offline else "allow",
            mode="offline" if offline else None,
            dir=run.path,
            config=_config(state.job),
            # The rest would describe this process and its host, which need not be the trainer's.
            settings=wandb.Settings(
                console="off", quiet=True, x_disable_stats=True, x_disable_meta=True
            ),
        )
    except (wandb.Error, ValueError) as error:
        raise RunError(f"Weights & Biases did not take the run: {error}") from None
    with remote:
        readers = {"train": LineReader(run.metrics), "eval": LineReader(run.evaluations)}
        summary: Any = remote.summary
        sent = {section: summary.get(f"{section}/step", -1) for section in readers}
        for section in readers:
            # An evaluation ends after later steps, so each has an axis of its own.
            remote.define_metric(f"{section}/*", step_metric=f"{section}/step")
        more = True
        while more:
            more = goes_on()
            for section, reader in readers.items():
                for line in reader.new_lines():
                    if line["step"] > sent[section]:
                        remote.log({f"{section}/{k}": v for k, v in line.items() if v is not None})
        place = os.path.dirname(remote.dir) if offline else str(remote.url)
    for folder in superseded:
        if str(folder) != place:
            _delete_offline_run(folder)
    return place


def _config(job: Job) -> dict[str, Any]:
    return _shared(*map(msgspec.to_builtins, (without_private_settings(job), job)))


def _shared(public: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    """A setting that was emptied is left out, so that nobody takes it for empty."""
    return {
        name: value if value == whole[name] else _shared(value, whole[name])
        for name, value in public.items()
        if value == whole[name] or (value and isinstance(value, dict))
    }


def _delete_offline_run(folder: Path) -> None:
    # W&B links this one to a log in its cache.
    for link in filter(Path.is_symlink, folder.glob("logs/debug-core.log")):
        link.unlink()
    files_matching(folder, _OFFLINE_FILES).delete()
    for name in _OFFLINE_FOLDERS:
        OwnFiles(folder / name, []).delete()


def _feed(run: RunDir) -> None:
    """Runs beside the controller, until the controller closes this process's input."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    settings = run.state.read().job.wandb
    assert settings
    try:
        upload(run, settings, goes_on=lambda: not select.select([sys.stdin], [], [], 2)[0])
    except RunError as error:
        sys.exit(f"{error}\nTraining goes on. Send it from a login node with `hpc-rl wandb`.")


if __name__ == "__main__":
    _feed(RunDir(sys.argv[1]))
