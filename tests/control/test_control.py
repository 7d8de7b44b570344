import asyncio
import subprocess
import sys

import numpy as np
import pytest
import torch

from hpc_rl.control import actor as actor_module
from hpc_rl.control import family
from hpc_rl.control.fragment import decode_fragment
from hpc_rl.control.policy import Policy
from hpc_rl.errors import BadInput
from hpc_rl.rollout.actor import ActorBroken, ContractError, Task
from hpc_rl.spec.control import Env, Module
from hpc_rl.spec.job import Job
from hpc_rl.spec.trainer import Trainer
from hpc_rl.stats import figures_of
from hpc_rl.train.objective import Share
from hpc_rl.train.ranks import Ranks
from tests.control import envs

COUNTER, STEERING = "tests.control.envs:Counter", "tests.control.envs:Steering"


class Rig:
    """A prepared job, with its objective and the weights that it saved."""

    def __init__(self, folder, env_id, modules=("default",), **kwargs):
        self.job = Job(
            name="test",
            run_dir=str(folder),
            env=Env(id=env_id, kwargs=kwargs, copies=2, fragment_steps=4),
            modules={name: Module(hidden=[8, 8]) for name in modules},
            trainer=Trainer(
                passes=1, minibatches=1, gamma=0.5, gae_lambda=0, scale_advantages=False
            ),
        )
        self.inputs = family.prepare(self.job, folder / "inputs", print)
        self.objective = family.build_objective(self.job, self.inputs)
        self.module = self.objective.policy["default"]
        torch.manual_seed(0)
        for parameter in self.objective.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        self.weights = folder
        self.objective.save(folder)

    def serve(self, scenario):
        async def main():
            actor = family.build_actor(self.job, self.inputs, 0)
            try:
                await actor.start()
                await actor.load(self.weights, 3)
                return await scenario(actor)
            finally:
                await actor.close()

        return asyncio.run(main())

    def run(self, *tasks):
        return self.serve(lambda actor: asyncio.gather(*map(actor.run, tasks)))

    def fragments(self, *ids):
        return [decode_fragment(each.data) for each in self.run(*(Task(id, 0) for id in ids))]

    def steps(self, group):
        ((minibatch,),) = self.objective.plan(Share([group.data], 3, 0, Ranks())).updates
        return minibatch.steps


def test_episodes_go_on_across_fragments_and_no_step_is_spent_on_a_reset(tmp_path):
    first, second = Rig(tmp_path, COUNTER, end="truncated").fragments(0, 1)
    assert first.observations[:, 0, 0].tolist() == [0, 1, 2, 3, 4]
    assert second.observations[:, 0, 0].tolist() == [4, 0, 1, 2, 3]
    assert second.rewards[:, 0].tolist() == [5, 1, 2, 3]
    assert second.final_observations.tolist() == [[5], [5]]
    assert (first.returns, second.returns) == ([], [15, 15])


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_value_targets_look_past_a_truncation_and_a_border_but_not_a_termination(tmp_path, end):
    rig = Rig(tmp_path, COUNTER, length=3, end=end)
    (group,) = rig.run(Task(0, 0))
    value = rig.module.values(torch.arange(4.0)[:, None]).tolist()

    targets = rig.steps(group).value_targets[::2].tolist()

    future = value[3] if end == "truncated" else 0
    expected = [1 + value[1] / 2, 2 + value[2] / 2, 3 + future / 2, 1 + value[1] / 2]
    assert targets == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("env_id", [COUNTER, STEERING, "Pendulum-v1", "FrozenLake-v1"])
def test_the_replica_and_the_trainer_agree_on_log_probabilities(tmp_path, env_id):
    rig = Rig(tmp_path, env_id)
    (group,) = rig.run(Task(0, 0))
    steps = rig.steps(group)
    torch.testing.assert_close(steps.behaviour_logprobs, steps.proximal_logprobs)
    assert (group.version, group.cost) == (3, 8)


