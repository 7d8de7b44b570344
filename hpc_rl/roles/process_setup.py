"""What every process of a run sets up first: imports, caches and logging."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path
from queue import SimpleQueue

from hpc_rl.fs.atomic import make_folder
from hpc_rl.fs.private import PRIVATE_FOLDER
from hpc_rl.rundir.state import State
from hpc_rl.spec import imports

# transformers copies a model's own code there with no lock, and then imports it.
MODULES = ("HF_MODULES_CACHE",)
KERNELS = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def apply_run_settings(state: State) -> None:
    """Make imports find the user's code as the run recorded it."""
    imports.use_copies({Path(original): Path(copy) for original, copy in state.copies.items()})
    imports.make_importable(state.origin.workdir)


def use_node_caches(*variables: str) -> None:
    """Keep libraries' caches off the shared home, where their locks don't hold across hosts.

    Call it before they are imported. A folder that the user has named stays.
    """
    root = Path(tempfile.gettempdir(), f"hpc-rl-caches-{os.getuid()}")
    with suppress(OSError):
        make_folder(root, PRIVATE_FOLDER)
        # Code is loaded from it, so one that another user has made is not used.
        if root.lstat().st_uid == os.getuid():
            for name in variables:
                os.environ.setdefault(name, str(root / name.lower()))


@contextmanager
def logging_in_a_thread() -> Iterator[None]:
    """Keeps writes to the shared filesystem off an event loop. The block's end flushes them."""
    root = logging.getLogger()
    handlers, queue = root.handlers, SimpleQueue[logging.LogRecord]()
    listener = QueueListener(queue, *handlers, respect_handler_level=True)

    def restore() -> None:
        root.handlers = handlers

    root.handlers = [QueueHandler(queue)]
    # A child that the user's code forks has no such thread.
    os.register_at_fork(after_in_child=restore)
    listener.start()
    try:
        yield
    finally:
        restore()
        listener.stop()
