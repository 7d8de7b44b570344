"""`hpc-rl eval`: a model's rollouts on a job's held-out prompts, and their scores."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.errors import BadInput
from hpc_rl.launch.inputs import Show
from hpc_rl.launch.lifecycle import needed_to_evaluate
from hpc_rl.lm.data.rows import EVAL_FILE, Row, RowFile
from hpc_rl.lm.prepare import prepare
from hpc_rl.lm.rollout.evaluation import evaluation_stats
from hpc_rl.lm.sample import Sample
from hpc_rl.rundir.scores import EvaluationSize, evaluation_metrics
from hpc_rl.scripting.rollout_controller import RolloutController
from hpc_rl.spec.job import Job
from hpc_rl.stats import MetricValues, Stats, merge


def score(job: Job, limit: int | None, show: Show) -> tuple[list[Sample], MetricValues]:
    """On `data.eval`, or else `data.train`. `limit` is for each data set."""
    if not job.rollout.reward and job.rollout.workflow == "rlvr":
        raise BadInput("rollout.reward is missing. Name gsm8k, math, or your own file.py:name.")
    rows = list(_rows(job, limit, show))
    # There is no trainer to share the machine with, or to stay in step with.
    rollout = replace(
        job.rollout, max_staleness=0, max_concurrent=job.rollout.max_concurrent or 256
    )
    # A batch's worth of failures in a row is taken for a bug. Hard prompts time out together.
    trainer = replace(job.trainer, batch_size=len(rows))
    controller = RolloutController(replace(job, rollout=rollout, trainer=trainer))
    try:
        # The work begins with the first replica.
        with suppress(TimeoutError):
            controller.initialize(role="eval", timeout=0)
        show(f"Scoring {len(rows)} prompts. `hpc-rl status {controller.path}` shows the replicas.")
        results = controller.rollout_batch(rows, is_eval=True)
    finally:
        controller.destroy()
    parts: list[Stats] = []
    for row, result in zip(rows, results, strict=True):
        if result:
            rollouts = [list(each) for _, each in groupby(result, lambda sample: sample.rollout_id)]
            parts.append(evaluation_stats(rollouts, row.dataset, job.eval))
    samples = [sample for result in results for sample in result or ()]
    size = EvaluationSize(Counter(row.dataset for row in rows), job.eval.samples, job.eval.pass_at)
    metrics = evaluation_metrics(merge(parts), size, {})
    return samples, metrics | {"rejected": results.count(None)}


def _rows(job: Job, limit: int | None, show: Show) -> Iterator[Row]:
    data = job.data
    if not (data and (data.eval or data.train or job.has_seeds_as_tasks)):
        raise BadInput("There are no prompts to evaluate on. Name data.eval.")
    if not data.eval:
        data = replace(data, eval=data.train, eval_split=data.train_split)
    with tempfile.TemporaryDirectory(prefix="hpc-rl-eval-") as folder:
        bare = replace(job, data=replace(data, train=None), serve=needed_to_evaluate(job))
        prepare(bare, Path(folder), show)
        rows, taken = RowFile(Path(folder, EVAL_FILE)), Counter[str]()
        for row in map(rows.__getitem__, range(len(rows))):
            taken[row.dataset] += 1
            if limit is None or taken[row.dataset] <= limit:
                yield row
