"""Child processes that can't outlive their parent, however it dies."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hpc_rl.host.offspring import not_offspring

# Reads until the parent's end of the pipe closes, which even SIGKILL does. It ignores the signals
# that Slurm sends to every process of a job, since it must be the last to go.
_GUARD = 'trap "" HUP INT TERM USR1 USR2; read _; kill -s KILL -- "-$0" 2>/dev/null'


def guard_group(leader: int) -> subprocess.Popen[bytes]:
    """Have a process group killed when this process ends, or drops the result."""
    command = ["/bin/sh", "-c", _GUARD, str(leader)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)


class Child(subprocess.Popen[bytes]):
    """A process that leads its own process group. The whole group ends with it, or with us."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        with not_offspring():
            super().__init__(command, process_group=0, **options)
            self._guard = guard_group(self.pid)

    def stop(self, grace: float = 0) -> None:
        """End the group, after `grace` seconds for the leader to leave on SIGTERM."""
        if self._guard.returncode is not None:
            return
        if grace:
            self.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.wait(grace)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._guard.kill()
        self._guard.communicate()
        self.wait()
