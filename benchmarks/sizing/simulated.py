"""A simulated cluster of 4,096 GPUs, on which a run of 1,024 uses the real decision functions.

Nodes have 8 GPUs and are given whole. The scheduler goes by priority, then by arrival, and
backfills around a reservation for the first job that waits. Nothing is preempted. Training and
rollouts scale without loss, and every start of a job costs five minutes.

Usage: python -m benchmarks.sizing.simulated
"""

import math
from dataclasses import dataclass
from statistics import median

from benchmarks.sizing.other_users import LOADS, other_jobs
from hpc_rl.cluster import scaling
from hpc_rl.spec.sections.rollout import AutoscaleSettings

NODES, TRAINER_SIZES, REPLICAS, SEEDS = 512, range(8, 33), 96, 15
# In node-seconds. At the full size a step takes a minute, and the run twelve hours.
TRAINING, ROLLOUTS, STEPS = 32 * 60, 96 * 55, 720
HOUR, TICK, START = 3600, 60, 300
WARM_UP, TIME_LIMIT, TIME_MIN, IDLE_LIMIT = 72 * HOUR, 24 * HOUR, HOUR / 2, 1800
OTHERS = (1, 1, 1, 2, 2, 4, 4, 8, 16, 32), (HOUR, 24 * HOUR)


@dataclass(eq=False)
class SimulatedJob:
    rank: int
    least: int
    most: int
    lasts: float
    shortest: float
    nodes: int = 0
    began: float = math.inf

    def works(self, now):
        return self.nodes and now >= self.began + START


class Scheduler:
    def __init__(self, arrivals):
        self.now, self.queued, self.running = 0.0, [], []
        self._arrivals = list(arrivals)[::-1]

    def submit(self, least, most, lasts=TIME_LIMIT, shortest=None, rank=1):
        self.queued.append(SimulatedJob(rank, least, most, lasts, shortest or lasts))
        return self.queued[-1]

    def cancel(self, job):
        if job:
            job.lasts = 0
            self.queued = [each for each in self.queued if each is not job]

    def has_ended(self, job):
        return not job or self.now >= job.began + job.lasts or not job.lasts

    def tick(self):
        self.now += TICK
        while self._arrivals and self._arrivals[-1].arrives <= self.now:
            other = self._arrivals.pop()
            self.submit(other.size, other.size, other.lasts, rank=0 if other.outranks else 2)
        self.running = [job for job in self.running if not self.has_ended(job)]
        free, window, spare = NODES - sum(job.nodes for job in self.running), None, 0
        for job in sorted(self.queued, key=lambda job: job.rank):
            if job.least > free:
                window, spare = (window, spare) if window else self._reserve(job, free)
            elif not window or job.least <= spare or job.shortest <= window:
                is_in_gap = window and job.least > spare
                job.nodes = min(job.most, spare if window and not is_in_gap else free, free)
                job.began, job.lasts = self.now, min(job.lasts, window) if is_in_gap else job.lasts
                free, spare = free - job.nodes, spare - job.nodes * (not is_in_gap)
                self.running.append(job)
        self.queued = [job for job in self.queued if not job.nodes]

    def _reserve(self, job, free):
        """How long until it can start, and how many nodes it then leaves."""
        for each in sorted(self.running, key=lambda each: each.began + each.lasts):
            if (free := free + each.nodes) >= job.least:
                return each.began + each.lasts - self.now, free - job.least
        raise AssertionError("It is larger than the cluster.")


def fixed(slurm):
    """The node-seconds that it has used."""
    nodes = TRAINER_SIZES[-1] + REPLICAS
    job = slurm.submit(nodes, nodes)
    step = max(TRAINING / TRAINER_SIZES[-1], ROLLOUTS / REPLICAS)
    while slurm.now < job.began + START + STEPS * step:
        slurm.tick()
    return nodes * (slurm.now - job.began)


def sizing_itself(slurm):
    limits, last, replicas = AutoscaleSettings(max=REPLICAS), scaling.Scaling(REPLICAS), []
    trainer = larger = None
    done = used = alone = 0.0
    totals = scaling.Measurement(0, 0, 0, 0, 0)
    while done < STEPS:
        if larger and larger.nodes:
            slurm.cancel(trainer)
            trainer, larger = larger, None
        if slurm.has_ended(trainer) and alone <= IDLE_LIMIT:
            trainer = slurm.submit(TRAINER_SIZES[0], TRAINER_SIZES[-1])
        for job in replicas[last.replicas :]:
            slurm.cancel(job)
        replicas = [*replicas, *[None] * last.replicas][: last.replicas]
        # New replicas are queued behind the trainer's start.
        for number, job in enumerate(replicas if trainer.nodes else ()):
            replicas[number] = (
                slurm.submit(1, 1, shortest=TIME_MIN) if slurm.has_ended(job) else job
            )
        slurm.tick()
        ours = [job for job in (trainer, larger, *replicas) if not slurm.has_ended(job)]
        used += TICK * sum(job.nodes for job in ours)
        serving = [n for n, job in enumerate(replicas) if job in ours and job.works(slurm.now)]
        alone = alone + TICK if trainer.nodes and not serving else 0
        if alone > IDLE_LIMIT:
            slurm.cancel(trainer)
        if not (serving and trainer in ours and trainer.works(slurm.now)):
            continue
        training, rollouts = TRAINING / trainer.nodes, ROLLOUTS / len(serving)
        done += (steps := TICK / max(training, rollouts))
        now = steps, TICK, steps * training, TICK * len(serving), steps * ROLLOUTS
        totals = scaling.Measurement(*map(sum, zip(totals, now, strict=True)))
        if totals.steps >= 3:
            have = scaling.CurrentReplicas(last.replicas, serving, most_useful=10**6)
            last = scaling.next_scaling(limits, last, have, totals)
            least = scaling.larger_trainer(
                TRAINER_SIZES, trainer.nodes, totals, REPLICAS, STEPS - done, START
            )
            if bool(least) != bool(larger):
                slurm.cancel(larger)
                larger = slurm.submit(least, TRAINER_SIZES[-1]) if least else None
            totals = scaling.Measurement(0, 0, 0, 0, 0)
    return used


def measure(load, way, seed):
    slurm = Scheduler(other_jobs(load, NODES, *OTHERS, until=30 * 24 * HOUR, seed=seed))
    while slurm.now < WARM_UP:
        slurm.tick()
    used = way(slurm)
    return (slurm.now - WARM_UP) / HOUR, used * 8 / HOUR


def main():
    print(f"Simulated. Medians of {SEEDS} seeds, with the least and the most.")
    for load, share in LOADS.items():
        pairs = [[measure(load, way, n) for way in (fixed, sizing_itself)] for n in range(SEEDS)]
        speeds = [whole[0] / own[0] for whole, own in pairs]
        costs = [own[1] / whole[1] - 1 for whole, own in pairs]
        hours = [median(pair[way][0] for pair in pairs) for way in (0, 1)]
        print(
            f"{load} ({share:.0%}): fixed {hours[0]:.1f} h, sizing itself {hours[1]:.1f} h; "
            f"{median(speeds):.2f} ({min(speeds):.2f} to {max(speeds):.2f}) times as fast, for "
            f"{median(costs):+.0%} ({min(costs):+.0%} to {max(costs):+.0%}) GPU-hours"
        )


if __name__ == "__main__":
    main()
