import errno
import os
import signal
import subprocess
import sys

import pytest

from hpc_rl.fs.atomic import is_disk_full, is_listed, listing, remove, staged, write_atomic

KILLED_HALF_WAY = """
import os, pathlib, sys
from hpc_rl.fs.atomic import staged
with staged(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("ha")
    os.kill(os.getpid(), 9)
"""


def test_a_killed_writer_leaves_the_old_file_and_nothing_that_is_listed(tmp_path):
    write_atomic(tmp_path / "file", b"old")
    killed = subprocess.run([sys.executable, "-c", KILLED_HALF_WAY, tmp_path / "file"])
    assert killed.returncode == -signal.SIGKILL
    assert (tmp_path / "file").read_bytes() == b"old"
    assert listing(tmp_path) == ["file"]


def test_a_write_that_fails_leaves_no_draft(tmp_path):
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "folder") as draft:
        draft.mkdir()
        (draft / "part").touch()
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == []


def test_a_private_file_is_its_owners_alone(tmp_path):
    write_atomic(tmp_path / "secret", b"x", mode=0o600)
    assert (tmp_path / "secret").stat().st_mode & 0o077 == 0


def test_what_is_no_folder_lists_nothing(tmp_path):
    (tmp_path / "file").touch()
    assert listing(tmp_path / "file") == listing(tmp_path / "absent") == []
    assert is_listed(tmp_path / "file") and not is_listed(tmp_path / "absent/file")


def test_removing_a_link_removes_the_link_and_spares_its_target(tmp_path):
    (tmp_path / "kept/inside").mkdir(parents=True)
    (tmp_path / "link").symlink_to("kept")
    remove(tmp_path / "link")
    assert listing(tmp_path) == ["kept"] and listing(tmp_path / "kept") == ["inside"]


def test_a_full_disk_or_quota_is_known_also_from_a_librarys_text():
    assert is_disk_full(OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)))
    assert is_disk_full(RuntimeError("I/O error: No space left on device (os error 28)"))
    assert not is_disk_full(OSError(errno.EACCES, os.strerror(errno.EACCES)))
