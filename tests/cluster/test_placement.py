"""Where replicas go, and which placements are refused."""

import os

import pytest
from msgspec.structs import replace

from hpc_rl.cluster import plan, resources
from hpc_rl.cluster.executors import JobRequest
from hpc_rl.cluster.fit import check_fit
from hpc_rl.errors import BadInput
from hpc_rl.launch import lifecycle
from hpc_rl.roles.node import share_out
from hpc_rl.rundir.state import TRAINER, ExitReason, Slot, SubmitOrigin
from hpc_rl.spec.load import job_layers
from hpc_rl.weights.broadcast.group_spec import configure_nccl
from tests.rundir.builders import make_state

COLOCATED = "cluster.layout=colocated trainer.sbatch.nodes=2 trainer.sbatch.gpus-per-node=4"


def job(backend, settings=""):
    return job_layers({}, [f"rollout.backend={backend}", *settings.split()]).to_job()


def machine(gpus=""):
    return SubmitOrigin("", "", 8, list(gpus))


def state_of(job):
    return replace(make_state(), job=job)


@pytest.mark.parametrize(
    ("backend", "settings", "options"),
    [
        (
            "sglang:d3t16",
            "rollout.sbatch.nodes=2",
            "nodes=2 ntasks=2 ntasks-per-node=1 gpus-per-node=8",
        ),
        ("sglang:d9t2", "cluster.replicas_per_node=4", "nodes=1 ntasks=1 gpus-per-node=8"),
        ("sglang:d9t2", "cluster.gpu_option=gres", "nodes=1 ntasks=1 gres=gpu:2"),
        (
            "sglang:t4",
            "cluster.gpu_option=gres cluster.gpu_type=h100 rollout.sbatch.gres=tmp:9",
            "nodes=1 ntasks=1 gres=tmp:9,gpu:h100:4",
        ),
        (
            "sglang:t4",
            "cluster.gpu_option=gpus rollout.sbatch.nodes=2 rollout.sbatch.gpus-per-node=a100:2",
            "nodes=2 ntasks=2 ntasks-per-node=1 gpus=a100:4",
        ),
        (
            "torch",
            "cluster.drop_options=mem rollout.sbatch.mem=9G cluster.sbatch.mail-type=END",
            "nodes=1 ntasks=1 gpus-per-node=1",
        ),
        ("sglang:d5t2", "cluster.layout=het", "ntasks=5 gpus-per-task=2"),
        (
            "sglang:d5t2",
            "cluster.layout=het cluster.replicas_per_node=fill rollout.sbatch.gres=gpu:8",
            "nodes=2 ntasks=2 ntasks-per-node=1 gres=gpu:8",
        ),
        (
            "sglang:d3t8",
            "cluster.layout=het rollout.sbatch.nodes=2 rollout.sbatch.gpus=8",
            "nodes=6 ntasks=6 ntasks-per-node=1 gpus=24",
        ),
    ],
)
def test_the_replicas_ask_for_what_their_shape_needs_in_the_sites_words(backend, settings, options):
    check_fit(job(backend, settings), machine())
    expected = dict(option.split("=") for option in options.split())
    assert resources.options_for(job(backend, settings), "rollout") == expected


@pytest.mark.parametrize(
    ("backend", "settings", "message"),
    [
        ("sglang:d4t16", "rollout.sbatch.gpus-per-node=8", "set rollout.sbatch.nodes: 2"),
        ("sglang:t3", "rollout.sbatch.nodes=2", "can't be spread evenly"),
        ("torch:d2", "rollout.sbatch.nodes=2", "counts the nodes of one replica"),
        ("torch:d2", "rollout.sbatch.ntasks=2", "cluster.replicas_per_node"),
        (
            "sglang:t4",
            "cluster.replicas_per_node=4 rollout.sbatch.gres=gpu:8",
            "needs 16 GPUs a node",
        ),
        (
            "sglang:d4t2",
            "rollout.sbatch.gres=gpu:8",
            "would use 2 of them.*replicas_per_node: fill",
        ),
        ("torch", "trainer.sbatch.ntasks=8 trainer.sbatch.gres=gpu:4", "nodes and gpus-per-node"),
        ("torch", "trainer.sbatch.tres-per-task=gres/gpu=2", "1 task.*2 GPU"),
        ("torch", "trainer.sbatch.clusters=a rollout.sbatch.clusters=b", "must all be on one"),
        ("torch", "cluster.sbatch.M=all", "must all be on one"),
        ("torch", "cluster.layout=het trainer.sbatch.mem=9G", "set rollout.sbatch.mem"),
        ("torch", r"run_dir=/a\b", "a backslash"),
        ("torch", "run_dir=/a,b cluster.container.image=/i.sif", "no container can mount"),
        ("sglang:d5t2", COLOCATED, "10 trainer ranks"),
        ("sglang:d1t8", COLOCATED, "would spread a replica over nodes"),
        ("sglang:d2t3", COLOCATED, "would spread a replica over nodes"),
        ("sglang:t2", f"{COLOCATED} trainer.sbatch.gpu-bind=closest", "binds each to its own"),
        ("sglang:d4t2", f"{COLOCATED} cluster.ports=3000-3002", r"3 port.*4 are needed"),
        ("sglang:d3", "cluster.executor=local cluster.ports=3000", "6 are needed"),
        ("sglang:d4t2", f"{COLOCATED} weights.via=broadcast", "NCCL.*delta or disk"),
    ],
)
def test_a_placement_that_cannot_work_is_refused_with_a_fix(backend, settings, message):
    with pytest.raises(BadInput, match=message):
        check_fit(job(backend, settings), machine())


