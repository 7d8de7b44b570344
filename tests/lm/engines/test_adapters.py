"""Both engines serve a LoRA adapter beside their bfloat16 weights."""

import asyncio
import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from hpc_rl.lm.engines.engine import build_engine
from hpc_rl.lm.model.probe import distance, score_probe
from hpc_rl.lm.sample import Sample
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from hpc_rl.spec.sections.trainer import LoraSettings, TrainerSettings
from tests.lm.engines.models import reference_logprobs
from tests.lm.engines.test_contract import PROMPT, generate, start_long_generation

pytestmark = pytest.mark.timeout(900)
ROUNDING = 0.03


@pytest.fixture(scope="module")
def base(weights, tmp_path_factory):
    """Each MLP has pairs of equal units, whose large output weights cancel."""
    folder = shutil.copytree(weights[0], tmp_path_factory.mktemp("base") / "model")
    network = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for mlp in (layer.mlp for layer in network.model.layers):
        for each in (mlp.gate_proj.weight, mlp.up_proj.weight):
            each[1::2] = each[::2]
        mlp.down_proj.weight[:, ::2], mlp.down_proj.weight[:, 1::2] = 96, -96
    network.bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def versions(base, tmp_path_factory):
    """Folders with only an adapter, and beside each the merged model in float32."""
    folders = []
    for version in range(3):
        torch.manual_seed(version)
        network = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        adapted = get_peft_model(network, LoraConfig(r=4, target_modules=["down_proj"]))
        for name, each in adapted.named_parameters():
            if ".lora_B." in name:
                each.data.normal_(std=0.1).clamp_(-0.2, 0.2)[0] = 0
        folders.append(tmp_path_factory.mktemp("version") / "sent")
        adapted.save_pretrained(folders[-1] / "adapter")
        adapted.merge_and_unload().save_pretrained(folders[-1].with_name("merged"))
    return folders


@pytest.fixture(scope="module", params=["torch", pytest.param("sglang", marks=pytest.mark.sglang)])
def engine(request, run, base):
    rollout = RolloutSettings(backend=request.param)
    if request.param == "sglang":
        rollout = RolloutSettings(backend="sglang", server_args={"enable-lora": True})
        trainer = TrainerSettings(lora=LoraSettings(rank=4, targets=["down_proj"]))
        job = Job(name="test", run_dir="unused", rollout=rollout, trainer=trainer)
        options = parse_backend("sglang").description.default_options(job, "llama", False, True)
        python = request.getfixturevalue("sglang_python")
        rollout = RolloutSettings(backend="sglang", python=python, server_args=options)
    engine = build_engine(base, rollout, "bfloat16")
    try:
        run(engine.start())
        yield engine
    finally:
        run(engine.close())


def test_a_change_that_merging_would_round_away_is_served_whole(run, engine, base, versions):
    exact = AutoModelForCausalLM.from_pretrained(versions[1].with_name("merged"))
    expected, start = score_probe(exact), AutoModelForCausalLM.from_pretrained(base)
    assert distance(score_probe(start), expected) > 5 * ROUNDING
    assert all(map(torch.equal, exact.bfloat16().parameters(), start.parameters()))
    files = set(versions[1].rglob("*"))

    run(engine.load_adapter(versions[1], 1))

    assert distance(run(engine.probe()), expected) < ROUNDING
    assert set(versions[1].rglob("*")) == files


def test_each_token_has_the_version_of_the_adapter_that_sampled_it(run, engine, versions):
    async def interrupted():
        await engine.load_adapter(versions[0], 0)
        running = await start_long_generation(engine, 150)
        await engine.load_adapter(versions[1], 1)
        await engine.load_adapter(versions[2], 2)
        return await asyncio.gather(running, generate(engine, max_new_tokens=20))

    [old], [new] = run(interrupted())

    assert old.versions[0] == 0 and new.versions == [2] * 20
    for sample in (old, new):
        exact = [reference_logprobs(each.with_name("merged"), sample) for each in versions]
        expected = [exact[version][at] for at, version in enumerate(sample.versions)]
        assert distance(sample.logprobs, expected) < ROUNDING


def test_an_engine_that_has_slept_keeps_only_the_next_adapter(run, engine, versions):
    run(engine.load_adapter(versions[0], 0))
    run(engine.sleep())
    run(engine.load_adapter(versions[1], 1))
    run(engine.set_version(5))
    sample = run(engine.generate(Sample(tokens=PROMPT), Sampling(max_new_tokens=20)))
    assert sample.versions == [5] * 20
    expected = reference_logprobs(versions[1].with_name("merged"), sample)
    assert distance(sample.logprobs, expected) < ROUNDING
    if hasattr(engine, "server"):
        models = json.loads(run(engine.server.call("v1/models")))["data"]
        assert sum(bool(each["parent"]) for each in models) == 1
