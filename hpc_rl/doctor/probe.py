"""What the doctor's job runs on each of its nodes: `python -m hpc_rl.doctor.probe RUN ROLE…`.

The nodes talk through files, so that a broken network spoils only its own checks.
"""

import math
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import msgspec
from filelock import FileLock
from msgspec import Struct

from hpc_rl.cluster.executors import JobRefused, JobRequest, SchedulerUnavailable
from hpc_rl.cluster.job_env import current_placement
from hpc_rl.cluster.resources import options_for
from hpc_rl.cluster.slurm.executor import SlurmExecutor
from hpc_rl.cluster.slurm.options import mentions_gpus
from hpc_rl.errors import RunError, SandboxError
from hpc_rl.fs.atomic import is_listed, listing, write_atomic
from hpc_rl.host import addresses
from hpc_rl.rundir.layout import RunDir
from hpc_rl.sandbox.process import try_sandbox
from hpc_rl.spec.sections.backend import server_engine
from hpc_rl.weights.broadcast.group_spec import configure_nccl

_TIMEOUT_SECONDS = 120
_CONTESTED_NAMES = 50
_FIND_NCCL = """
from importlib.metadata import distributions
print(*(f"{d.name}=={d.version}" for d in distributions() if str(d.name).startswith("nvidia-nccl")))
"""


class Finding(Struct, frozen=True):
    """The result of one of the doctor's checks, and how to fix a fault."""

    # A note is a limit that runs can live with.
    verdict: Literal["ok", "note", "fault"]
    topic: str
    text: str
    fix: str = ""


class ProbeReport(Struct):
    """One node's findings so far."""

    findings: list[Finding] = []
    complete: bool = False


def report_of(run: RunDir, rank: int) -> ProbeReport:
    names = [name for name in listing(run.inputs) if name.startswith(f"report-{rank}-")]
    if not names:
        return ProbeReport()
    return msgspec.json.decode((run.inputs / names[-1]).read_bytes(), type=ProbeReport)


