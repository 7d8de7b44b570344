"""`hpc-rl bench`: a job's trainer alone, on this machine, with made-up samples."""

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hpc_rl.cluster.executors.local import current_origin
from hpc_rl.cluster.job_env import clean_environment
from hpc_rl.cluster.resources import options_for, trainer_ranks
from hpc_rl.cluster.slurm.options import mentions_gpus
from hpc_rl.errors import BadInput, RunError
from hpc_rl.host import addresses
from hpc_rl.host.children import Child
from hpc_rl.launch.inputs import use_cache
from hpc_rl.lm.model.files import fetch_config, fetch_model
from hpc_rl.roles import bench as rank_program
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.trainer import check_parallel_ranks
from hpc_rl.stats import MetricValues

_PROMPT_TOKENS = 256


def bench(job: Job, steps: int, random_weights: bool, profile: Path | None) -> MetricValues:
    if not (job.model and job.data):
        raise BadInput("bench measures the trainer of a language job, and this job has no model.")
    ranks, gpus = trainer_ranks(job), len(current_origin().gpus)
    # Otherwise a login node would train a large model, once for each rank.
    if not gpus and mentions_gpus(options_for(job, "trainer")):
        raise BadInput(
            "The job's trainer asks for GPUs, but this machine has none. Run this on a GPU node, "
            "for example under srun."
        )
    if 0 < gpus < ranks:
        raise BadInput(
            f"The job has {ranks} trainer ranks, but this machine has {gpus} GPU(s). "
            f"Add trainer.sbatch.nodes=1 trainer.sbatch.gpus-per-node={gpus}."
        )
    check_parallel_ranks(job.trainer, ranks)
    if profile and (os.path.lexists(profile) or not profile.absolute().parent.is_dir()):
        raise BadInput(f"--profile {profile} must be a new file, in a folder that exists.")
    use_cache(job.cluster.cache)
    fetch = fetch_config if random_weights else lambda *model: fetch_model(*model).folder
    request = rank_program.BenchRequest(
        # A group of one has no advantages, and would be skipped.
        replace(job, trainer=replace(job.trainer, skip_flat_groups=False)),
        str(fetch(job.model, job.trust_remote_code)),
        ranks,
        steps,
        job.data.max_prompt_tokens or _PROMPT_TOKENS,
        random_weights,
        str(profile.absolute()) if profile else None,
    )
    with tempfile.TemporaryDirectory(prefix="hpc-rl-bench-") as folder:
        return _run_ranks(request, Path(folder))


def _run_ranks(request: rank_program.BenchRequest, folder: Path) -> MetricValues:
    (folder / rank_program.REQUEST).write_bytes(msgspec.json.encode(request))
    origin = current_origin()
    environment = clean_environment() | {
        "CUDA_VISIBLE_DEVICES": ",".join(origin.gpus),
        "OMP_NUM_THREADS": str(max(1, origin.cores // request.ranks)),
        "GLOO_SOCKET_IFNAME": addresses.interface_of(addresses.LOOPBACK),
    }
    command = [sys.executable, "-uPm", rank_program.__name__, str(folder)]
    with ExitStack() as running:
        children = []
        for rank in range(request.ranks):
            children.append(Child([*command, str(rank)], env=environment, stdout=2))
            running.callback(children[-1].stop)
        # One that has failed would leave the others waiting.
        while None in (codes := [child.poll() for child in children]) and not any(codes):
            time.sleep(0.1)
    if (failure := folder / rank_program.FAILURE).exists():
        raise RunError(failure.read_text())
    if any(codes):
        raise RunError(
            f"A rank ended with status {next(filter(None, codes))}. See its output above."
        )
    return msgspec.json.decode((folder / rank_program.RESULT).read_bytes(), type=MetricValues)
