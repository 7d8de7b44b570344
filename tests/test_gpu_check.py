"""What runs first on a GPU, here on the CPU."""

import re
import subprocess
import sys

import pytest

from hpc_rl.lm.check.gpu_trials import try_attention, try_engine
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.rollout import RolloutSettings
from tests.conftest import CHECKOUT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_make_gpu_check_writes_one_report(tmp_path):
    flags = f"GPU_CHECK_FLAGS=--cpu --report {tmp_path}/report.md"
    subprocess.run(
        ["make", "gpu-check", f"PYTHON={sys.executable}", flags], cwd=CHECKOUT, check=True
    )
    report = (tmp_path / "report.md").read_text()
    assert re.search(r"(?s)needs 1 CUDA device.*3 passed.*256 tokens: \d+ tokens/s.*PASSED", report)


@pytest.mark.sglang
def test_the_doctors_trials_start_a_server_and_train_attention(sglang_python):
    try_attention("cpu")
    sglang = parse_backend("sglang").description

    def try_with(python):
        rollout = RolloutSettings(backend="sglang:d2t8", python=python)
        try_engine(sglang, Job(name="test", run_dir="unused", rollout=rollout), "cpu")

    try_with(sglang_python)
    with pytest.raises(Exception, match="has no SGLang"):
        try_with(sys.executable)
