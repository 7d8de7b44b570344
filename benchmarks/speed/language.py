"""GRPO on SmolLM2-135M, against TRL: the same model, precision, batch and order of rows."""

import json
import shutil
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.speed.bench import HPC_RL, Bench, lines_of, write_lines
from benchmarks.speed.environments import peer_command
from benchmarks.speed.floors import language_floor
from benchmarks.speed.rows import Row, Series, faster, share
from hpc_rl import load_job
from hpc_rl.lm.model.files import fetch_model
from hpc_rl.rollout.data_order import DataOrder
from hpc_rl.spec.load import SHIPPED_JOBS

JOB = SHIPPED_JOBS / "arithmetic.yaml"
ARITHMETIC_STEPS, GSM8K_STEPS = 12, 4
_PROMPT_TOKENS = range(248, 265)
# The held-out rewards of two runs of one trainer differ by about as much.
_SAME_REWARD = 0.95


class Trained(NamedTuple):
    folder: Path
    metrics: list[dict]
    memory: int

    @property
    def steps(self) -> list[float]:
        """From the end of each step to that of the next, so all that lies between counts."""
        return [after["time"] - before["time"] for before, after in pairwise(self.metrics)]


def arithmetic(bench: Bench) -> Iterator[Row]:
    runs: dict[str, list[Trained]] = {"TRL": [], "ours": [], "unskipped": []}
    rewards: dict[str, list[float]] = {"TRL": [], "ours": []}
    for seed in range(bench.repeats):
        settings = [f"seed={seed}", f"trainer.steps={ARITHMETIC_STEPS}"]
        runs["TRL"].append(train_trl(bench, settings))
        runs["ours"].append(train_ours(bench, settings))
        runs["unskipped"].append(train_ours(bench, [*settings, "trainer.skip_flat_groups=false"]))
        for name, found in rewards.items():
            found.append(_held_out_reward(bench, runs[name][-1].folder / "final"))
        for each in runs.values():
            _clear_weights(each[-1])
    seconds = {name: [fmean(run.steps) for run in each] for name, each in runs.items()}
    peer, floor = Series(seconds["TRL"], "s", "TRL"), _floor(bench, runs["unskipped"][0])
    yield faster("arithmetic, a step", Series(seconds["ours"], "s"), peer, 2.5)
    unskipped = Series(seconds["unskipped"], "s")
    yield faster("the same, with no group skipped", unskipped, peer, None, floor)
    ours, theirs = Series(rewards["ours"]), Series(rewards["TRL"], name="TRL")
    yield share(
        f"held-out reward after {ARITHMETIC_STEPS} steps", ours, theirs, at_least=_SAME_REWARD
    )
    bound = {} if bench.gpu else {"at_most": 1.3}
    yield share("its host memory", _memory(runs["ours"]), _memory(runs["TRL"], "TRL"), **bound)


def gsm8k(bench: Bench) -> Iterator[Row]:
    rows = write_lines(bench.new_folder("gsm8k") / "rows.jsonl", _long_prompts(bench))
    settings = [f"data.train={rows}", f"trainer.steps={GSM8K_STEPS}", "trainer.lr=1e-6"]
    settings += ["trainer.batch_size=2", "rollout.group_size=8"]
    settings += ["rollout.sampling.max_new_tokens=16"]
    settings += [f"rollout.reward={Path(__file__).with_name('rewards.py')}:scattered"]
    theirs, ours = train_trl(bench, settings), train_ours(bench, settings)
    assert not any(line["frac_reward_zero_std"] for line in theirs.metrics)
    assert not any(line["flat_share"] for line in ours.metrics)
    steps = Series(ours.steps, "s"), Series(theirs.steps, "s", "TRL")
    yield faster("GSM8K, a step", *steps, 5, _floor(bench, ours))
    yield share("its host memory", _memory([ours]), _memory([theirs], "TRL"))
    for run in (theirs, ours):
        _clear_weights(run)


def train_ours(bench: Bench, settings: list[str]) -> Trained:
    folder = bench.new_folder("ours")
    settings = [*settings, "run_dir=run", "eval.every=0", f"trainer.precision={bench.precision}"]
    if bench.gpu:
        settings += ["rollout.sbatch.gpus=1"]
    cost = bench.run(folder, HPC_RL, "run", JOB, *settings)
    return Trained(folder / "run", lines_of(folder / "run" / "metrics.jsonl"), cost.memory)


def train_trl(bench: Bench, settings: list[str]) -> Trained:
    command, job = peer_command("trl", "trl_grpo.py"), load_job(JOB, settings)
    folder, rows = bench.new_folder("trl"), lines_of(Path(job.data.train))
    order, tasks = DataOrder(len(rows), job.seed), job.trainer.steps * job.trainer.batch_size
    ordered = (rows[order.task(number).item] for number in range(tasks))
    theirs = {
        "model": str(fetch_model(job.model).folder),
        "rows": [row | {"prompt": job.data.template.format(**row)} for row in ordered],
        "reward": job.rollout.reward.rpartition(":")[2],
        "group_size": job.rollout.group_size,
        "max_new_tokens": job.rollout.sampling.max_new_tokens,
        "precision": bench.precision,
        "seed": job.seed,
        **{name: getattr(job.trainer, name) for name in ("steps", "batch_size", "lr")},
    }
    (folder / "settings.json").write_text(json.dumps(theirs))
    cost = bench.run(folder, *command)
    return Trained(folder, lines_of(folder / "metrics.jsonl"), cost.memory)


def _held_out_reward(bench: Bench, model: Path) -> float:
    """One judge for both sides."""
    folder = bench.new_folder("eval")
    bench.run(folder, HPC_RL, "eval", JOB, f"model={model}", "eval.samples=8", "--json")
    return json.loads((folder / "out").read_text())["reward"]


def _long_prompts(bench: Bench) -> list[dict]:
    """Each is a worked problem and then another's question, so no two share a beginning."""
    from datasets import load_dataset
    from tokenizers import Tokenizer

    job = load_job(JOB)
    problems = (
        lines_of(bench.gsm8k) if bench.gsm8k else load_dataset("openai/gsm8k", "main")["train"]
    )
    tokenizer = Tokenizer.from_file(str(fetch_model(job.model).folder / "tokenizer.json"))
    rows, unread = [], iter(problems)
    while len(rows) < 2 * GSM8K_STEPS:
        worked, asked = next(unread), next(unread)
        prompt = f"{worked['question']}\n{worked['answer']}\n\n{asked['question']}"
        if len(tokenizer.encode(job.data.template.format(prompt=prompt))) in _PROMPT_TOKENS:
            rows.append({"prompt": prompt, "answer": asked["answer"]})
    return rows


def _memory(runs: list[Trained], name: str = "") -> Series:
    return Series([run.memory / 1e9 for run in runs], "GB", name)


def _floor(bench: Bench, run: Trained) -> str:
    return f"{language_floor(bench, run.folder, run.metrics[1:]):.2g} s"


def _clear_weights(run: Trained) -> None:
    for name in ("final", "checkpoints"):
        shutil.rmtree(run.folder / name, ignore_errors=True)
