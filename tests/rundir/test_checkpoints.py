import pytest

from hpc_rl.rundir.checkpoints import find_damage, write_rank_manifest


@pytest.fixture
def checkpoint(tmp_path):
    for rank in range(3):
        (tmp_path / f"share-{rank}").write_text("state")
        write_rank_manifest(tmp_path, [tmp_path / f"share-{rank}"], rank, 3)
    return tmp_path


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_any_number_of_ranks_checks_every_share_once(checkpoint, ranks):
    def faults():
        return [fault for rank in range(ranks) if (fault := find_damage(checkpoint, rank, ranks))]

    assert faults() == []
    for share in range(3):
        (checkpoint / f"share-{share}").write_text("sta")
        (fault,) = faults()
        assert f"share-{share}" in fault
        (checkpoint / f"share-{share}").write_text("state")


def test_a_checkpoint_that_a_rank_did_not_finish_is_not_whole(checkpoint):
    (checkpoint / "manifest-1-of-3.json").unlink()
    assert find_damage(checkpoint) and find_damage(checkpoint / "absent")


@pytest.fixture
def manifest(tmp_path):
    (tmp_path / "old/inner").mkdir(parents=True)
    (tmp_path / "old/inner/part").write_bytes(bytes(2**20) + b"end")
    write_rank_manifest(tmp_path / "old", [tmp_path / "old/inner/part"], 0, 1)
    return (tmp_path / "old").rename(tmp_path / "new") / "manifest-0-of-1.json"


def test_a_folder_is_still_whole_after_it_is_renamed(manifest):
    assert find_damage(manifest.parent) is None


@pytest.mark.parametrize("content", [None, b"", bytes(2**20), bytes(2**20) + b"enD"], ids=range(4))
def test_a_missing_short_or_changed_file_is_named(manifest, content):
    (manifest.parent / "inner/part").unlink()
    if content is not None:
        (manifest.parent / "inner/part").write_bytes(content)
    assert "inner/part" in find_damage(manifest.parent)


def test_any_damage_to_the_manifest_itself_is_damage(manifest):
    whole = manifest.read_bytes()
    for place in range(len(whole)):
        flipped = (bytes([whole[place] ^ bit]) + whole[place + 1 :] for bit in (1, 128))
        for rest in (b"", *flipped):
            manifest.write_bytes(whole[:place] + rest)
            assert find_damage(manifest.parent)
