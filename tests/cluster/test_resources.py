import pytest

from hpc_rl.cluster.fit import check_fit
from hpc_rl.cluster.resources import local_share, options_for, trainer_ranks
from hpc_rl.errors import BadInput
from hpc_rl.rundir.state import TRAINER, Slot, SubmitOrigin
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.control import EnvSettings
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.trainer import TrainerSettings

ONE_TASK = {"nodes": "1", "ntasks": "1"}


def job(trainer=(), rollout=(), both=(), backend="sglang:d2t2", staleness=1, env=None):
    return Job(
        name="test",
        run_dir="/run",
        env=env,
        trainer=TrainerSettings(sbatch=dict(trainer)),
        rollout=RolloutSettings(backend=backend, max_staleness=staleness, sbatch=dict(rollout)),
        cluster=ClusterSettings(sbatch=dict(both)),
    )


def test_each_replica_asks_for_its_gpus_and_nothing_else():
    assert options_for(job(), "rollout") == ONE_TASK | {"gpus-per-node": "2"}
    assert options_for(job(rollout={"gpus-per-node": "0"}), "rollout") == ONE_TASK
    assert (
        options_for(job(backend="torch:d2", env=EnvSettings(id="CartPole-v1")), "rollout")
        == ONE_TASK
    )


@pytest.mark.parametrize("gpus", [{"gres": "gpu:a100:2"}, {"gpus": "2"}, {"gpus-per-task": "2"}])
def test_a_sites_own_way_to_ask_for_gpus_gets_no_second_one(gpus):
    assert options_for(job(rollout=gpus), "rollout") == ONE_TASK | gpus


@pytest.mark.parametrize(
    "options", [{"gres": "gpu"}, {"gpus": "a100:1"}, {"gpus-per-task": "1"}, {"nodes": "3"}]
)
def test_a_replica_that_could_not_run_in_its_allocation_is_refused(options):
    with pytest.raises(BadInput, match="replica"):
        check_fit(job(rollout=options), SubmitOrigin("", "", 1, []))


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({}, 1),
        ({"nodes": "2", "gpus-per-node": "8"}, 16),
        ({"nodes": "2-4", "gpus-per-node": "a100:2,v100:1"}, 6),
        ({"nodes": "2", "gpus": "8"}, 8),
        ({"nodes": "2", "gpus-per-node": "8", "ntasks-per-node": "1"}, 16),
        ({"gpus": "8", "ntasks-per-node": "4"}, 8),
        ({"gpus": "8", "gpus-per-node": "4"}, 8),
        ({"ntasks": "6", "ntasks-per-gpu": "2"}, 3),
        ({"nodes": "2", "gpus-per-task": "a100:2"}, 4),
        ({"sockets-per-node": "2", "gpus-per-socket": "2"}, 4),
        ({"nodelist": "a1,b[01-03,7]", "gres": "gpu:2"}, 10),
        ({"nodes": "2", "ntasks": "3"}, 3),
        ({"gres": "gpu"}, 1),
        ({"gres": "gpu:4"}, 4),
        ({"gres": "gpu:a100:4"}, 4),
        ({"gres": "tmp:100,gres/gpu:2"}, 2),
        ({"gres": "gpumem:40"}, 1),
    ],
)
def test_the_trainer_has_a_rank_for_each_gpu_or_else_for_each_task(options, ranks):
    assert trainer_ranks(job(trainer=options)) == ranks


@pytest.mark.parametrize("nodes", ["0", "two", "-1"])
def test_a_count_that_is_no_count_is_refused(nodes):
    with pytest.raises(BadInput, match=f'nodes is "{nodes}"'):
        trainer_ranks(job(trainer={"nodes": nodes}))


def test_a_role_displaces_or_takes_away_what_both_were_given():
    both = {"mem": "9G", "gres": "gpu:8", "qos": "high", "account": "lab"}
    own = {"mem-per-cpu": "1G", "gpus": "2", "qos": False}
    expected = ONE_TASK | {"mem-per-cpu": "1G", "gpus": "2", "account": "lab"}
    assert options_for(job(rollout=own, both=both), "rollout") == expected


def shares(job, gpus, cores=8):
    machine = SubmitOrigin("", "", cores, list(gpus))
    return [local_share(job, s, machine) for s in (TRAINER, Slot("rollout", 0), Slot("rollout", 1))]


@pytest.mark.parametrize(
    ("gpus", "given"), [("abcdef", ["ab", "cd", "ef"]), ("abc", ["ab", "ca", "bc"]), ("", [""] * 3)]
)
def test_local_processes_get_gpus_of_their_own_while_there_are_enough(gpus, given):
    assert ["".join(each.gpus) for each in shares(job({"gpus-per-node": "2"}), gpus)] == given


def test_a_local_job_too_wide_for_the_machine_is_refused():
    with pytest.raises(BadInput, match="2 GPUs, but this machine has 1"):
        shares(job(), "a")


def test_local_processes_share_the_cores_unless_training_is_synchronous():
    assert [each.threads for each in shares(job(), "", cores=6)] == [2, 2, 2]
    assert [each.threads for each in shares(job(staleness=0), "", cores=6)] == [6, 3, 3]
    assert [each.threads for each in shares(job(), "", cores=1)] == [1, 1, 1]
