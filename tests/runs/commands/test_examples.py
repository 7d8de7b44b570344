"""The examples of the README and docs/ that need no cluster, each as it stands on its page."""

import ast
import asyncio
import inspect
import json
import re
import shlex
import shutil
import string
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

from hpc_rl import Sample
from tests.conftest import CHECKOUT
from tests.examples import (
    example,
    run_python,
    run_shell,
    stand_in_for_models,
    write_files,
    write_job,
)
from tests.hub import save_data_set, save_parquet, serve_hub
from tests.runs.trial import CARTPOLE, Trial
from tests.tiny_llama import CHATML

SUMS = [
    {"prompt": f"{n} + 1?", "question": f"What is {n} + 1?", "context": "Sums.", "answer": n + 1}
    for n in range(4)
]
ROWS = "".join(f"{json.dumps(row)}\n" for row in SUMS)


@pytest.fixture
def trial(trial_of, tiny_llama):
    """A folder with data, where the tiny model stands in for those of the examples."""
    trial = trial_of({})
    stand_in_for_models(trial, tiny_llama)
    write_files(trial, {"train.jsonl": ROWS, "test.jsonl": ROWS})
    return trial


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    """A folder where the starters cartpole and multi-cartpole have taken a step."""
    with closing(Trial(tmp_path_factory.mktemp("control"), {})) as trial:
        for name in ("cartpole", "multi-cartpole"):
            trial.cli("init", name)
            write_job(
                trial,
                (trial.folder / f"{name}.yaml").read_text(),
                {"rollout": {"backend": "torch:d1"}, "trainer": {"steps": 1}},
                {"eval": {"episodes": 2}},
                name=f"{name}.yaml",
            )
            trial.cli("run", f"{name}.yaml")
        yield trial


def language_job():
    return example("job-file.md", "# A language job")


def assert_sound(trial, job="job.yaml"):
    """Returns what `check` has shown."""
    shown = trial.cli("check", job).stdout
    assert f"{job} is sound" in shown
    return shown


def steps_printed(text):
    """By the callback `Notify`."""
    return re.findall(r"^(\d) [\d.]+$", text, re.MULTILINE)


def test_own_data_trains_and_is_evaluated_and_uploaded(trial):
    files = {
        "questions.csv": example("getting-started.md", "question,answer"),
        "reward.py": example("getting-started.md", "def score"),
        "job.yaml": example("getting-started.md", "model:"),
    }
    write_files(trial, files)
    shown = run_shell(trial, example("getting-started.md", "hpc-rl check"))
    assert "job.yaml is sound" in shown and "What is the capital of Peru?" in shown
    assert len(trial.notes("runs/job/metrics")) == 10

    scoring = example("evaluation.md", "hpc-rl eval job.yaml")
    shown = run_shell(trial, scoring, eval=["data.eval=questions.csv"])
    assert len(re.findall(r"^count 2$", shown, re.MULTILINE)) == 2

    upload = example("watching.md", "hpc-rl wandb").replace("RUN", "runs/job")
    run_shell(trial, upload, wandb=["--offline"])
    assert list(trial.folder.glob("runs/job/wandb/offline-run-*/*.wandb"))


def test_the_users_functions_and_the_trainers_settings_work_in_one_run(trial):
    functions = [
        example("rewards.md", "def brief"),
        example("language-models.md", "def mostly_finished"),
        example("language-models.md", "def second_thoughts"),
        example("training.md", "def reinforce"),
    ]
    hooks = example("callbacks.md", "class Notify")
    write_files(trial, {"mine.py": "\n".join(functions), "hooks.py": hooks})
    rollout = {
        "reward": "mine.py:brief",
        "filter": "mine.py:mostly_finished",
        "workflow": "mine.py:second_thoughts",
        "group_size": 2,
        # A random model ends a reply in no other way.
        "sampling": {"stop": list(string.ascii_letters)},
    }
    trainer = {"loss": "mine.py:reinforce", "advantage": "mine.py:best_wins"}
    write_job(
        trial,
        language_job(),
        example("callbacks.md", "callbacks: [hooks.py"),
        example("training.md", "adam_beta2"),
        example("training.md", "lora: {rank"),
        example("evaluation.md", "pass_at"),
        {"run_dir": "run", "data": {"eval": "test.jsonl"}, "checkpoint": {"every": 1}},
        {"rollout": rollout, "trainer": trainer | {"steps": 2, "batch_size": 2}},
    )
    trial.cli("run", "job.yaml")

    for each in trial.rollouts():
        assert "\nWait, let me check." in each["response"]
        assert each["reward"] == (len(each["response"]) <= 200)
    assert [line["surprise"] > 0 for line in trial.lines("metrics")] == [True, True]
    assert "pass@8" in trial.lines("eval")[-1]
    assert (trial.run / "final/adapter").is_dir()
    logs = trial.cli("logs", "run", "-n", 1000).stdout
    assert steps_printed(logs) == ["1", "2"] and "saved /" in logs


