"""A real controller's process and journal, with simulated replicas and a simulated trainer.

They speak the real protocol over real sockets. All the replicas are in one process of their own.
"""

import asyncio
import ctypes
import multiprocessing
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from hpc_rl import load_job
from hpc_rl.cluster.job_env import Placement
from hpc_rl.host.addresses import allow_many_connections
from hpc_rl.launch import lifecycle
from hpc_rl.roles.trainer import start_controller
from hpc_rl.rollout.protocol import messages, requests, wire
from hpc_rl.rollout.protocol.client import BatchShare, ControllerClient
from hpc_rl.rundir.heartbeat import Address
from hpc_rl.rundir.journal.records import Checkpointed, Task
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.load import SHIPPED_JOBS

# As many as a language job reports.
_NAMES = ["reward", "loss", "grad_norm", "lr", "entropy", "logprob_gap", "response_length"]
_NAMES += ["tokens", "clipped_share", "capped_share", "step_s", "wait_s", "train_s", "publish_s"]
METRICS = dict.fromkeys(_NAMES, 1e-5 / 3)


class Engine(Protocol):
    def make(self, task: Task, hand_in: Callable[[bytes], None]) -> None: ...

    def load(self, done: Callable[[], None]) -> None: ...


def new_run(folder: Path, *settings: str) -> RunDir:
    """Or one that is there already. It has no jobs, since its trainer is to fork the replicas."""
    ours = [f"run_dir={folder / 'run'}", "cluster.layout=colocated", "eval.every=0"]
    ours += ["rollout.backend=torch:d1", "trainer.stop_at_reward=null", "trainer.steps=1000000"]
    job = load_job(SHIPPED_JOBS / "cartpole.yaml", [*ours, *settings])
    return lifecycle.start(job, "local", attached=True, show=lambda text: None)


class Trainer:
    def __init__(self, run: RunDir, controller: psutil.Process, launch: str) -> None:
        self.run, self.controller = run, controller
        while not ((heartbeat := run.heartbeat.resolve()) and heartbeat.address.launch == launch):
            assert controller.status() != psutil.STATUS_ZOMBIE, "The controller did not start."
            time.sleep(0.005)
        self.address = heartbeat.address
        self._client = ControllerClient(self.address, run.secret(), 600)
        self._background = self._client.connect_again()
        checkpoints = self._client.ask(requests.Join(0, 1, None), requests.JoinReply).checkpoints
        newest = checkpoints[-1] if checkpoints else None
        self.step = newest.step if newest else 0
        self._client.tell(requests.Restored(newest, {}))
        self._report(None)

    @property
    def peak_mb(self) -> float:
        """Of the controller's resident memory."""
        status = Path(f"/proc/{self.controller.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6

    def train(self, work: Callable[[list[bytes]], None] = lambda groups: None) -> None:
        while not isinstance(
            share := self._client.get_batch(requests.GetBatch(self.step + 1, None)), BatchShare
        ):
            pass
        work(share.groups)
        self.step += 1
        self._report(METRICS)

    def close(self) -> None:
        self._client.close()
        self._background.close()

    def _report(self, metrics: dict | None) -> None:
        self._client.ask(requests.BeginPublish(self.step, "whole"), requests.PublishTarget)
        self._background.tell(requests.SharePublished(self.step, {"weights": str(self.step)}))
        if name := self._client.ask(
            requests.ReportStep(self.step, metrics), requests.StepPlan
        ).checkpoint:
            self._background.tell(requests.ShareSaved(Checkpointed(self.step, name, 0)))


@contextmanager
def trainer_of(run: RunDir) -> Iterator[Trainer]:
    """The controller has one core, and whatever is simulated has the others."""
    first, *others = cores = sorted(os.sched_getaffinity(0))
    place = Placement("simulated", secrets.token_hex(4))
    os.sched_setaffinity(0, [first])
    with _logging_to(run.path.with_name("log")):
        controller = start_controller(run, place)
    os.sched_setaffinity(0, others or cores)
    try:
        with closing(Trainer(run, psutil.Process(controller.pid), place.launch)) as trainer:
            yield trainer
    finally:
        controller.stop()
        os.sched_setaffinity(0, cores)


class Fleet(NamedTuple):
    # The seconds from when all began to dial until the last had been welcomed.
    joined: float
    # How many groups the controller has said are on the disk.
    acknowledged: ctypes.c_long


@contextmanager
def replicas(trainer: Trainer, count: int, new_engine: Callable[[], Engine]) -> Iterator[Fleet]:
    """None does any work before all have joined."""
    context = multiprocessing.get_context("spawn")
    (ours, theirs), acknowledged = context.Pipe(), context.RawValue(ctypes.c_long)
    arguments = trainer.address, trainer.run.secret(), count, new_engine, acknowledged, theirs
    process = context.Process(target=_serve_all, args=arguments)
    process.start()
    theirs.close()
    try:
        yield Fleet(ours.recv(), acknowledged)
    finally:
        process.kill()
        process.join()


@contextmanager
def _logging_to(file: Path) -> Iterator[None]:
    """For the processes that are started meanwhile."""
    with file.open("a") as log, open(os.dup(2)) as terminal:
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), 2)


def _serve_all(address: Address, secret: bytes, count: int, new_engine, acknowledged, pipe) -> None:
    allow_many_connections()

    async def serve() -> None:
        engines, welcomed = [new_engine() for _ in range(count)], asyncio.Barrier(count + 1)
        began = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for index, engine in enumerate(engines):
                dialling = wire.dial(address, "replica", secret)
                group.create_task(_serve(dialling, index, engine, welcomed, acknowledged))
            await welcomed.wait()
            pipe.send(time.perf_counter() - began)

    with suppress(KeyboardInterrupt):
        asyncio.run(serve())


async def _serve(dialling, index: int, engine: Engine, welcomed: asyncio.Barrier, acknowledged):
    outgoing: asyncio.Queue = asyncio.Queue()

    def say(message: messages.FromReplica) -> Callable[..., None]:
        return lambda data=b"": outgoing.put_nowait((message, data))

    async def send_all() -> None:
        while True:
            await channel.send(*await outgoing.get())

    async with dialling as socket, asyncio.TaskGroup() as group:
        channel = wire.Channel(socket, messages.ToReplica, None)
        who = index, str(index), "simulated", os.getpid(), "boot"
        await channel.send(messages.Hello(*who, protocol=messages.PROTOCOL))
        await channel.receive()
        await welcomed.wait()
        group.create_task(send_all())
        group.create_task(channel.keep_alive(60))
        while True:
            match (await channel.receive())[0]:
                case messages.RunTask(task, version):
                    engine.make(task, say(messages.TaskDone(task, version)))
                case messages.LoadWeights(weights):
                    engine.load(say(messages.WeightsLoaded(weights)))
                case messages.Ack():
                    acknowledged.value += 1
