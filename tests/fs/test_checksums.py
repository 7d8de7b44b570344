import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from hpc_rl.fs.checksums import Damaged, is_unchanged, stamp_of, verify, write_manifest


@pytest.fixture
def manifest(tmp_path):
    (tmp_path / "old/inner").mkdir(parents=True)
    (tmp_path / "old/inner/part").write_bytes(bytes(2**20) + b"end")
    write_manifest(tmp_path / "old/manifest", [tmp_path / "old/inner/part"])
    return (tmp_path / "old").rename(tmp_path / "new") / "manifest"


def test_a_folder_is_still_whole_after_it_is_renamed(manifest):
    verify(manifest)


@pytest.mark.parametrize("content", [None, b"", bytes(2**20), bytes(2**20) + b"enD"], ids=range(4))
def test_a_missing_short_or_changed_file_is_named(manifest, content):
    (manifest.parent / "inner/part").unlink()
    if content is not None:
        (manifest.parent / "inner/part").write_bytes(content)
    with pytest.raises(Damaged, match="inner/part"):
        verify(manifest)


def test_any_damage_to_the_manifest_itself_is_damage(manifest):
    whole = manifest.read_bytes()
    for place in range(len(whole)):
        flipped = (bytes([whole[place] ^ bit]) + whole[place + 1 :] for bit in (1, 128))
        for rest in (b"", *flipped):
            manifest.write_bytes(whole[:place] + rest)
            with pytest.raises(Damaged):
                verify(manifest)


def test_a_copy_is_the_same_file_and_one_small_tensor_makes_it_another(tmp_path):
    tensors = {f"large{n}": np.zeros(3_000_001, np.float32) for n in range(4)}
    tensors["large1.norm"] = np.zeros(16, np.float32)
    save_file(tensors, first := tmp_path / "a.safetensors")
    stamp = stamp_of(first)
    assert is_unchanged(shutil.copyfile(first, tmp_path / "b.safetensors"), stamp)
    save_file(tensors | {"large1.norm": np.ones(16, np.float32)}, first)
    assert first.stat().st_size == stamp.size and not is_unchanged(first, stamp)


def test_a_huge_file_is_stamped_without_reading_it(tmp_path):
    (huge := tmp_path / "pytorch_model.bin").touch()
    os.truncate(huge, 2**42)
    assert stamp_of(huge).size == 2**42
