"""CartPole to a mean return of 450, as whole commands, against Stable-Baselines3 and RLlib."""

import subprocess
from collections.abc import Iterator
from statistics import median

from benchmarks.speed.bench import HPC_RL, Bench, lines_of
from benchmarks.speed.environments import peer_command
from benchmarks.speed.floors import cartpole_floor
from benchmarks.speed.rows import Row, Series, faster
from hpc_rl.spec.load import SHIPPED_JOBS

# Ray listens on every interface, with no password. Here it has only a loopback of its own.
_WITHOUT_A_NETWORK = [
    *("unshare", "--net", "--map-root-user", "sh", "-c"),
    *('PATH=$PATH:/usr/sbin ip link set lo up && RAY_USAGE_STATS_ENABLED=0 exec "$@"', "sh"),
]
# By how many times we are to be faster.
_TARGETS = {("SB3", "defaults"): 3, ("SB3", "ours"): 1, ("RLlib", "defaults"): 6}
_TARGETS |= {("RLlib", "ours"): 1}


def why_ray_cant_run() -> str:
    tried = subprocess.run(
        ["env", *_WITHOUT_A_NETWORK, "true"], capture_output=True, text=True, check=False
    )
    return (tried.stderr.strip() or "unshare failed") if tried.returncode else ""


def cartpole(bench: Bench) -> Iterator[Row]:
    commands = {
        "SB3": peer_command("sb3", "sb3_ppo.py"),
        "RLlib": [*_WITHOUT_A_NETWORK, *peer_command("rllib", "rllib_ppo.py")],
    }
    ours, env_steps, theirs = [], [], {contest: [] for contest in _TARGETS}
    for seed in range(bench.repeats):
        folder, job = bench.new_folder("cartpole"), SHIPPED_JOBS / "cartpole.yaml"
        ours.append(bench.run(folder, HPC_RL, "run", job, "run_dir=run", f"seed={seed}").seconds)
        last = lines_of(folder / "run" / "metrics.jsonl")[-1]
        assert last["reward"] >= 450, last
        env_steps.append(last["env_steps"])
        for (peer, settings), times in theirs.items():
            folder = bench.new_folder(f"{peer}-{settings}")
            times.append(bench.run(folder, *commands[peer], seed, settings).seconds)
    floor = f"{cartpole_floor(bench, median(env_steps)):.2g} s"
    for (peer, settings), times in theirs.items():
        name = f"{peer}, {'its defaults' if settings == 'defaults' else 'our settings'}"
        series = Series(ours, "s"), Series(times, "s", name)
        yield faster("CartPole to 450", *series, _TARGETS[peer, settings], floor)
