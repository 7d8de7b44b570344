"""Whatever sampled a token, the trainer gives it the same probability. On both engines.

The model has code of its own, so the same runs show that trust_remote_code reaches every process.
"""

import json
import shutil
import string
import subprocess
import sys

import pytest

from tests.runs.trial import language, merged

pytestmark = pytest.mark.timeout(900)

# SGLang serves it with its own Llama, by the class's name, but needs the code for the config.
OWN_CODE = """
import os

import transformers

from .own_name import MODEL_TYPE

open(os.environ["OWN_CODE_RAN"], "w").close()


class OwnConfig(transformers.LlamaConfig):
    model_type = MODEL_TYPE


class LlamaForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig


class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    pass
"""
WORKFLOW = """
import json


async def three_calls(engine, sample):
    await engine.generate(sample)
    first = {"response": sample.response, "status": sample.status, "eval": engine.is_eval}
    with open("first.jsonl", "a") as notes:
        print(json.dumps(first | {"last": sample.tokens[-1]}), file=notes)
    unlimited = {"top_k": None, "min_p": 0, "top_p": 1, "stop": [], "max_new_tokens": 3}
    await engine.generate(sample, **unlimited, temperature=0.3)
    await engine.generate(sample, **unlimited, temperature=0)
    async for _ in engine.stream(sample, temperature=1.5, top_k=7, stop=["?"], max_new_tokens=3):
        pass
    return sample
"""
LOAD = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[1:]:
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        print(type(kind.from_pretrained(folder, trust_remote_code=True)).__module__)
"""
STOP = list(string.ascii_lowercase)


@pytest.fixture
def own_model(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("OWN_CODE_RAN", str(tmp_path / "ran"))
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "own_code.py").write_text(OWN_CODE)
    (folder / "own_name.py").write_text('MODEL_TYPE = "own_llama"\n')
    classes = {"AutoConfig": "own_code.OwnConfig"}
    classes["AutoModelForCausalLM"] = "own_code.LlamaForCausalLM"
    update(folder / "config.json", model_type="own_llama", auto_map=classes)
    update(
        folder / "tokenizer_config.json",
        tokenizer_class="OwnTokenizer",
        auto_map={"AutoTokenizer": [None, "own_code.OwnTokenizer"]},
    )
    return folder


def update(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("engine", ["torch", pytest.param("sglang", marks=pytest.mark.sglang)])
def test_limits_stop_strings_and_a_calls_temperature_leave_no_logprob_gap(
    request, trial_of, own_model, engine
):
    sampling = {"temperature": 0.8, "top_k": 150, "top_p": 0.9, "min_p": 0.6, "stop": STOP}
    changes = {
        "trust_remote_code": True,
        "data": {"eval": "prompts.jsonl"},
        "rollout": {
            "backend": engine,
            "workflow": "flow.py:three_calls",
            "max_staleness": 0,
            "sampling": sampling | {"max_new_tokens": 200},
        },
        "eval": {"sampling": {"top_k": 5000, "min_p": 0, "stop": [], "max_new_tokens": 2}},
        "checkpoint": {"every": 2},
    }
    # Between them, the two runs load the model in every way that the trainer has.
    if engine == "sglang":
        changes["rollout"]["python"] = request.getfixturevalue("sglang_python")
        changes["trainer"] = {"algorithm": "ppo", "kl_weight": 0.1}
    else:
        changes["trainer"] = {"lora": {"targets": ["q_proj", "down_proj"]}, "kl_weight": 0.1}
    trial = trial_of(merged(language(own_model), changes))
    (trial.folder / "flow.py").write_text(WORKFLOW)

    trial.cli("run", "job.yaml")

    trial.assert_completed(3)
    for line in trial.lines("metrics"):
        assert line["logprob_gap"] < 1e-3 and line["grad_norm"] > 0
        assert 7 < line["top_p_kept_vocab_per_token"] <= 150
    trained = [note for note in trial.notes("first") if not note["eval"] and note["last"] != 2]
    assert trained
    for note in trained:
        assert note["status"] == "completed"
        assert [each for each in note["response"] if each in STOP] == [note["response"][-1]]
    assert any(note["status"] == "truncated" for note in trial.notes("first") if note["eval"])

    trial.cli("export", "run", "exported", "--step", 2)
    shutil.rmtree(own_model)
    folders = [trial.run / "final", trial.folder / "exported"]
    loaded = subprocess.check_output([sys.executable, "-c", LOAD, *folders], text=True).split()
    assert [module.rpartition(".")[2] for module in loaded] == ["own_code"] * 4


def test_a_models_code_is_never_run_or_asked_about_unless_it_is_trusted(
    own_model, tmp_path, monkeypatch
):
    from hpc_rl.lm.engines.engine import build_engine
    from hpc_rl.lm.training.lora import check_targets
    from hpc_rl.lm.training.objective import LanguageObjective
    from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
    from hpc_rl.spec.sections.trainer import LoraSettings, TrainerSettings

    monkeypatch.setattr("builtins.input", lambda *_: "y")
    for load in (
        lambda: build_engine(own_model, RolloutSettings(), "float32"),
        lambda: LanguageObjective(own_model, TrainerSettings(), Sampling()),
        lambda: check_targets(LoraSettings(), own_model),
    ):
        with pytest.raises(ValueError, match="trust_remote_code"):
            load()
    assert not (tmp_path / "ran").exists()
