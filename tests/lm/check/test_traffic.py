import pytest

from hpc_rl.lm.check.traffic import estimate_traffic
from hpc_rl.spec.job import Job, WeightsSettings
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.trainer import LoraSettings, TrainerSettings


@pytest.mark.parametrize(
    ("via", "trainer", "estimate", "advice"),
    [
        ("disk", {}, "96 node(s) read 6.14 TB", "delta"),
        ("disk", {"lr": 1e-4}, "64 GB in bfloat16", "broadcast"),
        ("delta", {"precision": "float32"}, "read 12.3 TB", "broadcast"),
        ("delta", {}, "only what changes", None),
        ("broadcast", {}, "are broadcast", None),
        ("disk", {"lora": LoraSettings()}, "only the LoRA adapter", None),
    ],
)
def test_heavy_traffic_gets_the_way_that_spares_the_filesystem(via, trainer, estimate, advice):
    job = Job(
        name="j",
        run_dir="",
        rollout=RolloutSettings(backend="sglang:d96t8"),
        trainer=TrainerSettings(**trainer),
        weights=WeightsSettings(via=via),
        cluster=ClusterSettings(executor="slurm"),
    )
    found, advised = estimate_traffic(job, 32 * 10**9)
    assert estimate in found
    assert f"weights.via: {advice}" in advised if advice else not advised
    assert not estimate_traffic(job, 10**8)[1]
