"""How long the commands of a login node take, against importing torch."""

import sys
from collections.abc import Iterator

from benchmarks.speed.bench import HPC_RL, Bench
from benchmarks.speed.rows import Row, Series, share
from hpc_rl.spec.load import SHIPPED_JOBS


def commands(bench: Bench) -> Iterator[Row]:
    folder = bench.new_folder("commands")
    bench.run(folder, HPC_RL, "run", SHIPPED_JOBS / "cartpole.yaml", "run_dir=run")
    job = [SHIPPED_JOBS / "gsm8k.yaml", "cluster.executor=slurm"]
    timed = {
        "bare": [sys.executable, "-c", "pass"],
        "torch": [sys.executable, "-c", "import torch"],
        "`--help`": [HPC_RL, "--help"],
        "`status`": [HPC_RL, "status", "run"],
        "`submit --dry-run`": [HPC_RL, "submit", "--dry-run", *job],
    }
    # In turns, so that all meet the same machine. The first turn fills the caches.
    _, *turns = (
        [bench.seconds(folder, *command) for command in timed.values()]
        for _ in range(1 + 3 * bench.repeats)
    )
    times = dict(zip(timed, zip(*turns, strict=True), strict=True))
    torch, floor = Series(times.pop("torch"), "s", "importing torch"), Series(times.pop("bare"))
    for name, seconds in times.items():
        yield share(name, Series(seconds, "s"), torch, f"{floor.median:.2g} s", at_most=1 / 3)
