"""A working directory with one job in it, driven through the `hpc-rl` command as a user would."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

COMMAND = Path(sys.executable).with_name("hpc-rl")

# A step takes a few milliseconds.
CARTPOLE = {
    "env": {"id": "CartPole-v1", "copies": 2, "fragment_steps": 8},
    "rollout": {"restart_delay": 0},
    "trainer": {"steps": 12, "batch_size": 2, "passes": 1, "minibatches": 1},
    "eval": {"episodes": 2},
    "callbacks": ["mine.py:Pace"],
}
FIGURES = {"step", "time", "reward", "loss", "grad_norm", "staleness_max"}
FIGURES |= {"step_s", "wait_s", "train_s", "publish_s", "peak_memory"}
PROMPTS = [f"Say {number}." for number in range(6)]


def language(model):
    return {
        "model": str(model),
        "data": {"train": "prompts.jsonl"},
        "rollout": {
            "reward": "mine.py:counted",
            "group_size": 2,
            "restart_delay": 0,
            "sampling": {"max_new_tokens": 4},
        },
        "trainer": {"steps": 3, "batch_size": 2, "lr": 1e-3},
        "callbacks": ["mine.py:Pace"],
    }


def merged(base, changes):
    both = {k: merged(base[k], v) for k, v in changes.items() if isinstance(base.get(k), dict)}
    return base | changes | both


class Trial:
    """`folder` is where the test sees the files, and `workdir` where the commands do."""

    def __init__(self, folder, job, workdir=None, launcher=()):
        self.folder, self.workdir, self.launcher = folder, workdir or folder, launcher
        self.run = folder / "run"
        self.environment = dict(os.environ)
        self._followers = []
        folder.mkdir(exist_ok=True)
        (folder / "job.yaml").write_text(json.dumps({"run_dir": "run", **job}))
        rows = (json.dumps({"prompt": prompt, "answer": "1"}) for prompt in PROMPTS)
        (folder / "prompts.jsonl").write_text("\n".join(rows))
        shutil.copy(Path(__file__).with_name("mine.py"), folder)

    def start(self, *arguments, **options):
        inside = ["env", f"--chdir={self.workdir}"] if self.launcher else []
        command = [*self.launcher, *inside, COMMAND, *map(str, arguments)]
        where = None if self.launcher else self.folder
        return subprocess.Popen(command, cwd=where, env=self.environment, text=True, **options)

    def cli(self, *arguments, status=0):
        process = self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        try:
            out, err = process.communicate()
        finally:
            process.kill()
        assert process.returncode == status, out + err
        return subprocess.CompletedProcess(arguments, status, out, err)

    def follow(self, *arguments):
        """Start `hpc-rl run` in the background. `finish` waits for it."""
        with (self.folder / "terminal").open("a") as terminal:
            options = {"stdout": terminal, "stderr": terminal, "process_group": 0}
            self._followers.append(self.start("run", "job.yaml", *arguments, **options))
        return self._followers[-1]

    def finish(self, status=0):
        """Returns all that the terminal has shown."""
        self.pace(None)
        found = self._followers.pop().wait()
        terminal = (self.folder / "terminal").read_text()
        assert found == status, terminal
        return terminal

    def pace(self, order):
        """Tell the `Pace` callback to go "slow", to "hold-N" after step N, or to run freely."""
        if order:
            (self.folder / f"pace-{order}").touch()
        for file in self.folder.glob("pace-*"):
            if file.name != f"pace-{order}":
                file.unlink()

    def status(self):
        return json.loads(self.cli("status", "run", "--json").stdout)

    def rollouts(self):
        return list(map(json.loads, self.cli("rollouts", "run", "--json").stdout.splitlines()))

    def lines(self, name):
        return self.notes(f"run/{name}")

    def notes(self, name):
        try:
            text = (self.folder / f"{name}.jsonl").read_text()
        except FileNotFoundError:
            return []
        return list(map(json.loads, text.split("\n")[:-1]))

    def events(self, name):
        return [line for line in self.lines("events") if line["event"] == name]

    @property
    def step(self):
        return len(self.lines("metrics"))

    def until(self, condition, limit=150):
        deadline = time.monotonic() + limit
        while not (found := condition()):
            if self._followers and self._followers[-1].poll() is not None:
                deadline = min(deadline, time.monotonic() + 10)
            assert time.monotonic() < deadline, f"It did not come about: {self.status()}"
            time.sleep(0.1)
        return found

    def until_step(self, step):
        self.until(lambda: self.step >= step)

    def until_it_moves_on(self):
        self.until_step(self.step + 2)

    def processes(self, role=None):
        """All that the trial has started, however detached, since they keep their directory."""
        found = []
        for process in psutil.process_iter(["cwd", "cmdline", "name"]):
            words = process.info["cmdline"] or []
            in_role = role is None or words[2:4] == ["hpc_rl.roles.main", role]
            if in_role and process.info["cwd"] == str(self.workdir) and process.pid != os.getpid():
                found.append(process)
        return found

    def kill(self, role, number=signal.SIGKILL):
        victim = self.processes(role)[-1]
        victim.send_signal(number)
        return victim

    def kill_everything(self):
        """As a power cut would: none lives to see another go."""
        while processes := self.processes():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(number)

    def assert_completed(self, steps):
        """Every step once, every promise kept, and nothing left running. Returns the audit."""
        assert self.status()["state"] == "completed"
        assert [line["step"] for line in self.lines("metrics")] == list(range(1, steps + 1))
        audit = json.loads(self.cli("audit", "run", "--json").stdout)
        assert audit["ok"] and audit["steps"] == steps
        self.assert_no_process_left()
        return audit

    def assert_no_process_left(self):
        self.until(lambda: not self.processes(), limit=20)

    def close(self):
        self.kill_everything()
        for follower in self._followers:
            follower.wait()

    def show_logs(self):
        """pytest shows them if the test has failed."""
        logs = [*self.run.glob("logs/*/*"), *self.folder.glob("terminal")]
        for log in sorted(filter(Path.is_file, logs)):
            print(f"==> {log.name} <==\n{log.read_text(errors='replace')[-4000:]}")
