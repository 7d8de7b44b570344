"""What a served model answers, and which teachers and names are refused at submission."""

import asyncio

import msgspec
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hpc_rl.errors import BadInput
from hpc_rl.lm.prepare import prepare
from hpc_rl.lm.served.actor import ServedActor
from hpc_rl.lm.served.client import ChatCall, ScoreCall
from hpc_rl.spec.job import Job
from hpc_rl.spec.load import load_job
from hpc_rl.spec.sections.rollout import Sampling
from hpc_rl.spec.sections.serve import ServeSettings
from hpc_rl.spec.served import served_job
from tests.lm.engines.models import save_reciter

CHAT = [{"role": "user", "content": "2+3?"}, {"role": "assistant", "content": "5"}]


def answers(folder, calls, **settings):
    job = Job(name="", run_dir="", serve={"a": ServeSettings(model=str(folder), **settings)})
    actor = ServedActor(served_job(job, "a"), folder)

    async def answer(call):
        return msgspec.msgpack.decode(await actor.answer(msgspec.msgpack.encode(call)))

    async def main():
        try:
            await actor.start()
            return await asyncio.gather(*map(answer, calls), return_exceptions=True)
        finally:
            await actor.close()

    return asyncio.run(main())


def test_a_judge_replies_to_a_text_or_to_messages(tiny_llama, tmp_path):
    folder, sampling = (
        save_reciter(tiny_llama, tmp_path, "\nyes", 9),
        Sampling(max_new_tokens=3, temperature=0),
    )
    calls = [ChatCall("2+3?", sampling, {}), ChatCall(CHAT[:1], sampling, {}), ScoreCall(CHAT)]
    *replies, refusal = answers(folder, calls)
    assert replies == ["yes", "yes"] and "Call its chat()" in str(refusal)
    thinker = save_reciter(tiny_llama, tmp_path / "thinker", "\n<think>a", 9)
    [refusal] = answers(thinker, [ChatCall("2+3?", Sampling(max_new_tokens=8, temperature=0), {})])
    assert "still reasoning after 8 tokens" in str(refusal)


@pytest.mark.parametrize("engine", ["torch", pytest.param("sglang", marks=pytest.mark.sglang)])
def test_a_reward_model_scores_a_chat_as_transformers_does(tiny_llama, tmp_path, request, engine):
    torch.manual_seed(0)
    network = AutoModelForSequenceClassification.from_pretrained(tiny_llama, num_labels=1)
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path)
    expected = network(**tokenizer.apply_chat_template(CHAT, return_tensors="pt")).logits.item()
    python = request.getfixturevalue("sglang_python") if engine == "sglang" else None
    calls = [ScoreCall(CHAT), ChatCall("2+3?", Sampling(), {})]
    score, refusal = answers(tmp_path, calls, backend=engine, python=python)
    assert score == [pytest.approx(expected, abs=1e-4)] and "call its score()" in str(refusal)


@pytest.fixture
def refusal(tiny_llama, tmp_path):
    def refusal(*overrides):
        (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "answer": "5"}')
        text = f"model: {tiny_llama}\ndata: {{train: rows.jsonl}}\ntrainer: {{steps: 1}}"
        (tmp_path / "job.yaml").write_text(text)
        with pytest.raises(BadInput) as caught:
            prepare(load_job(tmp_path / "job.yaml", overrides), tmp_path / "inputs", print)
        return str(caught.value)

    return refusal


def test_a_teacher_with_other_token_ids_is_refused(refusal, smollm):
    said = refusal("trainer.algorithm=distill", "trainer.teacher=big", f"serve.big.model={smollm}")
    assert said.startswith("serve.big: The teacher scores the student's token ids")


def test_a_served_name_that_the_job_lacks_is_refused_at_its_line(refusal, tiny_llama, tmp_path):
    code = (
        "import hpc_rl\nasync def score(sample):\n    await hpc_rl.served_model('jugde').chat('a')"
    )
    (tmp_path / "judged.py").write_text(code)
    said = refusal(f"rollout.reward={tmp_path}/judged.py:score", f"serve.judge.model={tiny_llama}")
    assert 'judged.py:3: served_model names "jugde"' in said and "Did you mean judge?" in said


def test_a_label_with_no_tests_and_a_missing_sandbox_are_refused(
    refusal, bubblewrap, tmp_path, monkeypatch
):
    assert "rows.jsonl:1: The label '5' holds no test" in refusal("rollout.reward=code")
    (tmp_path / "boxed.py").write_text(
        "from hpc_rl import Sandbox as Box\nopened = Box\ndef score(sample): opened()"
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    for reward in ("code", f"{tmp_path}/boxed.py:score"):
        assert "there is no bwrap here" in refusal(f"rollout.reward={reward}")
