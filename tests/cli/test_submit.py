"""The flags and sweeps of `hpc-rl submit`."""

import os

import pytest

from hpc_rl.cli.run import submit
from hpc_rl.errors import BadInput
from hpc_rl.spec.load import load_sweep


def test_sbatchs_flags_are_refused_where_no_sbatch_would_get_them(file):
    with pytest.raises(BadInput, match="flags would do nothing"):
        submit(file, ["cluster.executor=local"], hold=True)


def test_a_sweep_names_a_run_for_each_combination(file):
    jobs = load_sweep(file, ["seed=7"], ["trainer.lr=1e-6, 3e-6", "eval.pass_at=[1],[1,1]"])
    assert [(job.trainer.lr, job.eval.pass_at, job.seed) for job in jobs] == [
        (lr, ks, 7) for lr in (1e-6, 3e-6) for ks in ([1], [1, 1])
    ]
    assert jobs[2].name == os.path.basename(jobs[2].run_dir) == "job-lr-3e-6-pass_at-1"


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        (["seed"], "needs a key and values"),
        (["seed=1,,2"], "needs a key and values"),
        (["seed=1,1"], "two runs one folder"),
        (["seed=1", "seed=2"], "a key twice"),
        (["sed=1,2"], "Did you mean seed"),
        ([f"seed={','.join(map(str, range(101)))}"], "limit is 100"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_refused(file, sweeps, message):
    with pytest.raises(BadInput, match=message):
        load_sweep(file, [], sweeps)
