"""One rank of `hpc-rl bench`: `python -m hpc_rl.roles.bench FOLDER RANK`."""

import sys
from pathlib import Path
from statistics import median

import msgspec

from hpc_rl.errors import BadInput, RunError
from hpc_rl.host.memory import keep_freed_memory, raise_gc_threshold
from hpc_rl.roles.process_setup import KERNELS, MODULES, use_node_caches
from hpc_rl.spec.job import Job
from hpc_rl.stats import MetricValues

# The files through which the command and its ranks talk.
REQUEST, RESULT, FAILURE = "request.json", "result.json", "failure.txt"


class BenchRequest(msgspec.Struct):
    """What the ranks are to measure."""

    job: Job
    model: str
    ranks: int
    steps: int
    prompt_tokens: int
    random_weights: bool
    profile: str | None


def measure(request: BenchRequest, rank: int, folder: Path) -> MetricValues:
    """The first step, which compiles and fills the optimizer's state, is not timed."""
    import torch
    from torch.distributed import FileStore  # type: ignore[attr-defined]

    from hpc_rl.lm.training.made_up import made_up_group
    from hpc_rl.lm.training.objective import LanguageObjective
    from hpc_rl.train.backends.base import create_backend
    from hpc_rl.train.learner import Learner
    from hpc_rl.train.ranks import join_ranks

    job, store = request.job, FileStore(str(folder / "store"), request.ranks)
    ranks = join_ranks(rank, request.ranks, rank, store, job.trainer.step_timeout)
    backend = create_backend(job.trainer, ranks)
    torch.manual_seed(job.seed)
    objective = LanguageObjective(
        Path(request.model),
        job.trainer,
        job.rollout.sampling,
        job.trust_remote_code,
        sharding=backend.sharding,
        random_weights=request.random_weights,
    )
    learner = Learner(objective, backend, job.trainer, job.seed)
    vocabulary, data = objective.network.config.get_text_config().vocab_size, backend.mesh.data
    groups = [
        made_up_group(number, job, request.prompt_tokens, vocabulary)
        for number in range(data.rank, job.trainer.batch_size, data.size)
    ]

    def step() -> MetricValues:
        learner.update(groups)
        if learner.skip_reason:
            raise RunError(f"A step was skipped, so its time means nothing. {learner.skip_reason}")
        return learner.speed

    first, *timed = [step() for _ in range(1 + request.steps)]
    if request.profile:
        with torch.profiler.profile() as profile:
            step()
        if rank == 0:
            profile.export_chrome_trace(request.profile)
    ranks.close()
    return {
        "tokens_per_s": median(each["tokens_per_s"] or 0 for each in timed),
        "mfu": first["mfu"] and median(each["mfu"] or 0 for each in timed),
        "peak_memory": max(each["peak_memory"] or 0 for each in (first, *timed)),
    }


def main(folder: Path, rank: int) -> None:
    raise_gc_threshold()
    keep_freed_memory()
    use_node_caches(*MODULES, *KERNELS)
    request = msgspec.json.decode((folder / REQUEST).read_bytes(), type=BenchRequest)
    try:
        metrics = measure(request, rank, folder)
    except (BadInput, RunError) as error:
        (folder / FAILURE).write_text(str(error))
        sys.exit(1)
    if rank == 0:
        (folder / RESULT).write_bytes(msgspec.json.encode(metrics))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
