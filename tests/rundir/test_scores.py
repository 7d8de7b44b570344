"""What rollouts without a score do to an evaluation's metrics."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.ledger import Ledger
from hpc_rl.rundir.journal.records import Task, Weights
from hpc_rl.rundir.scores import EvaluationSize, evaluation_metrics, ranking_key, reward_stats
from hpc_rl.stats import Count, Mean, merge


def prompt(*rewards):
    return reward_stats("reward", rewards) | {"count": Count(len(rewards))}


@given(st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=4), min_size=1, max_size=5))
def test_a_failed_rollout_counts_as_zero_or_the_lowest_reward(prompts):
    stats = merge(prompt(*rewards) for rewards in prompts)
    metrics = evaluation_metrics(stats, EvaluationSize({"": 6}, samples=4), {})
    scored = [reward for rewards in prompts for reward in rewards]
    failed, worst = 24 - len(scored), min(0, *scored)
    reward = (sum(scored) + failed * worst) / 24
    expected = {"reward": reward, "count": 24, "failed": failed, "failed_reward": worst}
    assert metrics == pytest.approx(expected)


def test_an_episode_that_timed_out_is_as_bad_as_the_worst_for_each_module():
    stats = merge(
        {"reward": Mean((a + b) / 2), "count": Count(1), "a/reward": Mean(a), "b/reward": Mean(b)}
        for a, b in [(-300, 20), (-100, 40)]
    )
    ledger = Ledger()
    ledger.apply(records.EvaluationOpened(Weights(0, "", ""), 1))
    ledger.apply(records.IssuedTask(Task(0, 0, 0), 0, 0))
    ledger.apply(records.ScoredTask(Task(0, 0, 0), {"reward": Mean(-190), "a/reward": Mean(-380)}))
    metrics = evaluation_metrics(stats, EvaluationSize({"": 3}), ledger.lowest)
    assert metrics == {"reward": -120, "count": 3, "failed": 1, "failed_reward": -190} | {
        "a/reward": -260,
        "b/reward": 20,
    }


def test_a_set_that_failed_whole_keeps_its_metrics_and_parts_count_failures_too():
    own = prompt(1) | {"pass@1": Mean(1), "reward/format": Mean(1)}
    stats = own | {f"easy/{name}": stat for name, stat in own.items()}
    metrics = evaluation_metrics(stats, EvaluationSize({"easy": 1, "hard": 3}, 1, [1]), {})
    hard = {name: value for name, value in metrics.items() if name.startswith("hard/")}
    assert hard == {"hard/reward": 0, "hard/count": 3, "hard/failed": 3, "hard/pass@1": 0}
    assert [metrics[name] for name in ("reward", "pass@1", "reward/format")] == [0.25] * 3
    assert metrics["easy/reward/format"] == 1


def test_with_nothing_scored_there_is_no_reward():
    metrics = evaluation_metrics({}, EvaluationSize({"": 2}, 4, [2]), {})
    assert metrics == {"reward": None, "count": 8, "failed": 8, "pass@2": 0}


@pytest.mark.parametrize(
    "early",
    [
        {"reward": 0.5, "count": 4, "failed": 2, "failed_reward": 0},
        # As stored when failed prompts were left out.
        {"reward": 1, "count": 2},
    ],
)
def test_failures_lose_to_a_later_evaluation_that_shows_how_low_a_reward_can_be(early):
    later = {"reward": 0.25, "count": 4, "failed": 0}
    assert ranking_key(early, 4, {"reward": -1}) == (0, 2)
    assert ranking_key(later, 4, {"reward": -1}) == (0.25, 4)


def test_a_ledger_that_was_stored_without_the_lowest_rewards_opens():
    opened = {"weights": {"version": 0, "checksum": "", "folder": ""}, "open": []}
    stats = {"reward": {"type": "mean", "total": -4, "weight": 2}}
    stats["count"] = {"type": "count", "total": 2}
    stored = msgspec.msgpack.encode({"evaluations": {0: opened | {"stats": stats}}})
    ledger = msgspec.msgpack.decode(stored, type=Ledger)
    metrics = evaluation_metrics(
        ledger.evaluations[0].stats, EvaluationSize({"": 4}), ledger.lowest
    )
    assert metrics == {"reward": -2, "count": 4, "failed": 2, "failed_reward": -2}
