import subprocess
import sys
from contextlib import suppress

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpc_rl.errors import BadInput
from hpc_rl.spec.job import Job
from hpc_rl.spec.load import load_job
from tests.spec.conftest import MINIMAL

CONTROL = "env: {id: CartPole-v1}\ntrainer:\n  steps: 3\n"


def test_four_keys_make_a_language_job(read, folder):
    job = read()
    assert (job.family, job.name, job.run_dir) == ("lm", "job", str(folder.parent / "runs/job"))
    assert (job.model, job.data.train) == ("org/model", str(folder / "train.jsonl"))
    assert msgspec.json.decode(msgspec.json.encode(job), type=Job) == job


def test_two_keys_make_a_ppo_job_and_named_modules_replace_the_default(read):
    job = read(base=CONTROL)
    assert (job.trainer.algorithm, list(job.modules)) == ("ppo", ["default"])
    assert list(read("modules: {mine: {hidden: [8]}}", base=CONTROL).modules) == ["mine"]


def test_scalars_mean_what_was_typed(read):
    job = read(
        "  lr: 1e-6\n  sbatch: {time: 12:00:00, account: 0123, partition: no}\n"
        "name: 1.10\nseed: 010\ncluster: {env: {A: on, B: 1.0, C: , D: ''}}"
    )
    assert job.trainer.sbatch == {"time": "12:00:00", "account": "0123", "partition": "no"}
    assert (job.trainer.lr, job.name, job.seed) == (0.000001, "1.10", 10)
    assert job.cluster.env == {"A": "on", "B": "1.0", "C": None, "D": ""}


def test_free_form_values_follow_yaml_1_2(read):
    job = read("", "rollout.reward_kwargs={a: [no, 1e-3, 010, 0x10, 1:30, True, ~, '5']}")
    assert job.rollout.reward_kwargs == {"a": ["no", 0.001, 10, 16, "1:30", True, None, "5"]}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("30m", 1800), ("1h30m", 5400), ("1:30:00", 5400), ("1-00:00:01", 86401)],
)
def test_durations(read, text, seconds):
    assert read(f"  step_timeout: {text}").trainer.step_timeout == seconds


