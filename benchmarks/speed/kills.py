"""A real run of 4 replicas, with SIGKILL for one every 20 steps and for the trainer once in 100."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.bench import HPC_RL, Bench, lines_of
from benchmarks.speed.rows import Row, Series, share
from hpc_rl.fs.lines import last_lines
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.load import SHIPPED_JOBS

# The 100 steps after the warm-up are timed. The trainer dies halfway between two checkpoints.
WARM_UP, STEPS = 5, 105
VICTIMS = {10: 0, 30: 1, 50: 2, 65: "trainer", 70: 3, 90: 0}
_SETTINGS = ["run_dir=run", f"trainer.steps={STEPS}", "trainer.stop_at_reward=null", "eval.every=0"]
# A replica's restart_delay stands for a wait in the queue.
_SETTINGS += ["rollout.backend=torch:d4", "rollout.restart_delay=0", "checkpoint.every=10"]
_SLOW = [f"env.id={Path(__file__).with_name('slow_cartpole.py')}:slow_cartpole"]
_SLOW += ["modules.default.hidden=[256,256]"]


def kills(bench: Bench) -> Iterator[Row]:
    for work, settings, target in (
        ("kills in a run with a slow simulator", _SLOW, 0.95),
        ("kills in CartPole, where a step is shorter than an import", [], 0.85),
    ):
        # In turns, so that a change in the machine's speed meets both alike.
        rates = [steps_a_second(bench, settings, each) for each in [{}, VICTIMS] * bench.repeats]
        calm = Series(rates[::2], "steps a second", "undisturbed")
        yield share(work, Series(rates[1::2], "steps a second"), calm, at_least=target)


def steps_a_second(bench: Bench, settings: list[str], victims: dict) -> float:
    folder = bench.new_folder("kills" if victims else "calm")
    run, job = RunDir(folder / "run"), SHIPPED_JOBS / "cartpole.yaml"
    command = [HPC_RL, "run", job, *_SETTINGS, *settings]
    with (folder / "out").open("w") as out:
        options = {"cwd": folder, "env": bench.environment, "stdout": out, "stderr": out}
        process = subprocess.Popen(command, **options)
    dead: set[int] = set()
    for step, victim in victims.items():
        while (pid := _pid_after(run, step, victim)) in (None, *dead):
            assert process.poll() is None, f"The run in {folder} ended before step {step}'s kill."
            time.sleep(0.02)
        os.kill(pid, signal.SIGKILL)
        dead.add(pid)
    assert process.wait() == 0, f"The run in {folder} failed."
    bench.run(folder, HPC_RL, "audit", "run")
    ends = [line["time"] for line in lines_of(run.metrics)]
    return (STEPS - WARM_UP) / (ends[-1] - ends[WARM_UP - 1])


def _pid_after(run: RunDir, step: int, victim: int | str) -> int | None:
    lines, presence = last_lines(run.metrics), run.heartbeat.resolve()
    if not (presence and lines and lines[-1]["step"] >= step):
        return None
    if victim == "trainer":
        return presence.trainer.pid
    return next((each.pid for each in presence.replicas if each.index == victim), None)
