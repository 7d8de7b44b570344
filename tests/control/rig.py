"""A control job's parts, in this process."""

import asyncio
import json
from pathlib import Path

import torch

from hpc_rl import load_job
from hpc_rl.control import family
from hpc_rl.control.fragment import decode_fragment
from hpc_rl.rundir.journal.records import Task
from hpc_rl.train.objective import RankBatch
from hpc_rl.train.ranks import Ranks
from tests.runs.trial import merged

ENVS, NETWORKS = (Path(__file__).with_name(name) for name in ("envs.py", "networks.py"))
MULTI_CARTPOLE = "hpc_rl.control.envs:multi_cartpole"
OWN = {"network": "tests.control.networks:Own"}
PLAIN = {"hidden": [8, 8], "normalize_observations": False, "normalize_returns": False}


def env(name, **kwargs):
    """One of envs.py, or else an id."""
    return {"id": f"tests.control.envs:{name}" if name.isalpha() else name, "kwargs": kwargs}


def job_in(folder, environment, **changes):
    job = {
        "run_dir": "run",
        "env": {"copies": 2, "fragment_steps": 4, **environment},
        "trainer": {"steps": 1, "passes": 1, "minibatches": 1, "scale_advantages": False},
    }
    folder.mkdir(exist_ok=True)
    (folder / "job.yaml").write_text(json.dumps(merged(job, changes)))
    return load_job(folder / "job.yaml")


class Rig:
    """A prepared job, with its objective. Its weights are large, so that mistakes show."""

    def __init__(self, folder, environment, **changes):
        self.job = job_in(folder, environment, **changes)
        self.inputs = family.prepare(self.job, folder / "inputs", print)
        self.objective = family.build_objective(self.job, self.inputs)
        self.modules = self.objective.module_set
        torch.manual_seed(0)
        for parameter in self.objective.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        self.weights = folder / "weights"

    def serve(self, scenario):
        async def main():
            actor = family.build_actor(self.job, self.inputs, 0)
            try:
                await actor.start()
                await actor.load(self.weights, 3)
                return await scenario(actor)
            finally:
                await actor.close()

        self.modules.save(self.weights)
        return asyncio.run(main())

    def run(self, *tasks):
        return self.serve(lambda actor: asyncio.gather(*map(actor.run, tasks)))

    def fragments(self, *ids):
        return [decode_fragment(each.data) for each in self.run(*(Task(id, 0) for id in ids))]

    def updates(self, *groups):
        plan = self.objective.plan(RankBatch([group.data for group in groups], 3, 0, Ranks()))
        return [minibatch for (minibatch,) in plan.updates]

    def steps(self, group, name="default"):
        (minibatch,) = self.updates(group)
        return minibatch[name].steps


def unpacked(trajectories):
    """Each as the first entries of its vectors, its rewards and whether it was terminated."""
    seen, rewards = (
        iter(trajectories.observations[0][:, 0].tolist()),
        iter(trajectories.rewards.tolist()),
    )
    return [
        ([next(seen) for _ in range(length + 1)], [next(rewards) for _ in range(length)], ended)
        for length, ended in zip(
            trajectories.lengths, trajectories.terminated.tolist(), strict=True
        )
    ]
