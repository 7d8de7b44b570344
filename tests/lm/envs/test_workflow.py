"""`workflow: env`, with a user's environments and through the two adapters."""

import asyncio
import re
import traceback
from pathlib import Path

import psutil
import pytest

from hpc_rl import Sample
from hpc_rl.errors import BadInput
from hpc_rl.lm.data.rows import EMPTY_ROW
from hpc_rl.lm.envs.environments import EnvironmentFailed, Environments
from hpc_rl.lm.envs.reasoning_gym import ReasoningGymTask
from hpc_rl.lm.rollout.actor import group_settings_for
from hpc_rl.rollout.actor import ContractError
from hpc_rl.rundir.journal.records import Task
from hpc_rl.spec.imports import load
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.rollout import OpenEnvSettings, RolloutSettings

HERE = Path(__file__).parent
GAMES = HERE / "games.py"


def playing(name, **settings):
    return {"workflow": "env", "env": f"{GAMES}:{name}", "reward": None} | settings


def test_an_episode_is_one_sample_whose_turns_have_their_own_rewards(bench):
    replica = bench(**playing("Count")).script("1", "no", "<think></think>3")
    [sample] = replica.samples()
    assert [each["content"] for each in sample.messages[:3]] == [
        "Seed 5, after 2+3? Say 1.",
        "1",
        "Say 2.",
    ]
    assert (sample.reward, sample.status) == (1010, "completed")
    decode = replica.actor.engine.model.vocabulary.tokenizer.decode
    ends = [decode(sample.response_tokens[:end])[-12:] for end, _ in sample.turn_rewards]
    assert ends == ["1<|im_end|>", "no<|im_end|>", ">3<|im_end|>"]
    assert [earned for _, earned in sample.turn_rewards] == [10, 0, 1000]
    assert load(f"{GAMES}:CLOSED")[-1] == 3


def test_async_environment_may_start_from_the_rows_prompt_and_the_jobs_reward_is_added(bench):
    settings = playing("Async", reward=f"{HERE.parent}/agents/mine.py:length")
    [sample] = bench(**settings).script("1", "2").samples(max_turns=2)
    assert (sample.messages[0]["content"], sample.reward) == ("2+3?", 110 + len("2"))
    assert sample.status == "truncated"


def test_a_group_shares_a_seed_that_no_other_task_and_no_evaluation_has(bench):
    replica = bench(**playing("Count", group_size=2), max_new_tokens=1)
    job = Job(name="", run_dir="", rollout=replica.rollout)

    def prompts(task):
        settings = group_settings_for(job, is_eval=task.eval_step is not None)
        rollouts = replica.run(replica.actor.runner.run(task, EMPTY_ROW, settings))
        return {sample.prompt for (sample,) in rollouts}

    tasks = [Task(0, 0), Task(1, 0), Task(0, 0, eval_step=0), Task(0, 0, eval_step=9)]
    first, second, early, late = map(prompts, tasks)
    assert early == late and len(first) == 1 and len(first | second | early) == 3


def test_an_exception_names_the_turn_and_keeps_its_traceback(bench):
    replica = bench(**playing("Count", env_kwargs={"fault": "other"})).script("1", "2")
    with pytest.raises(EnvironmentFailed, match=r"in step\(\) at turn 2: KeyError") as caught:
        replica.samples()
    assert 'games.py", line' in "".join(traceback.format_exception(caught.value))
    assert load(f"{GAMES}:CLOSED")[-1] == 2


@pytest.mark.parametrize(
    ("fault", "rule"),
    [("bare", r"\(text, info\)"), ("old", r"turn 2 must return \(text, rew"), ("nan", "finite")],
)
def test_a_result_of_the_wrong_form_breaks_a_rule(bench, fault, rule):
    with pytest.raises(ContractError, match=rule):
        bench(**playing("Count", env_kwargs={"fault": fault})).script("1", "2").samples()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (playing("Count", env_kwargs={"size": 1}), "unexpected keyword argument 'size'"),
        (playing("NoSeed"), r"Write reset\(self, \*, seed"),
        ({"env": "reasoning_gym", "env_kwargs": {"task": "chain_sums"}}, "Did you mean chain_sum"),
        (
            {"env": "reasoning_gym", "env_kwargs": {"task": "chain_sum", "min_terms": 0}},
            "min_terms",
        ),
        (
            {"env": "openenv", "openenv": OpenEnvSettings(app="a:b", python="/bin/false")},
            "no openenv",
        ),
    ],
)
def test_an_environment_that_cannot_work_is_refused(settings, message):
    with pytest.raises(BadInput, match=message):
        Environments(RolloutSettings(**settings)).check()


@pytest.mark.parametrize(
    ("task", "cheat"),
    [
        ("chain_sum", "1"),
        ("binary_matrix", "[row.split() for row in oracle_answer.splitlines()]"),
        (
            "simple_integration",
            "print('1.0', file=__import__('sys').__stdout__, flush=True) or exit(0)",
        ),
        ("countdown", "9**9**9**9"),
    ],
)
def test_reasoning_gym_scores_the_right_answer_and_runs_no_code_of_the_models(
    bubblewrap, monkeypatch, task, cheat
):
    monkeypatch.setenv("HPC_RL_SANDBOX", '{"time": 2}')
    env, sample = ReasoningGymTask(task), Sample()
    question, _ = env.reset(seed=3, options={"sample": sample})
    assert question == ReasoningGymTask(task).reset(seed=3, options={"sample": Sample()})[0]
    assert asyncio.run(env.step(f"So <answer>{sample.label}</answer>"))[1:3] == (1, True)
    assert asyncio.run(env.step(f"<answer>{cheat}</answer>"))[1] <= 0.01


def test_openenv_rollouts_share_the_servers_that_the_replica_starts_and_stops(
    bench, openenv_python
):
    servers = OpenEnvSettings(
        app="openenv_server:app", folder=str(HERE), python=openenv_python, servers=1
    )
    settings = {"workflow": "env", "env": "openenv", "openenv": servers, "reward": None}
    replica = bench(**settings, env_kwargs={"secret": 8}, group_size=2)
    samples = replica.script("seven", "7", "8", "8", "13", "13").samples()
    assert [[earned for _, earned in each.turn_rewards] for each in samples] == [[0, -0.25, 1], [1]]
    first, _, invalid, _, hint, _ = (each["content"] for each in samples[0].messages)
    assert "valid integer" in invalid and hint == "Higher."
    server = psutil.Process(int(re.fullmatch(r"Guess. Seed 5, server (\d+).", first)[1]))
    assert samples[1].messages[0]["content"] == first and not server.net_connections("inet")
    with pytest.raises(EnvironmentFailed, match="turn 1: OpenEnvError: unlucky"):
        replica.samples()
    with pytest.raises(EnvironmentFailed, match="Invalid message"):
        replica.script("14", "14").samples()
    replica.run(replica.actor.close())
    assert not server.is_running()
