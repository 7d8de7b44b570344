"""What every job runs: `python -m hpc_rl.roles.main ROLE RUN [ARGUMENT]`."""

import logging
import os
import sys
from pkgutil import resolve_name

from hpc_rl.cluster.slurm.commands import node_name
from hpc_rl.host.memory import keep_freed_memory, raise_gc_threshold
from hpc_rl.roles.process_setup import apply_run_settings
from hpc_rl.rundir.layout import RunDir

# By name, so that each process imports only what it runs.
_ROLES = {
    "trainer": "hpc_rl.roles.trainer:main",
    "controller": "hpc_rl.roles.controller:main",
    "rollout": "hpc_rl.roles.replica:main",
    "serve": "hpc_rl.roles.replica:main",
    "node": "hpc_rl.roles.node:main",
    "setup-failed": "hpc_rl.roles.failure:record_setup_failure",
}


def main() -> None:
    raise_gc_threshold()
    keep_freed_memory()
    role, path, *arguments = sys.argv[1:]
    kind, is_served, _ = role.partition(".")
    label = " ".join([role, *arguments]) if kind in ("rollout", "serve") else role
    logging.basicConfig(format=f"%(asctime)s {label}: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("hpc_rl").setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    run = RunDir(path, node=node_name())
    apply_run_settings(run.state.read())
    code = resolve_name(_ROLES[kind])(run, *arguments, *([role] if is_served else []))
    sys.stdout.flush()
    # A thread of the user's, or one stuck in a collective, must not keep the allocation.
    os._exit(code)


if __name__ == "__main__":
    main()
