"""The peers, each installed from PyPI into an environment of its own."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

PEERS = Path(__file__).with_name("peers")
_HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "hpc-rl", "peers")


def peer_command(name: str, script: str) -> list[Path]:
    """Installs it, unless an earlier run did."""
    home, requirements = _HOME / name, PEERS / f"{name}.txt"
    python, mark = home / "bin" / "python", home / ".whole"
    if not (mark.exists() and mark.read_text() == requirements.read_text()):
        venv.create(home, clear=True, with_pip=True)
        install = [python, "-m", "pip", "install", "--quiet", "--requirement", requirements]
        subprocess.run(install, stdout=sys.stderr, check=True)
        shutil.copy(requirements, mark)
    return [python, PEERS / script]
