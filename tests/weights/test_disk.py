import errno
import os
import shutil

import pytest

from hpc_rl.fs.checksums import Damaged
from hpc_rl.weights.disk import version_folders


def publish(root, version, content, incarnation=1):
    folder = root / version_folders.folder_name(version, incarnation, 1)
    (folder / "policy").mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "policy/model").write_text(content)
    return version_folders.seal(folder, version)


def test_weights_are_known_by_their_content_and_not_by_their_folder(tmp_path):
    first, same, other = (publish(tmp_path, 3, text, n) for n, text in enumerate("aab"))
    assert first.checksum == same.checksum != other.checksum
    with pytest.raises(Damaged, match="other files than were announced"):
        version_folders.read_manifest(tmp_path / other.folder, first.seal)


@pytest.mark.parametrize("links", [True, False])
def test_a_kept_copy_outlives_its_source(tmp_path, monkeypatch, links):
    def no_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not links:
        monkeypatch.setattr(os, "link", no_link)
    source = tmp_path / publish(tmp_path, 1, "new").folder
    version_folders.keep_copy(source, tmp_path / "final")
    shutil.rmtree(source)
    assert os.listdir(tmp_path) == ["final"]
    assert sorted(os.listdir(tmp_path / "final")) == ["config.json", "policy"]
    assert (tmp_path / "final/policy/model").read_text() == "new"
