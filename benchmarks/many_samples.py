"""`prompts`, `compare` and `report` on a run whose journal has a million samples.

    python -m benchmarks.many_samples DIR

The journal is made up, but written by the real writer. Its samples have been cleared.
"""

import argparse
import os
import random
import shutil
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.speed.bench import HPC_RL
from hpc_rl.lm.data.rows import TRAIN_FILE, Row, encode_row, write_rows
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.learning import learning_metrics
from hpc_rl.rundir.metrics import MetricsWriter
from hpc_rl.rundir.state import Ending, Inputs, State, SubmitOrigin
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.data import DataSettings

GROUP_SIZE, BATCH = 8, 64


def write_run(path: Path, samples: int, rows: int) -> None:
    run, steps, chance = RunDir(path), -(-samples // (GROUP_SIZE * BATCH)), random.Random(0)
    run.make_folders()
    row = encode_row(Row("A question of some length. " * 10, "42", {}, list(range(100))), "")
    write_rows(run.inputs / TRAIN_FILE, [row] * rows)
    local = ClusterSettings(executor="local")
    job = Job(name=path.name, run_dir=str(path), data=DataSettings(train="rows"), cluster=local)
    inputs, origin = Inputs(folder=str(run.inputs), train_items=rows), SubmitOrigin("", "", 1, [])
    run.state.create(State(job=job, inputs=inputs, steps=steps, label="made-up", origin=origin))
    run.end(Ending("completed", ""))
    with closing(Journal(run.journal)) as journal:
        for step in range(1, steps + 1):
            tasks = [records.Task(n, n % rows) for n in range((step - 1) * BATCH, step * BATCH)]
            for task in tasks:
                mean = chance.randrange(GROUP_SIZE + 1) / GROUP_SIZE
                spread = float(mean == 1), float(mean > 0), 0.5, 0 < mean < 1
                summary = records.GroupSummary(task.item, "", GROUP_SIZE, 0, 100, mean, *spread)
                cleared = records.Extent("", 0, 0, 0)
                journal.append(records.IssuedTask(task, 0, step - 1))
                journal.append(records.FinishedTask(task, step - 1, 1, cleared, summary))
            journal.append(records.Batched(step, tasks))
            metrics = learning_metrics(journal.ledger.batches[step], {}, has_filter=False)
            journal.append(records.Trained(step, {"reward": chance.random(), **metrics}))
            journal.append(records.BatchesReleased(max(0, step - 100)))
            if step % 20 == 0 or step == steps:
                journal.prepare_commit()()
        MetricsWriter(run, journal.ledger).close()


def measure(*arguments: object) -> str:
    began = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = [HPC_RL, *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, **quiet).pid, 0)
    assert status == 0, command
    return f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss / 1024:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    print("| samples | rows | `prompts --json` | `compare` of two | `report` of two |")
    for samples, rows in ((10**5, 7_500), (10**6, 7_500), (10**6, 125_000)):
        one, other = (folder / f"{name}-{samples}-{rows}" for name in "ab")
        # In a process of its own, or its memory would count as that of the commands.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_run, one, samples, rows).result()
        shutil.copytree(one, other)
        commands = [("prompts", one, "--json"), ("compare", one, other)]
        commands.append(("report", one, other, "-o", folder / "comparison.html"))
        print(f"| {samples:,} | {rows:,} | {' | '.join(measure(*each) for each in commands)} |")


if __name__ == "__main__":
    main()
