"""One agent's fragments and evaluations, and an environment's faults."""

import asyncio
from concurrent.futures import CancelledError
from threading import Event

import numpy as np
import pytest

from hpc_rl import Policy
from hpc_rl.control import family
from hpc_rl.control.rollout import actor as actor_module
from hpc_rl.control.rollout.policy_mapping import read_mapping
from hpc_rl.control.rollout.runner import EnvRunner
from hpc_rl.errors import BadInput
from hpc_rl.rollout.actor import ActorBroken, ContractError
from hpc_rl.rundir.journal.records import Task
from hpc_rl.stats import metrics_of
from hpc_rl.train.objective import RankBatch
from hpc_rl.train.ranks import Ranks
from tests.control import envs
from tests.control.rig import Rig, env, unpacked


def test_episodes_go_on_across_fragments_and_no_step_is_spent_on_a_reset(tmp_path):
    first, second = Rig(tmp_path, env("Counter", end="truncated")).fragments(0, 1)
    assert unpacked(first.trajectories["default"]) == [([0, 1, 2, 3, 4], [1, 2, 3, 4], False)] * 2
    after = [([4, 5], [5], False), ([0, 1, 2, 3], [1, 2, 3], False)]
    assert unpacked(second.trajectories["default"]) == after * 2
    assert (first.episodes, [each.reward for each in second.episodes]) == ([], [15, 15])


def test_replicas_share_no_random_stream_and_a_seed_repeats(tmp_path):
    rig = Rig(tmp_path, env("Pendulum-v1"))
    first, again, other = (rig.fragments(task)[0].trajectories["default"] for task in (0, 0, 1))
    assert np.array_equal(first.actions, again.actions)
    assert len({seen[0] for each in (first, other) for seen, _, _ in unpacked(each)}) == 4
    assert not np.allclose(first.logprobs, other.logprobs)


def test_an_evaluation_is_one_episode_and_leaves_training_episodes_alone(tmp_path):
    rig = Rig(tmp_path, env("Counter"))
    _, evaluation, after = rig.run(Task(0, 0), Task(0, 0, eval_step=3), Task(1, 0))
    assert metrics_of(evaluation.stats) == {"reward": 15, "count": 1}
    assert (rig.inputs.eval_items, rig.inputs.train_items) == (10, None)
    (described,) = family.describe(after.data)
    assert (described["returns"], described["reward"], described["version"]) == ([15, 15], 22, 3)


def test_an_evaluation_cuts_an_endless_episode_short(tmp_path):
    rig = Rig(tmp_path, env("Counter", length=-1), eval={"max_steps": 10})
    assert metrics_of(rig.run(Task(0, 0, eval_step=0))[0].stats)["reward"] == 55


def test_an_environment_that_raises_breaks_the_actor_with_its_exception(tmp_path):
    with pytest.raises(ActorBroken, match="the simulator fell over") as caught:
        Rig(tmp_path, env("Counter", length=2, end="raise")).fragments(0)
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_reward_that_is_not_a_number_never_reaches_a_group(tmp_path):
    rig = Rig(tmp_path, env("Counter", length=2, end="nan"))
    with pytest.raises(ContractError, match="a reward that is NaN"):
        rig.fragments(0)
    with pytest.raises(BadInput, match="a reward that is NaN"):
        family.try_out(rig.job, rig.inputs, print)


def test_the_steps_of_a_cancelled_fragment_do_not_enter_the_next(tmp_path):
    job, stop = Rig(tmp_path, env("Counter", length=-1) | {"copies": 1}).job, Event()
    mapping = read_mapping(tmp_path / "inputs")
    runner = EnvRunner(job, mapping)
    runner.open()

    def outputs(batch):
        if batch[0].item() == 1:
            stop.set()
        return np.zeros((1, 2))

    policies = {"default": Policy(mapping.spaces["default"], outputs)}
    with pytest.raises(CancelledError):
        runner.fragment(policies, 0, 0, stop)
    fragment = runner.fragment(policies, 5, 1, Event())
    assert unpacked(fragment.trajectories["default"]) == [([2, 3, 4, 5, 6], [3, 4, 5, 6], False)]


def test_cancelling_an_endless_episode_frees_the_replica(tmp_path):
    async def scenario(actor):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(actor.run(Task(0, 0, eval_step=0)), 0.1)
        return await actor.run(Task(0, 0))

    assert (
        Rig(tmp_path, env("Counter", length=-1), eval={"max_steps": 10**12}).serve(scenario).cost
        == 8
    )


def test_a_hung_environment_blocks_no_event_loop_and_breaks_the_actor(tmp_path, monkeypatch):
    monkeypatch.setattr(actor_module, "_GRACE_SECONDS", 0.1)

    async def scenario(actor):
        hung = asyncio.create_task(actor.run(Task(0, 0)))
        await asyncio.to_thread(envs.hanging.wait)
        hung.cancel()
        await asyncio.wait([hung])
        await actor.run(Task(1, 0))

    try:
        with pytest.raises(ActorBroken, match="hangs"):
            Rig(tmp_path, env("Counter", length=2, end="hang")).serve(scenario)
    finally:
        envs.released.set()


@pytest.mark.parametrize(("name", "shares"), [("Lucky", [0.5, 1]), ("Counter", [None, None])])
def test_success_is_reported_if_the_environment_tells_it(tmp_path, name, shares):
    rig = Rig(tmp_path, {"id": f"tests.control.envs:{name}", "kwargs": {"length": 2}})
    trained, evaluated = rig.run(Task(0, 0), Task(0, 0, eval_step=3))
    planned = rig.objective.plan(RankBatch([trained.data], 3, 0, Ranks())).stats
    assert [metrics_of(each).get("is_success") for each in (planned, evaluated.stats)] == shares
