"""`hpc-rl eval` for a control job: playing episodes with saved modules, in this process."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from threading import Event

from hpc_rl.control.policies.policy import Policy
from hpc_rl.control.policies.spaces import Spaces
from hpc_rl.control.prepare import SavedWeights, initial_weights, write_initial_module
from hpc_rl.control.rollout.environment import as_bad_input
from hpc_rl.control.rollout.policy_mapping import resolve_mapping
from hpc_rl.control.rollout.runner import EnvRunner
from hpc_rl.fs.atomic import is_listed
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.scores import EvaluationSize, evaluation_metrics
from hpc_rl.spec.job import Job
from hpc_rl.stats import MetricValues, merge, metrics_of

Show = Callable[[str], None]


def score(
    job: Job, weights: Path | None, count: int | None, show: Show
) -> tuple[list[MetricValues], MetricValues]:
    """The metrics of each episode, and of all. A run of the job evaluates on the same episodes."""
    assert job.env
    mapping, policies = resolve_mapping(job), {}
    for name, source in _sources(job, weights, show).items():
        show(f"{name}: {source.folder if source else 'fresh weights'}")
        policies[name] = _policy(job, name, mapping.spaces[name], source)
    runner, numbers = EnvRunner(job, mapping), range(count or job.eval.episodes)
    with as_bad_input(f"An episode of {job.env.id} failed."):
        episodes = [runner.episode(policies, number, Event()) for number in numbers]
    parts = [runner.stats(episode) for episode in episodes]
    rewards = ({name: each for name, each in part.items() if name != "count"} for part in parts)
    size = EvaluationSize({"": len(episodes)})
    return list(map(metrics_of, rewards)), evaluation_metrics(merge(parts), size, {})


def _sources(job: Job, weights: Path | None, show: Show) -> dict[str, SavedWeights | None]:
    """`weights`, or else those that the job starts from, or else those that its run ended with."""
    final = RunDir(job.run_dir).final
    if not weights:
        starts = {name: initial_weights(job, name) for name in job.modules}
        if not is_listed(final):
            return starts
        if any(starts.values()):
            show(
                f"These are the job's initial weights. For the trained ones, add --weights {final}"
            )
            return starts
    saved = SavedWeights("--weights", weights) if weights else SavedWeights("run_dir", final)
    fix = "Name a set with all the job's modules in --weights."
    return {name: saved.module(name, fix) for name in job.modules}


def _policy(job: Job, name: str, spaces: Spaces, source: SavedWeights | None) -> Policy:
    if not source:
        with tempfile.TemporaryDirectory(prefix="hpc-rl-eval-") as folder:
            write_initial_module(job, name, spaces, None, Path(folder))
            return Policy.load(folder)
    source.description_for(name, spaces)
    with source.key_in_errors(), as_bad_input(f"The network of {source.folder} failed."):
        return Policy.load(source.folder, job.modules[name].network)
