"""What every job runs: `python -m hpc_rl.roles.main ROLE RUN [ARGUMENT]`."""

import logging
import os
import sys
from importlib import import_module

from hpc_rl.host.memory import keep_freed_memory, raise_gc_threshold
from hpc_rl.roles.process_setup import apply_run_settings
from hpc_rl.rundir.layout import RunDir

_MODULES = {
    "trainer": "rank",
    "rollout": "replica",
    "node": "node",
    "controller": "controller",
    "setup-failed": "setup_failure",
}


def main() -> None:
    raise_gc_threshold()
    keep_freed_memory()
    role, path, *arguments = sys.argv[1:]
    label = " ".join([role, *arguments]) if role == "rollout" else role
    logging.basicConfig(format=f"%(asctime)s {label}: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("hpc_rl").setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    run = RunDir(path)
    apply_run_settings(run.state.read())
    code = import_module(f"hpc_rl.roles.{_MODULES[role]}").main(run, *arguments)
    sys.stdout.flush()
    # A thread of the user's, or one stuck in a collective, must not keep the allocation.
    os._exit(code)


if __name__ == "__main__":
    main()