@pytest.mark.parametrize(
    ("settings", "gpus", "shared"),
    [
        ("cluster.executor=local", "abc", False),
        ("cluster.executor=local", "ab", True),
        ("cluster.executor=local", "", False),
        ("cluster.executor=local cluster.layout=colocated", "abc", True),
        ("cluster.executor=local cluster.layout=colocated", "", False),
        ("cluster.executor=slurm", "a", False),
        ("cluster.executor=slurm cluster.layout=colocated", "a", False),
    ],
)
def test_it_is_known_whether_two_processes_would_be_on_one_gpu(settings, gpus, shared):
    assert resources.shares_gpus(job("torch:d2", settings), machine(gpus)) == shared


@pytest.mark.parametrize(
    ("settings", "added"),
    [
        ("", {"cpus-per-gpu": "4", "mem-per-gpu": "32G"}),
        ("cluster.sbatch.cpus-per-task=8", {"mem-per-gpu": "32G"}),
        ("cluster.sbatch.mem=100G", {"cpus-per-gpu": "4"}),
        ("cluster.drop_options=mem-per-gpu", {"cpus-per-gpu": "4"}),
        ("cluster.sbatch.exclusive=true", {}),
        ("cluster.gpu_option=gres", {}),
    ],
)
@pytest.mark.parametrize("role", ["trainer", "rollout"])
def test_each_gpu_comes_with_cpus_and_memory_unless_the_job_asks_otherwise(role, settings, added):
    asked = job("sglang:d2t2", f"cluster.executor=slurm trainer.sbatch.gpus-per-node=8 {settings}")
    options = resources.options_for(asked, role)
    assert {name: each for name, each in options.items() if name.endswith("-per-gpu")} == added


@pytest.mark.parametrize(
    ("backend", "gpus", "layout"),
    [("sglang", "0", "colocated"), ("sglang", "01", "array"), ("torch", "0", "array")],
)
def test_a_local_server_takes_turns_with_a_trainer_on_its_gpu(
    backend, gpus, layout, tmp_path, monkeypatch
):
    monkeypatch.setattr(lifecycle, "current_origin", lambda: machine(gpus))
    asked = job(backend, f"model=any trainer.steps=1 run_dir={tmp_path}")
    assert lifecycle.with_run_executor(asked, "local").cluster.layout == layout
    limited = replace(asked.rollout, server_args={"mem_fraction_static": 0.3})
    asked = replace(asked, rollout=limited)
    assert lifecycle.with_run_executor(asked, "local").cluster.layout == "array"


def test_two_jobs_on_one_node_are_two_hosts_to_a_broadcast(monkeypatch):
    hosts = set()
    for job_id in ("7", "7", "8"):
        monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": job_id, "SLURM_STEP_ID": "0"})
        configure_nccl(job("sglang", "weights.via=broadcast"))
        hosts.add(os.environ["NCCL_HOSTID"])
    assert len(hosts) == 2


def test_the_replicas_of_a_node_have_gpus_and_cores_of_their_own():
    berths = share_out(job("sglang:t2"), 2, list("4567"), list(range(9)), threads=9)
    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in berths] == ["4,5", "6,7"]
    assert [each.cores for each in berths] == [{0, 1, 2, 3}, {4, 5, 6, 7}]
    assert {each.environment["OMP_NUM_THREADS"] for each in berths} == {"4"}


def test_a_colocated_replica_has_the_gpus_of_its_ranks():
    pairs, singles = (resources.colocation_of(job(b, COLOCATED)) for b in ("sglang:t2", "torch"))
    assert pairs.gpus_of(2, list("4567")) == ["6", "7"]
    assert singles.gpus_of(2, ["0"]) == ["0"] and pairs.gpus_of(2, []) == []


def test_a_colocated_replica_is_forked_by_the_first_of_its_ranks():
    colocation = resources.colocation_of(job("sglang:d3t2", COLOCATED))
    assert [colocation.replica_of(rank) for rank in range(4)] == [0, None, 1, None]
    assert (colocation.nodes, colocation.replicas_per_node) == (2, 2)


def test_a_job_of_several_replicas_is_wanted_until_the_last_of_them_is_given_up():
    state = state_of(job("torch:d3", "cluster.replicas_per_node=2"))
    for index, missing in ((0, (0, 2)), (1, (2,)), (2, ())):
        state = plan.record_crash(
            state, Slot("rollout", index), "", ExitReason("gave up", "no CUDA")
        )
        state = plan.review(state, {}, {}, now=0)
        assert plan.missing_jobs(state, {}, queues=True).replicas == missing
    assert state.ending.state == "failed" and "no CUDA" in state.ending.reason


def test_spares_are_queued_an_array_at_a_time_behind_the_jobs_that_cannot_submit():
    state = state_of(
        job("torch:d2", "cluster.executor=slurm cluster.jobs_may_submit=no cluster.spares=1")
    )
    first, second = Slot("rollout", 0), Slot("rollout", 1)
    jobs = {"1": TRAINER, "2_0": first, "2_1": second}
    for request, more in [
        (JobRequest("trainer", after_end="1"), {"3": TRAINER}),
        (JobRequest("rollout", (0, 1), after_end="2"), {"4_0": first, "4_1": second}),
        (None, {}),
    ]:
        assert plan.next_spares(replace(state, jobs=jobs)) == request
        jobs |= more
    assert plan.review(replace(state, jobs=jobs), {}, {}, now=0).jobs == jobs
