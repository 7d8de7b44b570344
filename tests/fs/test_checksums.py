import os
import shutil

import numpy as np
from safetensors.numpy import save_file

from hpc_rl.fs.checksums import is_unchanged, stamp_of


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
