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