@pytest.mark.parametrize("env_id", ["Acrobot-v1", STEERING])
def test_actions_are_drawn_from_the_trainers_distribution(tmp_path, env_id):
    module = Rig(tmp_path, env_id).module
    observations = np.ones((20_000, 6), np.float32)
    actions, _ = Policy(tmp_path / "default").sample(observations, np.random.default_rng(0))
    logprobs, entropies = module.judge(torch.tensor(observations), torch.tensor(actions))
    # Entropy is the mean surprise at a distribution's own draws.
    assert -logprobs.mean().item() == pytest.approx(entropies[0].item(), abs=0.03)


def test_discrete_observations_are_one_hot(tmp_path):
    (fragment,) = Rig(tmp_path, STEERING).fragments(0)
    assert fragment.observations[:, 0].tolist() == np.eye(6)[:5].tolist()


def test_replicas_share_no_random_stream_and_a_seed_repeats(tmp_path):
    rig = Rig(tmp_path, "Pendulum-v1")
    (first,), (again,), (other,) = rig.fragments(0), rig.fragments(0), rig.fragments(1)
    assert np.array_equal(first.actions, again.actions)
    starts = np.concatenate([first.observations[0], other.observations[0]])
    assert len(np.unique(starts, axis=0)) == 4
    assert not np.allclose(first.logprobs, other.logprobs)


def test_an_evaluation_is_one_episode_and_leaves_training_episodes_alone(tmp_path):
    rig = Rig(tmp_path, COUNTER)
    _, evaluation, after = rig.run(Task(0, 0), Task(0, 0, eval_step=3), Task(1, 0))
    assert figures_of(evaluation.stats) == {"reward": 15, "count": 1}
    assert (rig.inputs.eval_items, rig.inputs.train_items) == (10, None)
    (described,) = family.describe(after.data)
    assert (described["returns"], described["reward"], described["version"]) == ([15, 15], 22, 3)


def test_an_environment_that_raises_breaks_the_actor_with_its_exception(tmp_path):
    with pytest.raises(ActorBroken, match="the simulator fell over") as caught:
        Rig(tmp_path, COUNTER, length=2, end="raise").fragments(0)
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_reward_that_is_not_a_number_never_reaches_a_group(tmp_path):
    with pytest.raises(ContractError, match="a reward that is NaN"):
        Rig(tmp_path, COUNTER, length=2, end="nan").fragments(0)


def test_cancelling_an_endless_episode_frees_the_replica(tmp_path):
    async def scenario(actor):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(actor.run(Task(0, 0, eval_step=0)), 0.1)
        return await actor.run(Task(0, 0))

    assert Rig(tmp_path, COUNTER, length=-1).serve(scenario).cost == 8


def test_a_hung_environment_blocks_no_event_loop_and_breaks_the_actor(tmp_path, monkeypatch):
    monkeypatch.setattr(actor_module, "_GRACE", 0.1)

    async def scenario(actor):
        hung = asyncio.create_task(actor.run(Task(0, 0)))
        await asyncio.to_thread(envs.hanging.wait)
        hung.cancel()
        await asyncio.wait([hung])
        await actor.run(Task(1, 0))

    try:
        with pytest.raises(ActorBroken, match="hangs"):
            Rig(tmp_path, COUNTER, length=2, end="hang").serve(scenario)
    finally:
        envs.released.set()


@pytest.mark.parametrize(
    ("env_id", "more", "message"),
    [
        ("CartPol-v1", {}, "Did you mean CartPole-v1"),
        ("CartPole-v7", {}, "Did you mean CartPole-v"),
        ("CartPole-v1", {"colour": "red"}, r"(?s)env\.kwargs.*colour"),
        ("tests.control.envs:Countr", {}, "Did you mean Counter"),
        ("tests.control.envs:nothing", {}, "gives a NoneType"),
        ("tests.control.envs:Nested", {}, "observes Dict.*FlattenObservation"),
        ("tests.control.envs:Buttons", {}, "acts in MultiDiscrete"),
        ("CartPole-v1", {"modules": ["a", "b"]}, "modules names a, b"),
        ("CartPole-v1", {"modules": ["../a"]}, "only letters"),
    ],
)
def test_a_job_that_cannot_train_is_refused_with_the_mend(tmp_path, env_id, more, message):
    with pytest.raises(BadInput, match=message):
        Rig(tmp_path, env_id, **more)


def test_preparing_and_acting_import_no_torch():
    code = "import sys, hpc_rl.control.prepare, hpc_rl.control.actor; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
