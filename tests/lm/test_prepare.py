import os
import subprocess
import sys
from pathlib import Path

import pytest

from hpc_rl.errors import BadInput
from hpc_rl.lm.check.trial import try_out
from hpc_rl.lm.data.rows import RowFile
from hpc_rl.lm.prepare import prepare
from hpc_rl.spec.load import SHIPPED_JOBS, load_job

ARITHMETIC = SHIPPED_JOBS / "arithmetic.yaml"


@pytest.fixture
def tiny_job(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *overrides: load_job(ARITHMETIC, [f"model={tiny_llama}", *overrides])


def test_demo_prompt_is_23_tokens_and_its_answer_scores_1(smollm, tmp_path):
    job, shown = load_job(ARITHMETIC), []
    inputs = prepare(job, tmp_path, shown.append)
    assert (inputs.train_items, inputs.eval_items, inputs.model) == (80, 20, str(smollm))
    assert inputs.fingerprints["model"] == smollm.name
    assert {len(row.tokens) for row in RowFile(tmp_path / "train.rows")} == {23}
    assert try_out(job, inputs, shown.append) == 0
    assert "<|im_start|>user\nWhat is 0+" in shown[-4]
    assert shown[-2].startswith("A right answer earns 1")


def test_cached_model_is_prepared_offline_and_without_torch(smollm, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    code = (
        "import pathlib, sys; from hpc_rl import load_job; from hpc_rl.lm.prepare import prepare;"
        "prepare(load_job(sys.argv[1]), pathlib.Path(sys.argv[2]), print)"
    )
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", code, ARITHMETIC, tmp_path]
    assert "80 prompts" in subprocess.check_output(command, env=environment, text=True)


def test_fingerprint_follows_the_rows_and_skips_are_shown(tiny_job, tmp_path):
    shown, prints = [], []
    for answer in (1, 2):
        Path("a.csv").write_text(f"prompt,answer\nq,{answer}\n{'q' * 2000},0\n")
        job = tiny_job("data.train=a.csv", "data.overlong=skip")
        prints.append(prepare(job, tmp_path, shown.append).fingerprints)
    assert [key for key in prints[0] if prints[0][key] != prints[1][key]] == ["data.train"]
    assert "1 skipped" in shown[0]


@pytest.mark.parametrize(
    ("source", "override", "message"),
    [
        ("", "rollout.reward=gsm8", "Did you mean gsm8k"),
        ("", "rollout.reward_kwargs.strict=true", "strict.*rollout.reward_kwargs"),
        ("def f(prompt, reply): ...", "rollout.reward=mine.py:f", "called with .sample."),
        ("def f(solution_str, gold): ...", "rollout.reward=mine.py:f", "missing.*gold"),
        (
            "def f(completions, gold): ...",
            "rollout.reward=mine.py:f",
            'takes "gold".*no such column',
        ),
        ("", "rollout.reward={a: gsm8k, b: mine.py:absent}", "absent"),
        ("def f(engine, sample): ...", "rollout.workflow=mine.py:f", "async def"),
        ("import no_such_thing", "rollout.reward=mine.py:f", 'mine.py", line 1'),
        ("import os; os._exit(7)", "rollout.reward=mine.py:f", "status 7"),
        ("", "model=.", "config.json"),
    ],
)
def test_wrong_job_is_refused(tiny_job, tmp_path, source, override, message):
    Path("mine.py").write_text(source)
    with pytest.raises(BadInput, match=message):
        prepare(tiny_job(override), tmp_path, print)


def test_interpreter_without_sglang_is_refused(tiny_job, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    job = tiny_job("rollout.backend=sglang", "rollout.python=bare/bin/python")
    with pytest.raises(BadInput, match="has no sglang"):
        prepare(job, tmp_path, print)


@pytest.mark.sglang
def test_tensor_parallelism_must_divide_the_heads(tiny_job, sglang_python, tmp_path):
    job = tiny_job("rollout.backend=sglang:t3", f"rollout.python={sglang_python}")
    with pytest.raises(BadInput, match=r"4 attention heads.*t1 or t2 or t4"):
        prepare(job, tmp_path, print)