@pytest.mark.parametrize(("text", "size"), [("1000", 1000), ("1.5K", 1536), ("2GiB", 2 << 30)])
def test_sizes(read, text, size):
    assert read("", f"checkpoint.keep_rollouts={text}").checkpoint.keep_rollouts == size


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("  batch_sise: 4", "Did you mean trainer.batch_size?"),
        ("  batch-size: 4", "Did you mean trainer.batch_size?"),
        ("  group_size: 4", "Did you mean rollout.group_size?"),
        ("  partition: gpu", "Did you mean trainer.sbatch.partition?"),
        ("trainer.lr: 1", "trainer: {lr: ...}"),
        ("zzz: 1", "The keys here are name, run_dir"),
        ("  steps: 4", "given twice, first at my jobs/job.yaml:7"),
        ("  batch_size: 1.5", 'trainer.batch_size is "1.5", but must be a whole number'),
        ("  batch_size: 0", "at least 1"),
        ("  batch_size:", "has no value"),
        ("  lr: .nan", "a number"),
        ("  lr: 1e999", "a number"),
        ("  lr: [1]", "one value"),
        ("  zero: 7", "0 or 1 or 2"),
        ("  step_timeout: soon", "30m"),
        ("  step_timeout: 0", "above 0"),
        ("  epochs: 2", "both set"),
        ("  algorithm: dpo", "dapo or dr_grpo or grpo"),
        ("  loss: gpso", "Did you mean gspo"),
        ("  advantage: mine.py:ranks", "mine.py, which does not exist"),
        ("  gamma: 0.9", "does nothing without a critic"),
        ("  decay_until: 2", "does nothing without trainer.lr_schedule"),
        ("  minibatches: 65", "a batch has 64 rollouts"),
        ("\tlr: 1", "Indent with spaces"),
        ("name: \x01", "control character"),
        ("name: ../up", "Use up"),
        ("name: !!python/object/apply:os.getcwd []", "tag"),
        ("name: *nothing", "&nothing"),
        ("env: {id: CartPole-v1}", "either model and data, or env"),
        ("modules: {a: {}}", "no meaning in a language job"),
        ("eval: {every: 5}", "data.eval"),
        ("checkpoint: 5", "keys with values"),
        ("callbacks: [hooks.py:Notify]", "hooks.py, which does not exist"),
        ("callbacks: [hooks.py]", "hooks.py:name"),
        ("cluster: {site: absent.yaml}", "does not exist"),
        ("cluster: {env: {A-B: x}}", "not a variable's name"),
        ("run_dir: train.jsonl/run", "is a file"),
        ("run_dir: $NO_SUCH_VARIABLE/run", "not set"),
    ],
)
def test_error_names_the_line_and_the_mend(refusal, line, message):
    text = refusal(line)
    assert text.startswith("my jobs/job.yaml:8: ")
    assert message in text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.lrr=1", "command line: there is no key trainer.lrr. Did you mean trainer.lr?"),
        ("lr=1", "Did you mean trainer.lr?"),
        ("trainer.lr", "key=value"),
        ("rollout.backend=sglang:4", "command line: rollout.backend"),
        ("rollout.sampling.temperature=0", "above 0"),
        ("rollout.reward=null", "rollout.reward is missing"),
        ("trainer.steps=null", "trainer.steps is missing"),
        ("model=null", "model is missing"),
        ("data.train=my jobs/trian.jsonl", "Did you mean train.jsonl?"),
        ("data={chat: false, system: Hi}", "data.template"),
        ("rollout.python=my jobs", "can't be run"),
        ("data.train=my jobs/*.parquet", "does not exist"),
        ("data.train=[my jobs/train.jsonl, my jobs/*.jsonl]", "train.jsonl twice"),
        ("data.eval=[]", "empty list"),
        ("rollout.reward=[a.b:score, c.d:score]", "two functions of one name"),
        ("rollout.reward={a: {function: math, weight: 0}}", "weight 0"),
        ("rollout.reward={a: {weight: 2}}", "function is missing"),
        ("rollout.sampling.top_k=1", "all alike"),
        ("rollout.reward_kwargs.x=.inf", "finite"),
    ],
)
def test_wrong_override_is_named(refusal, override, message):
    assert message in refusal("", override)


def test_control_job_refuses_what_it_would_ignore(refusal):
    assert "job.yaml:4: rollout.reward has no" in refusal("rollout: {reward: x}", base=CONTROL)
    assert "Use torch:d2" in refusal("rollout: {backend: 'sglang:d2'}", base=CONTROL)
    assert "env.id is missing" in refusal(base="env: {}")


def test_own_workflow_needs_no_reward(read):
    assert read("", "rollout.reward=null", "rollout.workflow=pkg.mod:run").rollout.reward is None


@pytest.mark.parametrize("text", ["{question} in \\boxed{}", "{question}", "a: b # c", "x=1", "[1"])
def test_text_on_the_command_line_stays_text(read, text):
    assert read("", f"data.template={text}").data.template == text


def test_paths_are_relative_to_where_they_were_typed(read, folder, monkeypatch):
    assert read("run_dir: out").run_dir == str(folder / "out")
    assert read("run_dir: out", "run_dir=out").run_dir == str(folder.parent / "out")
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    assert read("run_dir: $SCRATCH/50%").run_dir == "/scratch/me/50%"


def test_interpreter_stays_a_link(read, folder):
    (folder / "python").symlink_to(sys.executable)
    assert read(
        "", "rollout.backend=sglang", "rollout.python=my jobs/python"
    ).rollout.python == str(folder / "python")


@pytest.mark.parametrize("text", ["hooks.py:f", "hooks:f", "hooks.f"])
def test_module_beside_the_job_becomes_its_file(read, folder, text):
    (folder / "hooks.py").touch()
    job = read(f"callbacks: [{text}, installed.module:f]")
    assert job.callbacks == [f"{folder}/hooks.py:f", "installed.module:f"]


