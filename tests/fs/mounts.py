"""A folder as an NFS client sees it: through a cache, from a server that may stop answering."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

from tests.conftest import missing


class View:
    """One host's mount."""

    def __init__(self, path, server):
        self.path = path
        self._server = server

    @contextmanager
    def stalled(self):
        """Whoever touches the mount meanwhile hangs."""
        self._server.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._server.send_signal(signal.SIGCONT)


@contextmanager
def stale_view(backing, path, seconds=3):
    if os.geteuid() != 0 or not shutil.which("bindfs") or not os.path.exists("/dev/fuse"):
        missing("a stale filesystem needs root, bindfs and /dev/fuse")
    path.mkdir()
    options = ",".join(f"{cache}_timeout={seconds}" for cache in ("attr", "entry", "negative"))
    with subprocess.Popen(["bindfs", "-f", "-o", options, backing, path]) as server:
        try:
            while not os.path.ismount(path):
                assert server.poll() is None
                time.sleep(0.02)
            yield View(path, server)
        finally:
            subprocess.run(["umount", "--lazy", path], check=False)
            server.kill()
