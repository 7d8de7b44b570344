"""A real Slurm cluster, whose hosts see the shared folder through caches of their own."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import psutil

from hpc_rl.rundir.layout import RunDir
from tests.conftest import CHECKOUT
from tests.runs.trial import Trial, merged

TESTBED = CHECKOUT / "tests/testbed/slurm-cluster"
HOSTS = ("login", "n1", "n2", "n3", "n4")


class SlurmTrial(Trial):
    @property
    def step(self):
        """Without parsing, since the chaos run asks often and has thousands."""
        metrics = RunDir(self.run).metrics
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    def until(self, condition, limit=150):
        """A run that has failed is not waited for to the limit."""

        def failed():
            run = RunDir(self.run)
            ending = run.holds_run() and run.state.read().ending
            return ending and ending.state == "failed"

        found = super().until(lambda: condition() or failed(), limit)
        return super().until(condition, 30) if failed() else found


class Cluster:
    def __init__(self, *options):
        # Not under pytest's folder, whose path is too long for a Unix socket.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.folder.chmod(0o755)
        self.trials = []
        self._names = (f"trial-{number}" for number in count())
        self.control("up", "--stale-fs", "--fast", *options)
        self._has_crashed = False
        self._as_started = self._setup()

    def control(self, verb, *arguments):
        if verb == "crash":
            self._has_crashed = True
        command = [TESTBED, verb, self.folder, *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def run(self, *command):
        return self.control("exec", "login", *command).strip()

    def trial(self, job, **changes):
        name = next(self._names)
        trial = SlurmTrial(
            self.folder / "backing" / name,
            merged(merged(job, changes), {"name": name, "cluster": {"executor": "slurm"}}),
            workdir=self.folder / "shared" / name,
            launcher=[TESTBED, "exec", self.folder, "login"],
        )
        self.trials.append(trial)
        return trial

    def as_user(self, user):
        """The start of a command line, for a user with no privileges."""
        uid = {"alice": 61001, "bob": 61002}[user]
        home = self.folder / "home" / user
        identity = [f"--reuid={uid}", "--regid=65534", "--clear-groups"]
        return ["setpriv", *identity, "env", f"HOME={home}", f"USER={user}", f"LOGNAME={user}"]

    def publish_python(self):
        """This interpreter and its packages, where any user of the testbed can read them."""
        parts = {"python": sys.base_prefix, "packages": sysconfig.get_path("purelib")}
        for name, source in (parts | {"checkout": CHECKOUT}).items():
            (self.folder / name).mkdir()
            for host in HOSTS:
                self.control("exec", host, "mount", "-Br", source, self.folder / name)
        return [
            f"LD_LIBRARY_PATH={self.folder}/python/lib",
            f"PYTHONPATH={self.folder}/checkout:{self.folder}/packages",
            "PATH=/usr/bin:/bin",
            f"{self.folder}/python/bin/python{sysconfig.get_python_version()}",
        ]

    def queue(self, trial, fields="%i %T"):
        """The trial's jobs, each as a list of those fields."""
        rows = self.run("squeue", "--noheader", "--array", f"--format=%j {fields}").splitlines()
        return [row.split()[1:] for row in rows if row.startswith(f"{trial.folder.name}-")]

    def take(self, node):
        """Preempt whatever runs there, with a job that holds the node until it is cancelled."""
        options = ["--partition=high", f"--nodelist={node}", "--exclusive", "--output=/dev/null"]
        return self.run("sbatch", "--parsable", *options, "--wrap=sleep 1000")

    def daemon(self, host, name):
        """Such as a host's bindfs, or the login host's slurmctld."""
        init = psutil.Process(int((self.folder / f"{host}.init").read_text()))
        return next(each for each in init.children() if each.name() == name)

    @contextmanager
    def frozen(self, name, *hosts):
        daemons = [self.daemon(host, name) for host in hosts]
        try:
            for daemon in daemons:
                daemon.suspend()
            yield
        finally:
            for daemon in daemons:
                daemon.resume()

    def until_completed(self, trial, steps):
        """By looking only: `hpc-rl wait` would itself repair a run that had lost a job."""
        trial.pace(None)
        trial.until(lambda: trial.events("completed"), limit=300)
        trial.until(lambda: not self.queue(trial))
        return trial.assert_completed(steps)

    def end_test(self):
        """End all that a test has started. pytest shows what is printed if the test has failed."""
        subprocess.run([TESTBED, "exec", self.folder, "login", "squeue", "--long"])
        print((self.folder / "log/slurmctld.log").read_text()[-3000:])
        # So that no successor starts while its predecessor is killed.
        self._cancel_jobs()
        while self.trials:
            trial = self.trials.pop(0)
            trial.close()
            trial.show_logs()

    def is_reusable(self):
        """Whether it is as it was started: no job, and no change to a host or to Slurm's setup."""
        if self._has_crashed:
            return False
        for _ in range(50):
            if not self._cancel_jobs():
                return self._setup() == self._as_started
            time.sleep(0.1)
        return False

    def close(self):
        self.control("down")
        shutil.rmtree(self.folder)

    def _cancel_jobs(self):
        jobs = self.run("squeue", "--noheader", "--format=%A").split()
        if jobs:
            subprocess.run([TESTBED, "exec", self.folder, "login", "scancel", "--quiet", *jobs])
        return jobs

    def _setup(self):
        inits = [(self.folder / f"{host}.init").read_text().strip() for host in HOSTS]
        return (
            [Path("/proc", init, "mountinfo").read_text() for init in inits],
            sorted(self.folder.iterdir()),
            (self.folder / "slurm.conf").read_text(),
            self.run("scontrol", "show", "partitions"),
            self.run("scontrol", "show", "reservations"),
            self.run("sinfo", "--Node", "--format=%N %t %f %G"),
        )


def job_ids(trial, role):
    """Of those that have started, in order."""
    name = "started" if role == "trainer" else "replica_joined"
    return [event["job"] for event in trial.events(name)]