def test_default_name_is_safe(folder):
    (folder / "-my job's $v1.2.yaml").write_text(MINIMAL)
    assert load_job(folder / "-my job's $v1.2.yaml").name == "my-job-s-v1.2"


def test_site_lies_beneath_the_file_for_both_families(read, folder):
    (folder / "site.yaml").write_text(
        f"rollout: {{python: {sys.executable}}}\n"
        "cluster: {sbatch: {A: lab, partition: gpu, mem: 4G}, setup: [module load cuda]}"
    )
    lines = "cluster: {site: site.yaml, sbatch: {p: debug, mem: false}}"
    for job in (read(lines), read(lines, base=CONTROL)):
        assert job.cluster.sbatch == {"account": "lab", "partition": "debug", "mem": False}
        assert job.cluster.setup == ["module load cuda"]
        assert job.rollout.python == (sys.executable if job.model else None)


def test_eval_sampling_takes_the_rest_from_training(read):
    job = read("eval: {sampling: {temperature: 0}}", "rollout.sampling.max_new_tokens=12")
    assert (job.eval.sampling.temperature, job.eval.sampling.max_new_tokens) == (0, 12)


def test_secret_is_passed_by_name_and_never_echoed(read, refusal):
    message = refusal("", "cluster.env.HF_TOKEN=hunter2")
    assert "Export HF_TOKEN" in message
    assert "hunter2" not in message
    job = read("cluster: {env: {HF_TOKEN: , TOKENIZERS_PARALLELISM: false, NCCL_IB_PKEY: 1}}")
    assert job.cluster.env["HF_TOKEN"] is None


def test_anchors_and_merge_keys(read):
    job = read("  sbatch: &s {qos: a, mem: 1G}\ncluster:\n  sbatch: {qos: b, <<: *s}")
    assert job.cluster.sbatch == {"qos": "b", "mem": "1G"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_file_saved_on_windows_reads_the_same(read, folder, encoding):
    expected = read("name: café\n")
    (folder / "job.yaml").write_text(f"\ufeff{MINIMAL}name: café\n", encoding, newline="\r\n")
    assert load_job(folder / "job.yaml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\ntrainer:\n\tsteps: 3\n", ":3: .* a tab"),
        ("name:\xa0a\nseed: 1\n", ":1: .* no-break space"),
        ("```yaml\nseed: 1\n```\n", ":1: .* Markdown fence"),
    ],
)
def test_what_pasting_brings_along_is_named(folder, text, message):
    (folder / "pasted.yaml").write_text(text)
    with pytest.raises(BadInput, match=message):
        load_job(folder / "pasted.yaml")


def test_legacy_encoding_is_refused_at_its_line(folder):
    (folder / "job.yaml").write_text(MINIMAL + "name: café\n", "latin-1")
    with pytest.raises(BadInput, match=r"job\.yaml:8: .*UTF-8"):
        load_job(folder / "job.yaml")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("#" * 2**20, "1 MB"),
        ("a: " + "[" * 10**5, "nest"),
        (BOMB, "aliases"),
        ("a: &a [*a]", "&a"),
    ],
    ids=["size", "nesting", "aliases", "cycle"],
)
def test_runaway_file_is_refused(refusal, lines, message):
    assert message in refusal(lines)


def test_missing_file_points_to_the_starters(folder):
    with pytest.raises(BadInput, match="hpc-rl init arithmetic"):
        load_job("jobs/arithmetic.yaml")


@settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None, max_examples=40
)
@given(
    key=st.sampled_from(
        ["seed", "run_dir", "model", "callbacks", "trainer.step_timeout", "cluster.sbatch", "data"]
    ),
    value=st.text(" \n\0:-_.,[]{}&*!'\"$~/#019ae"),
)
def test_any_value_loads_or_is_refused_without_a_crash(read, key, value):
    with suppress(BadInput):
        read("", f"{key}={value}")
    with suppress(BadInput):
        read(f"{key}: {value}")


def test_loading_imports_nothing_heavy():
    code = "import sys, hpc_rl.spec.overrides; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