def test_several_data_sets_are_sound(trial, tmp_path):
    problems = [{"question": row["question"], "answer": f"#### {row['answer']}"} for row in SUMS]
    splits = {"train": problems[:3], "test": problems[3:]}
    save_data_set(tmp_path / "hub/openai/gsm8k", {"main": splits, "socratic": splits})
    write_files(trial, {"mine.jsonl": ROWS, "hard.csv": "prompt,answer\n7 * 8?,56\n6 * 7?,42\n"})
    write_job(trial, language_job(), example("data.md", "hard.csv"))
    with serve_hub(tmp_path / "hub", tmp_path / "cache") as variables:
        trial.environment |= variables
        shown = assert_sound(trial)
    for key, count in {"train.gsm8k": 3, "train.mine": 4, "eval.gsm8k": 1, "eval.hard": 2}.items():
        assert f"data.{key}: {count} prompts" in shown


def test_verls_shards_and_reward_are_sound_under_a_template_of_ones_own(trial):
    row = {
        "prompt": [{"role": "user", "content": "What is 2 + 2?"}],
        "reward_model": {"ground_truth": "4"},
    }
    for shard in range(2):
        save_parquet(trial.folder / f"shards/{shard}.parquet", [row])
    template = CHATML + "{% if enable_thinking is false %}No thinking. {% endif %}"
    reward = example("rewards.md", "def compute_score")
    write_files(trial, {"mine.jinja": template, "mine.py": reward})
    write_job(
        trial,
        language_job(),
        example("data.md", "reward_model"),
        example("chat-templates.md", "mine.jinja"),
        {"rollout": {"reward": "mine.py:compute_score"}},
    )
    shown = assert_sound(trial)
    assert "data.train: 2 prompts" in shown and "assistant\nNo thinking." in shown
    assert "A right answer earns 1 (pred '4')" in shown
    assert "A wrong answer earns -1 (pred '5')" in shown


def test_several_rewards_with_one_for_trl_add_up_by_weight(trial):
    functions = example("rewards.md", "def brief") + example("rewards.md", "def has_answer")
    write_files(trial, {"mine.py": functions})
    more = {"rollout": {"reward": {"trl": "mine.py:has_answer"}}}
    write_job(trial, language_job(), example("rewards.md", "weight: 0.2"), more)
    shown = assert_sound(trial)
    assert "A right answer earns 2.2 (right 1, brief 1, trl 1)" in shown
    assert "A wrong answer earns 0.2 (right 0, brief 1, trl 0)" in shown


def test_the_tools_job_calls_its_tool(trial):
    search = example("agents.md", "def search")
    tools = f"{search}    return ['A page.']\n\n\ndef read_page(title: str):\n    'Read a page.'\n"
    write_files(trial, {"tools.py": tools})
    write_job(trial, language_job(), example("agents.md", "workflow: tools"))
    shown = assert_sound(trial)
    assert "Search the wiki." in shown and '["A page."]' in shown


def test_the_outline_of_a_parser_has_the_methods_of_the_protocol():
    from hpc_rl.lm.agents.parsers import ToolParser

    def methods(parser):
        found = inspect.getmembers(parser, inspect.isfunction)
        return {n: list(inspect.signature(each).parameters) for n, each in found if n[0] != "_"}

    names = {}
    exec(example("chat-templates.md", "class Mine"), names)
    assert methods(names["Mine"]) == methods(ToolParser)


def test_the_openai_agent_earns_its_reward(trial):
    write_files(trial, {"agent.py": example("agents.md", "from openai import")})
    write_job(trial, language_job(), example("agents.md", "workflow: agent"))
    assert "A right answer earns 1" in assert_sound(trial)


def test_a_whole_program_as_the_agent_earns_its_reward(trial):
    program = textwrap.dedent("""\
        #!/usr/bin/env python
        import json, os, sys, urllib.request

        body = {"model": "any", "messages": [{"role": "user", "content": sys.argv[1]}]}
        key = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
        address = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
        urllib.request.urlopen(urllib.request.Request(address, json.dumps(body).encode(), key))
    """)
    workflow = "import asyncio, os\n" + example("agents.md", "engine.endpoint()")
    write_files(trial, {"bin/my-agent": program, "mine.py": workflow})
    (trial.folder / "bin/my-agent").chmod(0o755)
    write_job(trial, language_job(), {"rollout": {"workflow": "mine.py:workflow"}})
    shown = run_shell(trial, "PATH=$PWD/bin:$PATH hpc-rl check job.yaml")
    assert "A right answer earns 1" in shown and "job.yaml is sound" in shown