class NodeProbe:
    """The checks that one node runs, alone or with the other. Each yields its findings."""

    def __init__(self, run: RunDir, roles: list[str]) -> None:
        self._run = run
        self._roles = roles
        self._state = run.state.read()
        self._job = self._state.job
        self._place = current_placement()
        self._host = socket.gethostname()
        # Ours and the first node's, once each has reached the other.
        self._addresses: tuple[str, str] | None = None
        self._gpus = 0

    def checks(self) -> dict[str, Callable[[], Iterator[Finding]]]:
        alone = {
            "interpreter": self._interpreter,
            "engine": self._engine,
            "scratch": self._scratch,
            "sandbox": self._sandbox,
            "sbatch": self._sbatch,
            "GPUs": self._count_gpus,
        }
        together = {
            "filesystem": self._delay,
            "locks": self._locks,
            "network": self._reach,
            "collective": self._collective,
        }
        # Last, since compiling may take longer than the other node would wait.
        slow = {"attention": self._attention, "server": self._server}
        return alone | (together if self._place.ranks > 1 else {}) | slow

    def _interpreter(self) -> Iterator[Finding]:
        try:
            found = [f"{name} {metadata.version(name)}" for name in ("torch", "deepspeed")]
            yield Finding("ok", "interpreter", f"{sys.executable} has {' and '.join(found)}.")
        except metadata.PackageNotFoundError as error:
            text = f"{sys.executable} on {self._host} has no {error.name}."
            yield Finding("fault", "interpreter", text, "Install hpc-rl there: `make install-gpu`.")

    def _engine(self) -> Iterator[Finding]:
        rollout = self._job.rollout
        if "rollout" not in self._roles or not (engine := server_engine(rollout)):
            return
        python = rollout.python or sys.executable
        command = [python, "-P", "-c", engine.find_package]
        if shutil.which(python) and not subprocess.run(command, capture_output=True).returncode:
            yield Finding("ok", engine.title, f"{python} has it.")
            yield from self._same_nccl(engine.title, python)
        else:
            fix = "Set rollout.python to an interpreter that has it, and that the nodes can see."
            yield Finding("fault", engine.title, f"{python} on {self._host} can't import it.", fix)

    def _same_nccl(self, title: str, engine_python: str) -> Iterator[Finding]:
        """NCCL refuses a peer of another release."""
        if self._job.weights.via != "broadcast":
            return
        ours, theirs = (
            subprocess.check_output([python, "-P", "-c", _FIND_NCCL], text=True).strip()
            for python in (sys.executable, engine_python)
        )
        if ours and theirs and ours != theirs:
            text = f"The trainer has {ours} and {title} {theirs}, so no broadcast can join them."
            fix = f"Run `{sys.executable} -m pip install --no-deps {theirs}`, or use delta."
            yield Finding("fault", "NCCL", text, fix)

    def _scratch(self) -> Iterator[Finding]:
        named = os.path.expanduser(os.path.expandvars(self._job.weights.scratch or ""))
        folder = (named if "rollout" in self._roles else "") or tempfile.gettempdir()
        try:
            if "$" in folder:
                raise OSError("that variable is not set there")
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as private:
                FileLock(Path(private, "lock"), fallback_to_soft=False).acquire(timeout=5)
            free = shutil.disk_usage(folder).free // 10**9
            text = f"{folder} on {self._host} has {free} GB free, and locks."
            yield Finding("ok", "scratch", text)
        except (OSError, NotImplementedError) as error:
            text = f"{folder} on {self._host} can't be written or locked: {error}"
            fix = "Set weights.scratch or TMPDIR to a node's own disk."
            yield Finding("fault", "scratch", text, fix)

    def _sandbox(self) -> Iterator[Finding]:
        if "rollout" not in self._roles or self._job.env:
            return
        try:
            runtime = try_sandbox(self._job.sandbox)
        except SandboxError as error:
            problem, _, fix = str(error).rpartition("\n")
            verdict: Literal["fault", "note"] = "fault" if self._job.names_sandbox else "note"
            yield Finding(verdict, "sandbox", f"On {self._host}: {problem}", fix)
            return
        is_isolated = self._job.sandbox.isolation == "required"
        text = f"{self._host} runs a model's programs with {runtime}."
        yield Finding("ok" if is_isolated else "note", "sandbox", text)

    def _sbatch(self) -> Iterator[Finding]:
        if self._job.cluster.is_confined or self._place.rank:
            return
        try:
            SlurmExecutor(self._run).forecast_start(self._state, JobRequest("trainer"))
            yield Finding("ok", "sbatch", "Compute nodes can submit jobs.")
        except (JobRefused, SchedulerUnavailable) as error:
            text = f"{self._host} can't submit jobs: {error}"
            yield Finding("fault", "sbatch", text, "Set cluster.jobs_may_submit: false.")

    def _count_gpus(self) -> Iterator[Finding]:
        if not mentions_gpus(options_for(self._job, "trainer")):
            text = f"The {self._roles[0]} job asks for none, so none was tried."
            yield Finding("note", "GPUs", text)
            return
        import torch

        if not torch.cuda.is_available():
            built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
            text = f"{self._host} has some, but torch, built for {built}, can use none."
            fix = "Install a torch that fits the driver, or load CUDA in cluster.setup."
            yield Finding("fault", "GPUs", text, fix)
            return
        (torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")).sum().item()
        self._gpus, device = torch.cuda.device_count(), torch.cuda.get_device_properties(0)
        text = f"{self._host} has {device.name}, with {device.total_memory // 2**30}G."
        yield Finding("ok", "GPUs", text)

    def _attention(self) -> Iterator[Finding]:
        if not (self._gpus and "trainer" in self._roles and not self._job.env):
            return
        from hpc_rl.lm.check.gpu_trials import try_attention

        fix = "Load a C compiler, with Python's headers, in cluster.setup."
        yield _tried(
            "attention", "compile the trainer's kernel", partial(try_attention, "cuda"), fix
        )

    def _server(self) -> Iterator[Finding]:
        engine = server_engine(self._job.rollout)
        if not (self._gpus and "rollout" in self._roles and engine):
            return
        from hpc_rl.lm.check.gpu_trials import try_engine

        trial = partial(try_engine, engine, self._job, "cuda")
        yield _tried(engine.title, "start a server and sample a token", trial, engine.needs)

    def _delay(self) -> Iterator[Finding]:
        """Half of a round trip, on one node's clock."""
        self._exchange("ready", True)
        began = time.monotonic()
        if self._place.rank:
            self._post("pong", self._fetch("ping"))
            return
        self._post("ping", True)
        self._fetch("pong")
        delay, limit = (time.monotonic() - began) / 2, self._job.cluster.silence_limit
        text = f"Another node finds a new file after {delay:.2f} s."
        if delay < limit / 4:
            yield Finding("ok", "filesystem", text)
        else:
            fix = f"Move run_dir, or set cluster.silence_limit: {math.ceil(8 * delay)}."
            yield Finding("fault", "filesystem", text, fix)

    def _locks(self) -> Iterator[Finding]:
        """Runs rely on exclusive creation alone, since flock may hold only within a node."""
        self._exchange("set", True)
        won = 0
        for number in range(_CONTESTED_NAMES):
            with suppress(FileExistsError):
                (self._run.inputs / f"folder-{number}").mkdir()
                won += 1
            with suppress(FileExistsError):
                (self._run.inputs / f"file-{number}").touch(exist_ok=False)
                won += 1
        if won + self._exchange("won", won) == 2 * _CONTESTED_NAMES:
            yield Finding("ok", "locks", "Of two nodes that create one name, only one succeeds.")
        else:
            text = "Two nodes could each create the same name, so a run's leases would not hold."
            yield Finding("fault", "locks", text, "Put run_dir on NFS, Lustre, GPFS or the like.")

    def _reach(self) -> Iterator[Finding]:
        hosts, reached = [], None
        try:
            hosts = addresses.own_addresses(self._job.cluster.interface)
        except RunError as error:
            yield Finding("fault", "network", str(error))
        with addresses.listener(loopback=False) as listener:
            mine = [self._host, hosts, listener.getsockname()[1]]
            name, theirs, port = self._exchange("listening", mine)
            for host in (host for host in theirs if not addresses.is_own(host)):
                with suppress(OSError), socket.create_connection((host, port), 10) as connection:
                    reached = connection.getsockname()[0], host
                    break
            if self._exchange("reached", bool(reached)) and reached:
                self._addresses = reached[0], reached[1 if self._place.rank else 0]
        if reached:
            route = f"{reached[1]}, through {addresses.interface_of(reached[0])}"
            yield Finding("ok", "network", f"{self._host} reaches {name} at {route}.")
        elif theirs:
            text = f"{self._host} can't reach {name} at {', '.join(theirs)}."
            fix = "Set cluster.interface to a network that all nodes share, with no firewall."
            yield Finding("fault", "network", text, fix)

    def _collective(self) -> Iterator[Finding]:
        on_gpus = self._exchange("gpus", self._gpus) and self._gpus
        if not self._addresses:
            return
        import torch
        import torch.distributed as dist

        (own, first), rank = self._addresses, self._place.rank
        backend, device = ("nccl", "cuda") if on_gpus else ("gloo", "cpu")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", addresses.interface_of(own))
        # Otherwise a collective that hangs ends the whole process.
        os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
        configure_nccl(self._job)
        listener, limit = addresses.listener(loopback=False), timedelta(seconds=_TIMEOUT_SECONDS)
        port = listener.getsockname()[1]
        theirs = self._exchange("store", port)
        try:
            store = dist.TCPStore(  # type: ignore[attr-defined]
                first,
                theirs if rank else port,
                2,
                is_master=not rank,
                timeout=limit,
                master_listen_fd=None if rank else listener.detach(),
            )
            dist.init_process_group(backend, store=store, rank=rank, world_size=2, timeout=limit)
            dist.all_reduce(total := torch.full([2**20], rank + 1.0, device=device))
            if not bool((total == 3).all()):
                raise RuntimeError("The sum is wrong.")
            yield Finding("ok", "collective", f"Two nodes add up a tensor over {backend}.")
        except RuntimeError as error:
            fix = "Set cluster.interface. NCCL_DEBUG: INFO in cluster.env says more."
            yield Finding("fault", "collective", f"{backend} fails on {self._host}: {error}", fix)
        self._exchange("summed", True)

    def _exchange(self, name: str, value: Any) -> Any:
        """Returns the other node's value."""
        self._post(f"{name}-{self._place.rank}", value)
        return self._fetch(f"{name}-{1 - self._place.rank}")

    def _post(self, name: str, value: Any) -> None:
        write_atomic(self._run.inputs / name, msgspec.json.encode(value), durable=False)

    def _fetch(self, name: str) -> Any:
        path, deadline = self._run.inputs / name, time.monotonic() + _TIMEOUT_SECONDS
        while not is_listed(path):
            if time.monotonic() > deadline:
                raise TimeoutError(f"The other node's file did not show in {_TIMEOUT_SECONDS} s.")
            time.sleep(0.02)
        return msgspec.json.decode(path.read_bytes())


def _tried(topic: str, what: str, trial: Callable[[], None], fix: str) -> Finding:
    try:
        trial()
    except Exception as error:
        return Finding("fault", topic, f"{socket.gethostname()} can't {what}: {error}", fix)
    return Finding("ok", topic, f"{socket.gethostname()} can {what}.")


def main() -> None:
    path, *roles = sys.argv[1:]
    run, report, rank = RunDir(path), ProbeReport(), current_placement().rank
    checks = NodeProbe(run, roles).checks()
    for serial, (topic, check) in enumerate(checks.items(), 1):
        try:
            report.findings += check()
        except Exception as error:
            fix = "`hpc-rl doctor` can't explain this error. Show it to the site's admins."
            report.findings.append(Finding("fault", topic, f"{type(error).__name__}: {error}", fix))
        # After each, so that a check which kills the job loses none before it.
        report.complete = serial == len(checks)
        write_atomic(run.inputs / f"report-{rank}-{serial:02d}", msgspec.json.encode(report))
    # A collective that has failed may never close.
    os._exit(0)


if __name__ == "__main__":
    main()
