"""The chaos run on real Slurm, whose hosts cache the shared folder as NFS clients do.

After each fault it only looks: no `wait`, `resume` or cron job helps the run. The kinds of fault
take turns, in an order that the seed fixes.
"""

import shutil
import signal
import subprocess
import time
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.killing import OF_THE_TRAINER, SETTINGS, Killer
from hpc_rl.cluster.resources import replica_count
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import OTHER_TRAINER
from tests.runs.trial import language, merged
from tests.slurm.cluster import HOSTS, Cluster
from tests.tiny_llama import save_tiny_llama

# From the end of a fault: until five more steps are trained, and until every job is back.
MOVING_SECONDS = 120
WHOLE_SECONDS = 180
JOB = {
    "trainer": {"zero": 0, "sbatch": {"nodes": "1-2"}},
    "rollout": {
        "workflow": f"{Path(__file__).with_name('ambush.py')}:two_turns",
        "autoscale": {"min": 2, "max": 3},
        # So that no node holds two replicas.
        "sbatch": {"cpus-per-task": 9},
    },
    "cluster": {"silence_limit": 8, "env": {"OMP_NUM_THREADS": "1"}},
    "data": {"eval": "prompts.jsonl"},
}
# The longest outlasts three times the silence limit, when a job is taken for hung.
OUTAGE_SECONDS = (3, 3, 12, 12, 30)
# In the place of a Slurm command. When the count in `calls-left` runs out, it ends its caller,
# who never learns what Slurm answered. Jobs inherit the PATH, so it acts only on the login host.
TRIPWIRE = """#!/bin/sh
[ "$(uname -n)" = login ] || exec /usr/bin/"${0##*/}" "$@"
read -r calls signal <"${0%/*}/calls-left"
echo $((calls - 1)) "$signal" >"${0%/*}/calls-left"
[ "$calls" = 1 ] || exec /usr/bin/"${0##*/}" "$@"
/usr/bin/"${0##*/}" "$@" >/dev/null
echo "${0##*/}" >"${0%/*}/tripped"
kill -s "$signal" $PPID
"""


class ClusterChaos(Killer):
    """Adds the faults of a cluster, and times the run's recovery from each."""

    def __init__(self, cluster, trial, chance):
        super().__init__(trial, chance, (*OF_THE_TRAINER, "replica"))
        self.cluster, self.run = cluster, RunDir(trial.run)
        # By kind of fault: the seconds until the run moved, and until it was whole.
        self.recoveries = defaultdict(list)
        self._wires = cluster.folder / "wires"
        self._wires.mkdir()
        for name in ("squeue", "sbatch", "scancel"):
            (self._wires / name).write_text(TRIPWIRE)
            (self._wires / name).chmod(0o755)

    def faults(self):
        return [
            *(partial(self.strike, victim) for victim in self.victims),
            *(self.kill_submit, self.kill_scale, self.kill_resume, self.kill_wait),
            *(self.preempt, self.crash_node, self.stall_filesystem, self.stop_slurmctld),
        ]

    def candidates(self, kind):
        if kind != "trainer":
            return super().candidates(kind)
        # The job's batch script has become its srun, which has a helper of the same name.
        sruns = [each for each in self.trial.processes() if each.info["name"] == "srun"]
        ours = [each for each in sruns if "trainer" in each.info["cmdline"]]
        return [each for each in ours if each.parent() not in ours]

    def kill_submit(self):
        self.kill_command("submit", "job.yaml", *self._changed_settings())

    def kill_resume(self):
        self.kill_command("resume", "run", *self._changed_settings())

    def kill_scale(self):
        self.kill_command("scale", "run", 5 - replica_count(self.run.state.read().job))
        self.trial.cli("scale", "run", "auto")

    def kill_command(self, *command, calls=None):
        """With SIGKILL, or as a dropped ssh session does, at one of its calls to Slurm."""
        name, tripped = self.chance.choice(["KILL", "HUP"]), self._wires / "tripped"
        path = self.trial.environment["PATH"]
        self.trial.environment["PATH"] = f"{self._wires}:{path}"
        # If it makes fewer calls, it is run again and ended at its first.
        for count in (calls or self.chance.randint(1, 4), 1):
            (self._wires / "calls-left").write_text(f"{count} {name}\n")
            process = self.trial.start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            said = process.communicate()[0]
            if tripped.exists():
                break
            assert not process.returncode, said
        self.trial.environment["PATH"] = path
        self.record(command[0], f"SIG{name} at call {count}, {tripped.read_text().strip()}")
        tripped.unlink()
        self.until_it_trains()

    def kill_wait(self):
        process = self.trial.start("wait", "run", stderr=subprocess.PIPE)
        process.stderr.readline()
        time.sleep(self.chance.random())
        number = self.chance.choice([signal.SIGKILL, signal.SIGHUP])
        (waiter,) = (each for each in self.trial.processes() if "wait" in each.info["cmdline"])
        waiter.send_signal(number)
        process.communicate()
        self.record("wait", number.name)
        self.until_it_trains()

    def preempt(self):
        blocker = self.cluster.take(node := self._busy_node())
        question = ("squeue", "--noheader", "--format=%T", "--jobs", blocker)
        self.trial.until(lambda: self.cluster.run(*question) == "RUNNING")
        self.cluster.run("scancel", blocker)
        self.record("preemption", node)
        self.until_it_trains()

    def crash_node(self):
        self.cluster.control("crash", node := self._busy_node())
        self.cluster.control("boot", node)
        self.record("node crash", node)
        self.until_it_trains()

    def stall_filesystem(self):
        hosts = self.chance.choice([HOSTS, [self._busy_node()]])
        with self.cluster.frozen("bindfs", *hosts):
            time.sleep(seconds := self.chance.choice(OUTAGE_SECONDS))
        self.record("filesystem stall", f"{seconds} s on {', '.join(hosts)}")
        self.until_it_trains()

    def stop_slurmctld(self):
        """A process dies meanwhile, so that the run needs Slurm while it is away."""
        daemon, victim = self.cluster.daemon("login", "slurmctld"), self.chance.choice(self.victims)
        incarnation = self._incarnation()
        daemon.terminate()
        daemon.wait()
        self.chance.choice(self.candidates(victim)).kill()
        time.sleep(seconds := self.chance.choice(OUTAGE_SECONDS))
        self.cluster.run("slurmctld")
        self.record("slurmctld stop", f"{seconds} s, with a killed {victim}")
        # A trainer whose srun was killed trains on until Slurm has heard of it.
        self.until_it_trains(after=incarnation if victim in OF_THE_TRAINER else 0)

    def until_it_trains(self, after=0):
        """In a later incarnation than `after`."""
        began = time.monotonic()
        self.trial.until(lambda: self._incarnation() > after, MOVING_SECONDS)
        target, left = self.trial.step + 5, began + MOVING_SECONDS - time.monotonic()
        self.trial.until(lambda: self.trial.step >= target, left)
        moved = time.monotonic() - began
        self.trial.until(self._is_whole, WHOLE_SECONDS - moved)
        whole = time.monotonic() - began
        self.recoveries[self.kills[-1][0]].append((moved, whole))
        print(f"    moved after {moved:.0f} s, whole after {whole:.0f} s", flush=True)

    def _incarnation(self):
        presence = self.run.heartbeat.resolve()
        return presence.address.incarnation if presence else 0

    def _is_whole(self):
        """The trainer runs with a successor behind it, and every replica has done work for it."""
        time.sleep(0.4)
        state, presence = self.run.state.read(), self.run.heartbeat.resolve()
        replicas = replica_count(state.job)
        listed = self.cluster.queue(self.trial)
        jobs = {job: name for job, name in listed if state.jobs.get(job) != OTHER_TRAINER}
        states = sorted(("_" in job, name) for job, name in jobs.items())
        if not all(job in state.productive for job in jobs if "_" in job):
            return False
        wanted = [(False, "PENDING"), (False, "RUNNING"), *[(True, "RUNNING")] * replicas]
        serving = sum(replica.version is not None for replica in presence.replicas)
        return (states, serving, jobs.get(presence.job_id)) == (wanted, replicas, "RUNNING")

    def _busy_node(self):
        rows = self.cluster.queue(self.trial, "%T %N")
        nodes = self.chance.choice(sorted(row[1] for row in rows if row[0] == "RUNNING"))
        return self.chance.choice(self.cluster.run("scontrol", "show", "hostnames", nodes).split())

    def _changed_settings(self):
        """As they are, or with a change that restarts the trainer, or one for the replicas."""
        job, changed = self.run.state.read().job, self.chance.choice(["", "trainer", "rollout"])
        return [
            f"rollout.backend={job.rollout.backend}",
            f"checkpoint.every={job.checkpoint.every ^ (changed == 'trainer')}",
            f"rollout.timeout={job.rollout.timeout + (changed == 'rollout')}",
        ]


