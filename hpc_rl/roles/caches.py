"""Keeping the libraries' caches off the shared home, where their locks don't hold across hosts."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from hpc_rl.fs.atomic import make_folder
from hpc_rl.fs.private import PRIVATE_FOLDER

# transformers copies a model's own code there with no lock, and then imports it.
MODULES = ("HF_MODULES_CACHE",)
KERNELS = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def use_node_caches(*variables: str) -> None:
    """Before the libraries are imported. A folder that the user has named stays."""
    root = Path(tempfile.gettempdir(), f"hpc-rl-caches-{os.getuid()}")
    with suppress(OSError):
        make_folder(root, PRIVATE_FOLDER)
        # Code is loaded from it, so one that another user has made is not used.
        if root.lstat().st_uid == os.getuid():
            for name in variables:
                os.environ.setdefault(name, str(root / name.lower()))
