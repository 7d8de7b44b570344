"""A key that is set takes effect or is refused."""

import subprocess

import pytest
import yaml
from msgspec import to_builtins
from msgspec.structs import replace

from hpc_rl.errors import BadInput
from hpc_rl.launch.changes import outdated_roles
from hpc_rl.rundir.layout import RunDir
from hpc_rl.scripting.arguments import job_of
from hpc_rl.spec.checks.job import FOREIGN_KEYS
from hpc_rl.spec.overrides import dump_job, override
from hpc_rl.spec.parsing.layers import Layer
from tests.runs.trial import COMMAND, merged

LANGUAGE = "model=org/model data.train=org/data rollout.reward=gsm8k trainer.steps=3"
CONTROL = "env.id=CartPole-v1 trainer.steps=3"
SGLANG = f"{LANGUAGE} rollout.backend=sglang:t2"
SERVERS = f"{SGLANG} rollout.servers=[http://127.0.0.1:1]"
COLOCATED = f"{LANGUAGE} cluster.layout=colocated"
ZERO = "trainer.deepspeed.zero_optimization"

# A sound job, a setting that would do nothing in it, and what the fix names.
CASES = [
    (f"{LANGUAGE} trainer.algorithm=rloo", "trainer.scale_advantages=true", "advantage: group"),
    (f"{LANGUAGE} trainer.advantage=my.own", "trainer.scale_advantages=true", "as they are"),
    (SGLANG, "rollout.max_sequences=64", "max-running-requests"),
    (SGLANG, "rollout.max_sequences=8", "max-running-requests"),
    (LANGUAGE, "trainer.deepspeed.expert_parallel={autoep_size:2}", "Use trainer.expert_parallel"),
    (LANGUAGE, "trainer.deepspeed.activation_checkpointing={}", "trainer.activation_checkp"),
    (LANGUAGE, "trainer.deepspeed.zero_optimisation={}", "Did you mean zero_optimization"),
    (LANGUAGE, "trainer.deepspeed.data_types.param_dtype=fp16", "Remove it"),
    (f"{LANGUAGE} trainer.zero=2", f"{ZERO}.stage3_max_live_parameters=9", "zero is 3"),
    (f"{LANGUAGE} trainer.zero=3", f"{ZERO}.zero_hpz_partition_size=2", "Remove it"),
    (f"{LANGUAGE} trainer.precision=float32", f"{ZERO}.overlap_comm=true", "1 or 2 or 3"),
    (LANGUAGE, f"{ZERO}.offload_optimizer={{pin_memory:true}}", "offload: optimizer"),
    (f"{LANGUAGE} trainer.offload=optimizer", f"{ZERO}.offload_optimizer.nvme_path=/x", "Remove"),
    (f"{LANGUAGE} trainer.zero=2", f"{ZERO}.round_robin_gradients=true", "Remove it"),
    (f"{LANGUAGE} trainer.zero=2", "trainer.deepspeed.prescale_gradients=true", "zero: 0"),
    (LANGUAGE, "trainer.clip=0.1", "trainer.minibatches"),
    (LANGUAGE, "trainer.clip_high=0.28", "trainer.minibatches"),
    (f"{CONTROL} trainer.passes=1 trainer.minibatches=1", "trainer.clip=0.1", "trainer.passes"),
    (LANGUAGE, "trainer.lr_floor=0", "trainer.lr_schedule"),
    (CONTROL, "trainer.decay_until=2", "trainer.lr_schedule"),
    (LANGUAGE, "trainer.gamma=0.9", "ppo"),
    (LANGUAGE, "trainer.gae_lambda=0.9", "ppo"),
    (LANGUAGE, "trainer.value_weight=1", "ppo"),
    (LANGUAGE, "trainer.critic_lr=1", "ppo"),
    (f"{LANGUAGE} trainer.kl_weight=0.1", "trainer.skip_flat_groups=true", "kl_weight"),
    (LANGUAGE, "checkpoint.keep_best=1", "data.eval"),
    (f"{CONTROL} eval.every=0", "checkpoint.keep_best=1", "eval.every"),
    (LANGUAGE, "eval.pass_reward=0.5", "eval.pass_at"),
    (f"{LANGUAGE} eval.sampling.temperature=0", "eval.sampling.top_p=0.9", "greedy"),
    (f"{LANGUAGE} trainer.lora={{}}", "weights.via=delta", "adapter"),
    (LANGUAGE, "weights.timeout=5", "broadcast"),
    (SERVERS, "weights.scratch=/tmp", "run directory"),
    (f"{SGLANG} rollout.sbatch.nodes=2", "weights.scratch=/tmp", "run directory"),
    (LANGUAGE, "rollout.python=/bin/sh", "rollout.backend: sglang"),
    (LANGUAGE, "rollout.server_args={dtype:half}", "rollout.backend: sglang"),
    (CONTROL, "cluster.ports=3000-3100", "only for SGLang"),
    (SERVERS, "rollout.python=/bin/sh", "already run"),
    (SERVERS, "rollout.server_args.mem_fraction_static=0.5", "already run"),
    (f"{CONTROL} rollout.restarts=0", "rollout.restart_delay=9", "rollout.restarts"),
    (COLOCATED, "rollout.max_staleness=1", "take turns"),
    (COLOCATED, "rollout.sbatch={mem:9G}", "trainer.sbatch"),
    (COLOCATED, "cluster.replicas_per_node=fill", "colocated"),
    (f"{COLOCATED} cluster.container.image=a", "cluster.container.rollout_image=b", "one image"),
    (f"{SGLANG} rollout.sbatch.nodes=2", "cluster.replicas_per_node=2", "sbatch.nodes"),
    (f"{CONTROL} cluster.executor=local", "cluster.container={image:a}", "local"),
    (CONTROL, "cluster.spares=2", "jobs_may_submit"),
    (f"{CONTROL} run_dir=/a/run", "cluster.runs=/b", "run_dir"),
    (CONTROL, "cluster.gpu_memory=80G", "language job"),
    (f"{LANGUAGE} cluster.sbatch.gres=gpu:4", "cluster.gpu_type=a100", "gpus-per-node"),
    (CONTROL, "cluster.gpu_option=gpus", "gpus-per-node"),
    (f"{CONTROL} modules.a.load_from=/", "warm_start={path:/}", "load_from"),
]
each_case = pytest.mark.parametrize(("job", "setting", "fix"), CASES, ids=[c[1] for c in CASES])


