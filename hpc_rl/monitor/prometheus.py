"""Runs as Prometheus metrics."""

import time
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hpc_rl.monitor.listing import RunListing, RunSummary
from hpc_rl.monitor.status import RunState

_LABELS = ["run", "name", "user"]
# By name: the field of a summary, and its meaning. Hours are exported as seconds.
_GAUGES = {
    "step": ("step", "The last step that was trained."),
    "steps": ("steps", "The step at which the run ends."),
    "reward": ("reward", "The last step's reward."),
    "eval_reward": ("eval_reward", "The last evaluation's reward."),
    "eval_failed": ("eval_failed", "The rollouts of the last evaluation that failed."),
    "step_seconds": ("step_s", "The usual time between recent steps."),
    "left_seconds": ("time_left", "Training time until the last step, at that pace."),
    "quiet_seconds": ("quiet_s", "Time since a running run's last start, step or evaluation."),
    "replicas": ("replicas", "The replicas that are connected."),
    "replicas_wanted": ("replicas_wanted", "The replicas that the job asks for."),
    "gpus": ("gpus", "The GPUs that the run holds."),
    "idle_gpus": ("idle_gpus", "Those of them that wait for the trainer or the replicas."),
}
_COUNTERS = {
    "restarts": ("restarts", "Starts of the trainer after the first."),
    "gpu_seconds": ("gpu_hours", "GPU time that the run has held."),
    "idle_gpu_seconds": ("idle_gpu_hours", "The part of it spent waiting."),
    "lost_gpu_seconds": ("lost_gpu_hours", "The part spent on restarts and replays."),
}


class RunCollector(Collector):
    """The metrics of the last listing. Scrapes add no load to Slurm or the filesystem."""

    def __init__(self) -> None:
        self._metrics: list[Metric] = []

    def update(self, listing: RunListing) -> None:
        self._metrics = list(_metrics(listing))

    def collect(self) -> list[Metric]:
        return self._metrics


def _metrics(listing: RunListing) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "hpc_rl_look_timestamp_seconds", "When the runs were read.", time.time()
    )
    yield GaugeMetricFamily(
        "hpc_rl_search_errors", "Folders or queues that gave no answer.", len(listing.errors)
    )
    # Two paths may read alike once they are escaped, and a series that comes twice spoils a file.
    runs = list({tuple(_labels(run)): run for run in listing.runs.values()}.values())
    states = GaugeMetricFamily(
        "hpc_rl_run_state", "1 for the state that the run is in.", labels=[*_LABELS, "state"]
    )
    for run in runs:
        for state in (*get_args(RunState), "unreadable"):
            states.add_metric([*_labels(run), state], run.state == state)
    yield states
    runs = [run for run in runs if run.state != "unreadable"]
    for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, (field, meaning) in table.items():
            metric = kind(f"hpc_rl_run_{name}", meaning, labels=_LABELS)
            factor = 3600 if field.endswith("_hours") else 1
            for run in runs:
                if (value := getattr(run, field)) is not None:
                    metric.add_metric(_labels(run), value * factor)
            yield metric


def _labels(run: RunSummary) -> list[str]:
    return [run.path, run.name, run.user]
