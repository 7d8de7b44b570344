"""What publishing adds to the memory of each of two ZeRO 3 ranks, beside what it may add.

It may add two buckets, the largest tensor, and one copy of the rank's own shard. This measures the
peak of resident memory, on CPUs, in a fresh pair of processes for each way.

Usage: python -m benchmarks.publishing_memory [MODEL]
"""

import ctypes
import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUCKET = 32 * 2**20
RANKS = 2


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def publish(way, export, ranks, folder):
    from hpc_rl.spec.job import Job
    from hpc_rl.spec.sections.cluster import ClusterSettings
    from hpc_rl.weights.broadcast.sender import Sender
    from hpc_rl.weights.buckets import plan_buckets
    from hpc_rl.weights.disk.writer import Writer

    if way != "broadcast":
        writer = Writer(
            export, BUCKET, ranks.rank, ranks.size, "pageable" if way == "delta" else None
        )
        for version in range(2):
            writer.copy(as_delta=way == "delta" and version > 0)
            (published := folder / str(version)).mkdir(parents=True, exist_ok=True)
            writer.write(published)
    elif ranks.rank == 0:
        job = Job(name="memory", run_dir="", cluster=ClusterSettings(executor="local"))
        sender = Sender(job, folder, ranks.device, ThreadPoolExecutor(1))
        sender.set_buckets(plan_buckets(export, BUCKET), keep_copies=False)
        sender.send(None)()
    else:
        for bucket in plan_buckets(export, BUCKET):
            bucket.visit(None)


def measure(rank, way, model, folder):
    import torch.distributed as dist

    from hpc_rl.lm.training.objective import LanguageObjective
    from hpc_rl.spec.sections.rollout import Sampling
    from hpc_rl.spec.sections.trainer import TrainerSettings
    from hpc_rl.train.backends.base import create_backend
    from hpc_rl.train.learner import Learner
    from hpc_rl.train.ranks import join_ranks

    ranks = join_ranks(rank, RANKS, rank, dist.FileStore(str(folder / "store"), RANKS), 600)
    settings = TrainerSettings(zero=3, precision="bfloat16")
    backend = create_backend(settings, ranks)
    objective = LanguageObjective(model, settings, Sampling(), sharding=backend.sharding)
    learner = Learner(objective, backend, settings, seed=0)
    export = learner.objective.export()
    sizes = [backend.sharding.meta_like(each).nbytes for each in learner.objective.parameters()]
    allowed = 2 * BUCKET + max(sizes) + sum(sizes) / RANKS
    # Memory that is free but still resident would hide what is added.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    publish(way, export, ranks, folder)
    added = resident("VmHWM") - before
    print(
        f"{way}, rank {rank}: {added / 1e6:.0f} MB added, of {allowed / 1e6:.0f} MB allowed",
        flush=True,
    )
    ranks.barrier()


def main():
    from hpc_rl.lm.model.files import fetch_model

    model = fetch_model(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    for way in ("disk", "delta", "broadcast"):
        with (
            tempfile.TemporaryDirectory() as folder,
            multiprocessing.get_context("spawn").Pool(RANKS) as pool,
        ):
            pool.starmap(measure, [(r, way, model.folder, Path(folder)) for r in range(RANKS)], 1)


if __name__ == "__main__":
    main()
