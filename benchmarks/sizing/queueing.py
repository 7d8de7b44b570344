"""The same training on real Slurm among other users' jobs: as one allocation, and sizing itself.

The testbed has 16 GPUs, of which the whole run takes 10. The others' jobs take 1 to 4 for 20 to
60 s. All are in one partition, with backfill and no preemption. The simulator and the trainer
sleep, as if each process had a GPU of its own. It needs root.

Usage: python -m benchmarks.sizing.queueing [--seed N] [LOAD]...
"""

import argparse
import threading
import time
from contextlib import closing

from benchmarks.sizing.other_users import LOADS, other_jobs
from tests.runs.trial import CARTPOLE, merged
from tests.slurm.cluster import Cluster

STEPS, GPUS, WARM_UP = 50, 16, 60
# A step has 8 tasks of 0.8 s, and 2 s of training that the ranks share.
JOB = {
    "env": {"id": "mine.py:sleepy", "kwargs": {"seconds": 0.05}},
    "rollout": {"backend": "torch:d8", "max_staleness": 2, "sbatch": {"gpus-per-task": 1}},
    "trainer": {"steps": STEPS, "batch_size": 8, "sbatch": {"gpus-per-node": 1}},
    "cluster": {"silence_limit": 8, "sbatch": {"time": "10", "nice": 1000}},
    "eval": {"every": 0},
    "callbacks": ["mine.py:SharedWork"],
}
WAYS = {
    "fixed": {"trainer": {"sbatch": {"nodes": 2}}, "cluster": {"layout": "het"}},
    "sizing itself": {
        "trainer": {"sbatch": {"nodes": "1-2"}},
        "rollout": {"autoscale": {"max": 8}},
    },
}


def play(cluster, jobs, began, done):
    """Those that came during the warm-up are submitted at once, with what is left of them."""
    for job in jobs:
        early = max(0, WARM_UP - job.arrives)
        if done.wait(max(0, began + job.arrives - WARM_UP - time.time())):
            return
        if job.lasts > early:
            options = [f"--gpus-per-node={job.size}", f"--nice={0 if job.outranks else 2000}"]
            options += ["--time=1", "--output=/dev/null", f"--wrap=sleep {job.lasts - early:.0f}"]
            cluster.run("sbatch", *options)


def measure(load, way, seed):
    """The seconds from submission to the last step, and the GPU-seconds that Slurm gave."""
    jobs, done = other_jobs(load, GPUS, (1, 2, 3, 4), (20, 60), 3600, seed), threading.Event()
    with (
        closing(Cluster()) as cluster,
        closing(cluster.trial(merged(CARTPOLE, JOB), **way)) as trial,
    ):
        (trial.folder / "work").write_text("2")
        player = threading.Thread(target=play, args=(cluster, jobs, time.time(), done))
        player.start()
        try:
            time.sleep(3)
            trial.cli("submit", "job.yaml")
            began = looked = time.time()
            used = 0.0
            while trial.step < STEPS:
                time.sleep(1)
                # Each of the run's tasks has one GPU and one CPU.
                held = sum(
                    int(n) for state, n in cluster.queue(trial, "%T %C") if state == "RUNNING"
                )
                used, looked = used + held * (time.time() - looked), time.time()
        finally:
            done.set()
            player.join()
        cluster.until_completed(trial, STEPS)
    return looked - began, used


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", default=LOADS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for load in options.loads:
        (fixed_s, fixed_gpu), (own_s, own_gpu) = (
            measure(load, way, options.seed) for way in WAYS.values()
        )
        print(
            f"{load} ({LOADS[load]:.0%}): fixed {fixed_s:.0f} s and {fixed_gpu / 3600:.3f} "
            f"GPU-hours; sizing itself {own_s:.0f} s and {own_gpu / 3600:.3f}; "
            f"{fixed_s / own_s:.2f} times as fast, for {own_gpu / fixed_gpu - 1:+.0%} GPU-hours",
            flush=True,
        )


if __name__ == "__main__":
    main()
