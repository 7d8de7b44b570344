import subprocess
import sys

import pytest
import torch

from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.train.backends.single_device import SingleDeviceBackend
from hpc_rl.train.ranks import Ranks
from tests.conftest import CHECKOUT


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        modules = {name: torch.nn.Linear(5, 3) for name in ("policy", "critic")}
        self.policy = torch.nn.ModuleDict(modules)
        self.policy["policy"].table = torch.nn.Embedding(9, 5)

    def forward(self, tokens):
        inputs = self.policy["policy"].table(tokens)
        return sum((each(inputs) - 1).square().mean() for each in self.policy.values()), {}


@pytest.mark.parametrize("max_grad_norm", [1.5, 1e9])
@pytest.mark.parametrize(
    ("keys", "arguments"),
    [
        ({}, {}),
        (
            {"adam_beta1": 0.5, "adam_beta2": 0.8, "adam_epsilon": 0.01},
            {"betas": (0.5, 0.8), "eps": 0.01},
        ),
    ],
    ids=["defaults", "own betas and epsilon"],
)
def test_a_lone_rank_steps_as_torchs_adamw_does_after_clipping(max_grad_norm, keys, arguments):
    ours, plain = Regression(), Regression()
    settings = TrainerSettings(
        lr=0.1, critic_lr=0.3, weight_decay=0.2, max_grad_norm=max_grad_norm, **keys
    )
    backend = SingleDeviceBackend(settings, Ranks())
    backend.attach(ours)
    groups = [{"params": each.parameters()} for each in plain.policy.values()]
    adam = torch.optim.AdamW(groups, weight_decay=0.2, foreach=False, **arguments)

    for share in (1.0, 0.5, 0.25, 0.1):
        micro_batches = list(torch.randint(9, (2, 4)))
        norm, _ = backend.update(micro_batches, share)

        sum(plain(each)[0] for each in micro_batches).backward()
        expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), max_grad_norm)
        adam.param_groups[0]["lr"], adam.param_groups[1]["lr"] = 0.1 * share, 0.3 * share
        adam.step(), adam.zero_grad()
        assert norm == pytest.approx(expected.item())
        torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_a_lone_control_learner_imports_neither_deepspeed_nor_the_compiler():
    program = """
import sys
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.train.backends.base import create_backend
from hpc_rl.train.learner import Learner
from hpc_rl.train.ranks import Ranks
from tests.control.fragments import random_fragment, small_objective

settings = TrainerSettings(precision="float32")
backend = create_backend(settings, Ranks())
Learner(small_objective(settings), backend, settings, 0).update([random_fragment(task=0)])
print({"deepspeed", "torch._dynamo"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=CHECKOUT) == b"set()\n"