def test_the_tutor_holds_a_conversation_on_a_templated_prompt(trial):
    mark = "hints = ['Try once more.']\nasync def mark(text):\n    return hints and hints.pop()\n"
    write_files(trial, {"mine.py": mark + example("agents.md", "def tutor")})
    template = example("data.md", "{context}")
    write_job(trial, language_job(), template, {"rollout": {"workflow": "mine.py:tutor"}})
    shown = assert_sound(trial)
    assert r"Sums. What is 0 + 1? Put the answer in \boxed{}." in shown
    assert "A right answer earns 1" in shown


def test_the_rollout_controller_prints_a_scored_group(trial):
    shown = run_python(trial, example("rollout-controller.md", "with RolloutController"))
    assert [reward in (0, 1) for _, reward in ast.literal_eval(shown)] == [True] * 4


def test_the_shortest_control_jobs_are_sound_and_take_overrides(trial):
    write_files(trial, {"acrobot.yaml": example("control.md", "Acrobot")})
    assert "80 steps" in assert_sound(trial, "acrobot.yaml")

    callback = "class {}:\n    def on_step_end(self, step):\n        open(__file__ + '.ran', 'w')\n"
    write_files(trial, {"a.py": callback.format("One"), "b.py": callback.format("Two")})
    write_files(trial, {"job.yaml": example("job-file.md", "# A control job")})
    overrides = example("job-file.md", "hpc-rl run job.yaml")
    run_shell(trial, overrides, run=["trainer.steps=1", "eval.every=0"])
    assert [line["lr"] for line in trial.notes("runs/job/metrics")] == [3e-6]
    assert {file.name[-8:] for file in trial.folder.rglob("*.ran")} == {"a.py.ran", "b.py.ran"}


def test_saved_modules_are_loaded_changed_scored_and_started_from(control):
    run_python(control, example("control.md", "Policy.load"))
    assert {path.name for path in (control.folder / "three").glob("*/")} == {
        f"policy_{number}" for number in range(3)
    }

    runs = control.folder / "runs"
    shutil.copytree(runs / "cartpole/final", runs / "old/final")
    shown = run_shell(control, example("evaluation.md", "--weights"))
    finished, saved = re.findall(r"^reward .*", shown, re.MULTILINE)
    assert finished == saved

    shutil.rmtree(runs / "old")
    for name in ("old", "other"):
        shutil.copytree(runs / "multi-cartpole/final", runs / name / "final")
    three = {"env": {"id": "hpc_rl.control.envs:multi_cartpole", "kwargs": {"agents": 3}}}
    write_job(control, three, {"trainer": {"steps": 1}}, example("control.md", "warm_start:"))
    assert_sound(control)


def test_a_network_of_ones_own_trains_and_is_then_a_frozen_rival(trial):
    mapping = example("control.md", "policy_mapping")
    side = mapping[mapping.index("def side") :].splitlines()[0]
    write_files(trial, {"mine.py": f"{example('control.md', 'class Net')}\n{side}\n"})
    small = {"trainer": {"steps": 1}, "eval": {"every": 0}}
    first = {
        "env": {"id": "classic/tictactoe-v3"},
        "modules": {"default": {"network": "mine.py:Net"}},
    }
    write_job(trial, first, small, name="old.yaml")
    trial.cli("run", "old.yaml")
    write_job(trial, mapping, small, {"modules": {"rival": {"network": "mine.py:Net"}}})
    shown = assert_sound(trial)
    assert "learner" in shown and "rival" in shown


def test_a_trainer_runs_in_the_users_own_process(trial):
    write_job(trial, CARTPOLE, {"callbacks": [], "trainer": {"steps": 2}}, name="cartpole.yaml")
    notify = example("callbacks.md", "class Notify")
    shown = run_python(trial, notify + example("callbacks.md", "with Trainer("))
    assert steps_printed(shown) == ["1", "2"]
    assert list(trial.folder.glob("saved/*.safetensors"))


def test_the_make_targets_lead_to_their_commands(trial):
    """`make` only prints them: they take from minutes to an hour."""
    script = example("README.md", "make demo") + example("benchmarks.md", "make bench")
    shown = run_shell(trial, f"cd {shlex.quote(str(CHECKOUT))}; export MAKEFLAGS=n\n{script}")
    for command in ("hpc-rl run jobs/arithmetic.yaml", "-m pytest", "benchmarks.speed arithmetic"):
        assert command in shown


def test_the_benchmark_of_weights_has_those_flags_and_its_job_takes_those_settings(trial):
    """The benchmark itself takes minutes."""
    words = shlex.split(example("benchmarks.md", "benchmarks.weights").replace("\\\n", ""))
    trial.environment["PYTHONPATH"] = str(CHECKOUT)
    usage = run_shell(trial, shlex.join([*words, "--help"]))
    assert [word for word in words if word.startswith("--") and word not in usage] == []
    settings = [word for word in words if "=" in word]
    job = CHECKOUT / "jobs/arithmetic.yaml"
    trial.cli("submit", job, *settings, "cluster.executor=local", "--dry-run")


