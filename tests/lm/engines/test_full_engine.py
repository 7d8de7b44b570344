"""Engines in bfloat16 with room for two generations. SGLang starts with random weights."""

import asyncio
import shutil

import pytest
from safetensors.torch import load_file, save_file

from hpc_rl.errors import RunError
from hpc_rl.lm.engines.engine import build_engine
from hpc_rl.lm.rollout import engine_queue
from hpc_rl.lm.rollout.engine_queue import EngineQueue, Ticket
from hpc_rl.lm.sample import Sample
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from tests.lm.engines.test_contract import PROMPT, holds_more_than
from tests.lm.waiting import until

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module", params=["torch", pytest.param("sglang", marks=pytest.mark.sglang)])
def engine(request, run, weights):
    rollout = RolloutSettings(max_sequences=2)
    if request.param == "sglang":
        job = Job(name="test", run_dir="unused", rollout=RolloutSettings(backend="sglang"))
        options = parse_backend("sglang").description.default_options(job, "llama", False, True)
        python = request.getfixturevalue("sglang_python")
        options["max-running-requests"] = 2
        rollout = RolloutSettings(backend="sglang", python=python, server_args=options)
    engine = build_engine(weights[0], rollout, "bfloat16")
    try:
        run(engine.start())
        yield engine
    finally:
        run(engine.close())


def test_a_first_update_that_drops_one_small_tensor_is_refused(run, engine, weights, tmp_path):
    """It must be this module's first."""
    name, folder = "model.layers.1.input_layernorm.weight", tmp_path / "weights"
    tensors = load_file(shutil.copytree(weights[1], folder) / "model.safetensors")
    del tensors[name]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(RunError, match=rf"(lack tensor|in 1 tensor\(s\), such as) {name}"):
        run(engine.load(folder, 1))
    run(engine.load(weights[1], 1))


async def roll_out(queue, engine, ticket, length):
    with queue.generating(ticket):
        sampling = Sampling(max_new_tokens=length)
        return await engine.generate(Sample(tokens=PROMPT), sampling, priority=ticket.priority)


async def waiting(engine, count):
    async def has_them():
        return (await engine.backlog()).waiting == count

    await until(has_them)


def test_generations_that_are_due_stay_ahead_across_an_update_and_only_the_others_are_excused(
    run, engine, weights, monkeypatch
):
    monkeypatch.setattr(engine_queue, "POLL_S", 0.05)
    due, new, queue = Ticket(priority=0), Ticket(priority=-1), EngineQueue(engine)

    async def crowded():
        await engine.load(weights[0], 0)
        first = [asyncio.create_task(roll_out(queue, engine, due, 500)) for _ in range(2)]
        await until(lambda: holds_more_than(engine, 2 * len(PROMPT) + 4))
        later = asyncio.create_task(roll_out(queue, engine, new, 1))
        await waiting(engine, 1)
        await engine.load(weights[1], 1)
        done, _ = await asyncio.wait([*first, later], return_when=asyncio.FIRST_COMPLETED)
        assert done & set(first)
        await asyncio.wait([*first, later])
        queue.close()
        return first[0].result()

    assert set(run(crowded()).versions) == {0, 1}
    assert new.queued_seconds > 2 * due.queued_seconds
