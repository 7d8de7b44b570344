"""A run with a slow simulator grows from one replica, loses nodes, and grows again, on Slurm.

Its simulator and its trainer sleep, as if each process had a GPU of its own. Fixed sizes are then
measured in the same run, with `hpc-rl scale`. It needs root.

Usage: python -m benchmarks.sizing.growth
"""

import time
from contextlib import closing

from hpc_rl.rundir.layout import RunDir
from tests.runs.trial import CARTPOLE
from tests.slurm.cluster import Cluster

# A step has 8 tasks of 0.4 s, and 0.6 s of training.
JOB = {
    "env": {"id": "mine.py:sleepy", "kwargs": {"seconds": 0.025}},
    "rollout": {"autoscale": {"max": 12}, "max_staleness": 2, "sbatch": {"gpus-per-node": 1}},
    "trainer": {"steps": 10**5, "batch_size": 8, "sbatch": {"gpus-per-node": 1, "nodelist": "n1"}},
    "cluster": {"silence_limit": 8},
    "eval": {"every": 0},
    "callbacks": ["mine.py:SharedWork"],
}
SECONDS = 15


def at_work(trial):
    heartbeat = RunDir(trial.run).heartbeat.resolve()
    return sum(each.version is not None for each in heartbeat.replicas) if heartbeat else 0


def rate(trial, what):
    """Steps a second, from now."""
    began = time.time()
    time.sleep(SECONDS)
    ends = [line["time"] for line in trial.lines("metrics") if line["time"] > began]
    found = (len(ends) - 1) / (ends[-1] - ends[0])
    print(f"{what}: {at_work(trial)} replica(s), {found:.2f} steps a second", flush=True)
    return found


def until_settled(trial, seconds=30):
    while True:
        before = len(trial.events("scaled")), at_work(trial)
        time.sleep(seconds)
        if before == (len(trial.events("scaled")), at_work(trial)):
            return


def main():
    with closing(Cluster()) as cluster, closing(cluster.trial(CARTPOLE, **JOB)) as trial:
        (trial.folder / "work").write_text("0.6")
        trial.cli("submit", "job.yaml")
        trial.until(lambda: trial.events("scaled"))
        until_settled(trial)
        own, chosen = rate(trial, "by itself"), at_work(trial)

        blockers = [cluster.take(node) for node in ("n2", "n3", "n4")]
        trial.until(lambda: at_work(trial) <= 3)
        rate(trial, "with three of the four nodes taken")
        cluster.run("scancel", *blockers)
        trial.until(lambda: at_work(trial) >= chosen)
        rate(trial, "with the nodes back")

        fixed = []
        for count in (12, 8, 6, 4):
            trial.cli("scale", "run", count)
            trial.until(lambda count=count: at_work(trial) == count)
            fixed.append(rate(trial, "fixed"))
        print(*(event["reason"] for event in trial.events("scaled")), sep="\n")
        print(f"By itself it had {own / max(fixed):.0%} of the best fixed size's throughput.")
        print(trial.cli("audit", "run").stdout)


if __name__ == "__main__":
    main()
