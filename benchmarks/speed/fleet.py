"""What one controller on one core takes in, journals and hands to the trainer."""

import multiprocessing
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import psutil

from benchmarks.speed.bench import Bench
from benchmarks.speed.rows import Row, Series, share
from benchmarks.speed.simulated import Fleet, Trainer, new_run, replicas, trainer_of

MANY, FEW = 1024, 16
SMALL = 8 * 1024
_COPIED_AT_ONCE = 2**20
# Or whoever comes next would write faster, into the pages that have just been freed.
_SETTLING_SECONDS = 3
# A socket's buffers hold up to 1 MB, whatever the size of a group.
_BOUNDED_MB = MANY


class Load(NamedTuple):
    size: int
    batch_size: int
    steps: int

    @property
    def groups(self) -> int:
        return self.batch_size * self.steps


class Flow(NamedTuple):
    groups_a_second: float
    cpu_a_group: float
    joined: float


class Passage(NamedTuple):
    """Each is in megabytes, or in those a second."""

    into_journal: float
    out_to_trainer: float
    memory: float


class Instant:
    """An engine that takes no time."""

    def __init__(self, size: int) -> None:
        self._data = _noise(size)

    def make(self, task, hand_in) -> None:
        hand_in(self._data)

    def load(self, done) -> None:
        done()


def small_groups(bench: Bench) -> Iterator[Row]:
    load = Load(SMALL, batch_size=4 * MANY, steps=8)
    runs = [(flow(bench, MANY, load), flow(bench, FEW, load)) for _ in range(bench.repeats)]
    many, few = zip(*runs, strict=True)
    floor = f"{1e6 * plain_copy(bench, load) / SMALL:,.0f} a second"
    rate = Series([each.groups_a_second for each in many], "a second")
    yield Row("1,024 simulated replicas: groups of 8 KB", rate, at_least=2000, floor=floor)
    ours = Series([1e6 * each.cpu_a_group for each in many], "µs")
    theirs = Series([1e6 * each.cpu_a_group for each in few], "µs", "16 replicas")
    yield share("the controller's CPU time a group", ours, theirs, at_most=1.5)
    yield Row("until all have joined", Series([each.joined for each in many], "s"), at_most=10)


def large_groups(bench: Bench) -> Iterator[Row]:
    for load in (Load(2 * 10**6, 256, 4), Load(200 * 10**6, 3, 4)):
        runs = [(passage(bench, load), plain_copy(bench, load)) for _ in range(bench.repeats)]
        passages, copies = zip(*runs, strict=True)
        into, out, memory = zip(*passages, strict=True)
        plain = Series(copies, "MB/s", "a plain copy")
        work = f"groups of {load.size // 10**6} MB, until they are synced"
        yield share(work, Series(into, "MB/s"), plain, "the plain copy", at_least=0.5)
        yield share("from there to the trainer", Series(out, "MB/s"), plain)
        yield Row("the controller's memory", Series(memory, "MB"), at_most=_BOUNDED_MB)


def flow(bench: Bench, count: int, load: Load) -> Flow:
    """Of a whole run: every group also reaches the trainer, and every version every replica."""
    with _under(load, bench, count, staleness=2) as (trainer, fleet):
        began, cpu = time.perf_counter(), sum(trainer.controller.cpu_times()[:2])
        for _ in range(load.steps):
            trainer.train()
        seconds, cpu = time.perf_counter() - began, sum(trainer.controller.cpu_times()[:2]) - cpu
    return Flow(load.groups / seconds, cpu / load.groups, fleet.joined)


def passage(bench: Bench, load: Load) -> Passage:
    """All groups are sent at once, and then the trainer takes them."""
    with _under(load, bench, MANY, staleness=load.steps) as (trainer, fleet):
        began = time.perf_counter()
        while fleet.acknowledged.value < load.groups:
            assert trainer.controller.status() != psutil.STATUS_ZOMBIE, "The controller has failed."
            time.sleep(0.02)
        synced = time.perf_counter()
        for _ in range(load.steps):
            trainer.train()
        taken, megabytes = time.perf_counter(), load.groups * load.size / 1e6
        return Passage(megabytes / (synced - began), megabytes / (taken - synced), trainer.peak_mb)


@contextmanager
def _under(load: Load, bench: Bench, count: int, staleness: int) -> Iterator[tuple[Trainer, Fleet]]:
    folder, engine = bench.new_folder(f"fleet-{count}-{load.size}"), partial(Instant, load.size)
    settings = [f"trainer.batch_size={load.batch_size}", f"trainer.steps={load.steps}"]
    run = new_run(folder, *settings, f"rollout.max_staleness={staleness}")
    with trainer_of(run) as trainer, replicas(trainer, count, engine) as fleet:
        yield trainer, fleet
    shutil.rmtree(run.journal)
    time.sleep(_SETTLING_SECONDS)


def plain_copy(bench: Bench, load: Load) -> float:
    """The megabytes a second from another process's socket to a file, with one sync at the end."""
    file, total = bench.new_folder("copy") / "bytes", load.size * load.groups
    with socket.create_server(("127.0.0.1", 0)) as listener, file.open("wb", 0) as target:
        context = multiprocessing.get_context("spawn")
        sender = context.Process(target=_pour, args=(listener.getsockname(), total))
        sender.start()
        connection, _ = listener.accept()
        began, buffer = time.perf_counter(), memoryview(bytearray(_COPIED_AT_ONCE))
        with connection:
            while size := connection.recv_into(buffer):
                target.write(buffer[:size])
        os.fsync(target.fileno())
        seconds = time.perf_counter() - began
    sender.join()
    copied = file.stat().st_size
    file.unlink()
    time.sleep(_SETTLING_SECONDS)
    return copied / 1e6 / seconds


def _pour(address: tuple[str, int], total: int) -> None:
    with socket.create_connection(address) as connection:
        for _ in range(total // _COPIED_AT_ONCE):
            connection.sendall(_noise(_COPIED_AT_ONCE))


@cache
def _noise(size: int) -> bytes:
    return os.urandom(size)