def survive(folder, faults, chance):
    """`folder` gets the run and Slurm's logs, whether it has survived or not."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        # As under nohup. Commands would inherit that, and outlive the SIGHUP meant to end them.
        signal.signal(signal.SIGHUP, lambda *_: None)
    began, model = time.monotonic(), save_tiny_llama(folder / "model")
    with closing(Cluster()) as cluster:
        trial = cluster.trial(merged(merged(language(model), SETTINGS), JOB))
        try:
            chaos = ClusterChaos(cluster, trial, chance)
            # The first fault: `submit` dies once sbatch has queued the trainer.
            chaos.kill_command("submit", "job.yaml", calls=2)
            turns = []
            while len(chaos.kills) < faults:
                turns = turns or chance.sample(chaos.faults(), len(chaos.faults()))
                turns.pop()()
            steps = trial.step + 50
            trial.cli("resume", "run", f"trainer.steps={steps}")
            audit = cluster.until_completed(trial, steps)
            assert not cluster.run("squeue", "--noheader")
            replays = trial.events("republished")
            sizes = [event["ranks"] for event in trial.events("started")]
            identical, scaled = sum(e["identical"] for e in replays), len(trial.events("scaled"))
            # Another number of ranks adds the gradients up in another order.
            assert len(replays) - identical <= 2 * sum(a != b for a, b in pairwise(sizes))
        finally:
            trial.close()
            shutil.copytree(trial.run, folder / "run", symlinks=True)
            shutil.copytree(cluster.folder / "log", folder / "slurm")
    print(f"{len(chaos.kills)} faults in {(time.monotonic() - began) / 60:.0f} minutes: {audit}")
    print(f"{identical} of {len(replays)} republished versions were identical")
    print(f"trainers by their ranks: {dict(Counter(sizes))}; {scaled} changes of the replicas")
    print("fault: count; seconds until it moved and until it was whole, as median (most)")
    for kind, times in sorted(chaos.recoveries.items()):
        spans = (f"{median(each):.0f} ({max(each):.0f})" for each in zip(*times, strict=True))
        print(f"{kind}: {sum(name == kind for name, _ in chaos.kills)}; {'; '.join(spans)}")
