"""Make a process see the user's code as the run recorded it, and keep to the run's ports."""

from pathlib import Path

from hpc_rl.host import ports
from hpc_rl.rundir.state import State
from hpc_rl.spec import imports


def take_on(state: State) -> None:
    imports.use_copies({Path(original): Path(copy) for original, copy in state.copies.items()})
    imports.make_importable(state.origin.workdir)
    ports.confine(state.job.cluster.port_range)
