import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

from hpc_rl.errors import BadInput
from hpc_rl.launch.estimates import estimate_resources
from hpc_rl.launch.inputs import stage_inputs
from hpc_rl.spec.load import job_layers

BILLION = 10**9


def job(*settings):
    return job_layers(None, ["trainer.sbatch.gpus-per-node=8", *settings]).to_job()


@pytest.mark.parametrize(
    ("settings", "gigabytes"),
    [
        # The ZeRO paper's 2 + 2 + 12 bytes a parameter, each stage dividing one more of them.
        (["trainer.zero=0"], 16),
        (["trainer.zero=1"], 4 + 12 / 8),
        (["trainer.zero=2"], 2 + 14 / 8),
        (["trainer.zero=3"], 16 / 8),
        (["trainer.zero=2", "trainer.offload=optimizer"], 2),
        (["trainer.lora.rank=8"], 2),
    ],
)
def test_a_ranks_memory_follows_the_zero_stage(settings, gigabytes):
    assert estimate_resources(job(*settings), BILLION, steps=10).rank == gigabytes * BILLION


def test_the_disk_holds_each_checkpoint_and_export_that_is_kept():
    few, more = (
        estimate_resources(each, BILLION, 100).disk
        for each in (job(), job("checkpoint.keep=3", "checkpoint.export_every=50"))
    )
    assert more - few == (12 + 2 * 2) * BILLION


def test_a_model_that_will_not_fit_is_warned_of_before_it_is_downloaded(tmp_path, monkeypatch):
    said, size = [], shutil.disk_usage(tmp_path).total * 1000
    files = [SimpleNamespace(rfilename="model.safetensors", size=size)]
    listed = SimpleNamespace(siblings=files, safetensors=None)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: listed)

    def download(*_, **__):
        raise OSError(f"asked after {len(said)} lines")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr("hpc_rl.lm.prepare.call_isolated", lambda *_: (None, []))
    settings = ["model=lab/giant", "data.train=lab/rows", "cluster.gpu_memory=80G"]
    with pytest.raises(BadInput, match="asked after 5 lines"):
        stage_inputs(job(*settings, f"run_dir={tmp_path}/run"), tmp_path, said.append)
    fixes = ["checkpoint.keep", "trainer.zero", "t of rollout.backend", "cluster.cache"]
    assert all(fix in line for fix, line in zip(fixes, said[1:], strict=True))
