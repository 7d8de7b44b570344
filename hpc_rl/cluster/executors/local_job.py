"""A local job's leader: it starts the job's tasks, and ends all when one fails, as srun does.

Its arguments are the job's name and index, by which it is found again, and the log folder.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from submitit.local.local import Controller

from hpc_rl.host.children import guard_group


def main() -> None:
    # However this process ends, the rest of the job goes with it.
    guard = guard_group(os.getpid())
    # Through a link, since submitit would fill in any %j or %a that the folder's path has.
    with tempfile.TemporaryDirectory() as scratch:
        (logs := Path(scratch, "logs")).symlink_to(sys.argv[-1])
        controller = Controller(logs)
        controller.start_tasks()
    while None in (codes := [task.poll() for task in controller.tasks]) and not any(codes):
        time.sleep(0.05)
    guard.communicate()


if __name__ == "__main__":
    main()
