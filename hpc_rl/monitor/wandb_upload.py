"""A run's figures, sent to Weights & Biases from its result files. Sending again adds the new."""

import os
import select
import signal
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from hpc_rl.cluster.inside import NOTICES
from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import remove
from hpc_rl.fs.lines import LineReader
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job, Wandb

# These may hold a user's secrets.
_UNSENT = {"cluster": ("env", "setup"), "rollout": ("server_args", "servers")}


def upload(run: RunDir, settings: Wandb, goes_on: Callable[[], bool]) -> str:
    """Until `goes_on`, which also does the waiting, says no. Returns where the figures are."""
    import wandb

    state = run.state.read()
    offline = settings.offline or os.environ.get("WANDB_MODE") == "offline"
    superseded = list(run.wandb.glob("offline-run-*")) if offline else []
    try:
        remote = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=state.job.name,
            id=state.label.replace("+", "-"),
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
            remove(folder)
    return place


def _config(job: Job) -> dict[str, Any]:
    config: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(job))
    for section, names in _UNSENT.items():
        config[section] = {k: v for k, v in config[section].items() if k not in names}
    return config


def _feed(run: RunDir) -> None:
    """Beside the controller, until that closes this process's input."""
    for number in NOTICES:
        signal.signal(number, signal.SIG_IGN)
    settings = run.state.read().job.wandb
    assert settings
    try:
        upload(run, settings, goes_on=lambda: not select.select([sys.stdin], [], [], 2)[0])
    except RunError as error:
        sys.exit(f"{error}\nTraining goes on. Send it from a login node with `hpc-rl wandb`.")


if __name__ == "__main__":
    _feed(RunDir(sys.argv[1]))
