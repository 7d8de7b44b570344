import errno
import os
import shutil

import pytest

from hpc_rl.fs.checksums import Damaged, checksum
from hpc_rl.rundir.journal.records import Weights
from hpc_rl.weights.disk import version_folders


def publish(root, version, content, incarnation=1):
    folder = root / version_folders.folder_name(version, incarnation, 1)
    (folder / "policy").mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "policy/model").write_text(content)
    files = {name: checksum(folder / name) for name in ("config.json", "policy/model")}
    version_folders.write_manifest(folder, version_folders.Manifest(files=files))
    seal = version_folders.seal_of(files)
    return Weights(version, seal, folder.name, seal=seal)


def test_weights_are_known_by_their_content_and_not_by_their_folder(tmp_path):
    first, same, other = (publish(tmp_path, 3, text, n) for n, text in enumerate("aab"))
    assert first.checksum == same.checksum != other.checksum
    with pytest.raises(Damaged, match="other files than were announced"):
        version_folders.read_manifest(tmp_path / other.folder, first.seal)


@pytest.mark.parametrize("links", [True, False])
def test_a_linked_folder_outlives_its_source(tmp_path, monkeypatch, links):
    def no_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not links:
        monkeypatch.setattr(os, "link", no_link)
    source = tmp_path / publish(tmp_path, 1, "new").folder
    (tmp_path / "final").mkdir()
    version_folders.link_folder(source, tmp_path / "final")
    shutil.rmtree(source)
    assert os.listdir(tmp_path) == ["final"]
    assert sorted(os.listdir(tmp_path / "final")) == ["config.json", "policy"]
    assert (tmp_path / "final/policy/model").read_text() == "new"


def test_a_folder_of_links_such_as_the_hubs_cache_is_linked_by_its_files(tmp_path):
    (tmp_path / "blob").write_text("weights")
    for name in ("snapshot", "version"):
        (tmp_path / name).mkdir()
    (tmp_path / "snapshot/model.safetensors").symlink_to("../blob")
    found = version_folders.link_folder(tmp_path / "snapshot", tmp_path / "version")
    assert found == {"model.safetensors": checksum(tmp_path / "blob")}