def test_the_examples_of_code_are_sound_and_the_sandbox_reward_scores(trial, bubblewrap):
    rows = json.dumps({"prompt": "Write one().", "tests": "assert one() == 1"})
    write_files(trial, {"code.jsonl": rows})
    job = {"model": "Qwen/Qwen2.5-1.5B-Instruct", "trainer": {"steps": 1}}
    write_job(trial, job, {"data": {"train": "code.jsonl"}}, example("code.md", "reward: code"))
    assert "A program that does nothing earns 0" in assert_sound(trial)
    names = {}
    exec(example("code.md", "prints_the_answer"), names)
    samples = [Sample(response=f"print({n} + 1)", label=2) for n in (1, 2)]
    assert [asyncio.run(names["prints_the_answer"](each)) for each in samples] == [1, 0]


def test_the_examples_of_environments_are_sound(trial, bubblewrap, openenv_python):
    write_files(trial, {"game.py": example("environments.md", "class Echo")})
    job = {"model": "Qwen/Qwen2.5-1.5B-Instruct", "trainer": {"steps": 1}}
    write_job(trial, job, example("environments.md", "game.py:Echo"))
    assert "Its turns earn 0, 0." in assert_sound(trial)
    write_job(trial, job, example("environments.md", "env: reasoning_gym"))
    assert "<answer>" in assert_sound(trial)
    write_files(
        trial, {"my_env/server.py": (CHECKOUT / "tests/lm/envs/openenv_server.py").read_text()}
    )
    (trial.folder / "my_env/.venv").symlink_to(Path(openenv_python).parent.parent)
    short = {"rollout": {"workflow_kwargs": {"max_turns": 2}}}
    write_job(trial, job, short, example("environments.md", "env: openenv"))
    assert "Its turns earn -0.25, -0.25." in assert_sound(trial)


def test_the_examples_of_served_models_labels_and_the_agents_sdk_are_sound(trial, tiny_llama):
    (trial.folder / "Qwen/Qwen3-32B").symlink_to(tiny_llama)
    job = {"model": "Qwen/Qwen2.5-1.5B-Instruct", "data": {"train": "train.jsonl"}}
    write_job(trial, job, example("distillation.md", "algorithm: sft"))
    assert "It is trained on 2 tokens:\n1<|im_end|>" in assert_sound(trial)
    agent = {"workflow": "agent", "agent": "sdk.py:solve", "reward": "judge.py:polite"}
    write_files(trial, {"judge.py": example("served-models.md", "async def polite")})
    write_files(trial, {"sdk.py": example("agents.md", "from agents import")})
    served = [example("served-models.md", "old-gpus"), example("distillation.md", "teacher: big")]
    write_job(trial, job, *served, {"rollout": agent, "trainer": {"steps": 1}})
    scripts = trial.cli("submit", "job.yaml", "cluster.executor=slurm", "--dry-run").stdout
    assert "--partition=old-gpus" in scripts and "serve.big" in scripts
    on_torch = {"serve": {"judge": {"backend": "torch"}}}
    write_job(trial, job, *served, on_torch, {"rollout": agent, "trainer": {"steps": 1}})
    assert "needs a served model" in assert_sound(trial)


def test_a_run_that_does_not_learn_is_examined_forked_and_compared(trial):
    short = ["trainer.batch_size=2", "eval.every=0", "eval.samples=1"]
    run_shell(trial, example("debugging.md", "name=bad"), run=short)
    status = " ".join(run_shell(trial, example("debugging.md", "hpc-rl status")).split())
    shown = " ".join(example("debugging.md", "No learning signal").split())
    assert re.sub(r"\d+%", "", shown) in re.sub(r"\d+%", "", status)
    samples = run_shell(trial, example("debugging.md", "hpc-rl prompts"))
    assert samples.count(" never ") == 8 and samples.count("  label: ") == 8
    run_shell(trial, example("debugging.md", "hpc-rl fork"), fork=["trainer.steps=5"])
    header, bad, fixed, *_ = run_shell(trial, example("debugging.md", "compare")).splitlines()
    assert header.split()[:3] == ["run", "rollout.sampling.max_new_tokens", "trainer.steps"]
    assert [bad.split()[:3], fixed.split()[:3]] == [["bad", "3", "4"], ["fixed", "12", "5"]]
    assert "forked from bad" in (trial.folder / "comparison.html").read_text()


def test_a_notebook_submits_a_mapping_and_reads_data_frames(trial):
    shown = run_python(trial, example("samples.md", "import pandas"))
    assert all(words in shown for words in ("truncated_share", "count", "label", "never"))