def spaced(setting):
    """YAML needs a space after the colon in braces."""
    return setting.replace(":", ": ") if "{" in setting else setting


def as_file(settings):
    values = {}
    for setting in settings.split():
        key, _, text = spaced(setting).partition("=")
        value = yaml.safe_load(text)
        for name in reversed(key.split(".")):
            value = {name: value}
        values = merged(values, value)
    return yaml.safe_dump(values)


@each_case
def test_a_key_that_would_do_nothing_is_refused_with_its_place_and_the_fix(
    read, refusal, job, setting, fix
):
    key, text = setting.partition("=")[0], as_file(f"{job} {setting}")
    read(base=as_file(job))
    place, said = refusal(base=text).split(": ", 1)
    assert said.startswith(f"{key} ") and fix in said
    file, line = place.split(":")
    assert file == "my jobs/job.yaml" and key.split(".")[-1] in text.splitlines()[int(line) - 1]
    assert refusal("", spaced(setting), base=as_file(job)) == f"command line: {said}"


@each_case
def test_a_site_profile_may_have_it_and_a_run_that_stored_it_goes_on(
    read, folder, job, setting, fix
):
    (folder / "site.yaml").write_text(as_file(setting))
    stored = read("", "cluster.site=my jobs/site.yaml", base=as_file(job))
    assert override(stored, ["trainer.steps=9"]).trainer.steps == 9
    read(base=dump_job(stored))
    # The job file, once the key has been removed from it.
    fixed = read(base=as_file(job))
    assert outdated_roles(RunDir(folder), stored, fixed, "start") <= {"trainer", "rollout"}


@pytest.mark.parametrize(
    "settings",
    [
        f"{LANGUAGE} trainer.algorithm=rloo trainer.scale_advantages=false trainer.gamma=1",
        f"{LANGUAGE} trainer.clip=0.2 trainer.lr_floor=0.1 checkpoint.keep_best=0",
        f"{LANGUAGE} trainer.algorithm=dapo trainer.minibatches=1",
        f"{LANGUAGE} trainer.loss=my.own trainer.clip=0.1 trainer.skip_flat_groups=false",
        f"{LANGUAGE} trainer.passes=2 trainer.clip=0.1 rollout.max_sequences=8 rollout.python=null",
        f"{LANGUAGE} {ZERO}.overlap_comm=true cluster.gpu_type=a100",
        f"{SERVERS} rollout.server_args.context_length=99",
        f"{COLOCATED} rollout.max_staleness=0 rollout.sbatch.time=5 trainer.sbatch.time=5",
        f"{CONTROL} cluster.layout=colocated rollout.max_staleness=2 checkpoint.keep_best=1",
    ],
)
def test_a_key_that_has_an_effect_or_says_what_happens_anyway_is_taken(read, settings):
    assert read(base=as_file(settings)) == read("", *settings.split(), base="")


def test_an_override_may_switch_off_what_the_file_sets_up_but_hides_no_mistake(read, refusal):
    served = f"{SGLANG} rollout.server_args.dtype=half"
    assert read("", "rollout.backend=torch", base=as_file(served)).rollout.backend == "torch"
    wrong = as_file(f"{served} rollout.max_sequences=8")
    assert "max_sequences" in refusal("", "rollout.backend=sglang:d2", base=wrong)


def test_a_runs_job_file_that_spells_out_unused_defaults_loads_until_one_is_changed(read, refusal):
    job = read(base=as_file(f"{SGLANG} trainer.algorithm=rloo"))
    values = Layer(to_builtins(job)).without(FOREIGN_KEYS["lm"]).values
    assert read(base=yaml.safe_dump(values)) == job
    values["rollout"]["max_sequences"] = 8
    assert "max_sequences is only for" in refusal(base=yaml.safe_dump(values))


def test_a_key_that_a_run_does_use_still_cannot_change(read, folder):
    job = read("  minibatches: 2")
    with pytest.raises(BadInput, match=r"trainer\.clip would change"):
        outdated_roles(
            RunDir(folder), job, replace(job, trainer=replace(job.trainer, clip=0.1)), "start"
        )
    with pytest.raises(BadInput, match="Move the folder"):
        override(job, ["run_dir=/elsewhere"])


def test_rollouts_with_no_trainer_refuse_only_what_their_replicas_would_pass_over():
    assert job_of({"model": "org/model", "weights": {"timeout": 5}}).weights.timeout == 5
    with pytest.raises(BadInput, match="only for the torch engine"):
        job_of({"model": "org/model", "rollout": {"backend": "sglang", "max_sequences": 8}})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *((f"{job} {setting}", fix) for job, setting, fix in (CASES[0], *CASES[3:5])),
        (f"{CONTROL} modules.a.conv=[[8,3,1]]", "modules.a.conv does nothing"),
    ],
)
def test_the_command_exits_with_2_and_makes_no_run(folder, settings, words):
    (folder / "job.yaml").write_text(as_file(settings))
    done = subprocess.run([COMMAND, "run", "job.yaml"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 2 and words in done.stderr
    assert not list(folder.glob("runs/*"))
