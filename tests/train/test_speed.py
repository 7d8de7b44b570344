import pytest
import torch

from hpc_rl.train.ranks import Mesh, Ranks
from hpc_rl.train.speed import Work, peak_flops, speed_metrics


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpus_peak_is_found_by_its_whole_name(name, tflops):
    assert peak_flops(name) == (tflops and tflops * 1e12)


def test_a_cpu_has_a_rate_and_a_peak_of_memory_but_no_mfu():
    held = torch.ones(2**26)
    found = speed_metrics(Work(600, 1e9), 2, Mesh(Ranks(), Ranks()), held.dtype)
    assert (found["tokens_per_s"], found["mfu"]) == (300, None)
    assert held.nbytes < found["peak_memory"] < 100 * held.nbytes
