"""A script's replicas get the same care as a run's."""

import asyncio
import os
import signal
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hpc_rl import RolloutController
from hpc_rl.errors import BadInput, RunError
from hpc_rl.rollout.controller.controller import Controller
from hpc_rl.scripting import weight_updates
from tests.scripting.test_rollout_controller import TAGGED, THEIRS, until


@contextmanager
def started(model, folder, **settings):
    rollout = {"backend": "torch:d1", "sampling": {"max_new_tokens": 1}}
    job = {"model": model, "run_dir": folder / "run", **settings}
    with RolloutController(job | {"rollout": rollout | settings.get("rollout", {})}) as controller:
        yield controller


@pytest.fixture(scope="module")
def controller(tiny_llama, tmp_path_factory):
    settings = {"cluster": {"silence_limit": 8}, "weights": {"timeout": 3}}
    with started(tiny_llama, tmp_path_factory.mktemp("faults"), **settings) as controller:
        yield controller


def changed(folder, factor):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data *= factor
    return model


def assert_serves(controller, model):
    sample = asyncio.run(controller.agenerate([5, 6, 7]))
    expected = model(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(-1)[sample.tokens[3]]
    assert sample.logprobs == pytest.approx([expected.item()], abs=1e-4)


def test_a_hung_replica_is_replaced(controller):
    (hung,) = controller.workers
    os.kill(hung.pid, signal.SIGSTOP)
    assert all(controller.rollout_batch(["hi"]))
    assert [worker.pid for worker in controller.workers] != [hung.pid]


def test_weights_can_be_updated_during_a_pause(controller, tiny_llama):
    controller.pause()
    asyncio.run(controller.update_weights_from_distributed(model := changed(tiny_llama, 2)))
    controller.resume()
    assert_serves(controller, model)


def test_an_update_leaves_the_scripts_model_and_random_state_alone(controller, tiny_llama):
    model, expected = changed(tiny_llama, 2).train(), changed(tiny_llama, 2).state_dict()
    random_state = torch.get_rng_state()
    asyncio.run(controller.update_weights_from_distributed(model))
    assert model.training and torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), expected)


def test_a_folder_larger_than_the_probes_memory_is_served(
    controller, tiny_llama, tmp_path, monkeypatch
):
    (model := changed(tiny_llama, 3)).save_pretrained(tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr(weight_updates, "_PROBE_MEMORY", size * 9 // 10)
    asyncio.run(controller.update_weights_from_disk(tmp_path))
    assert_serves(controller, model)


def test_only_the_newest_versions_files_are_kept_in_any_order_of_versions(controller, tiny_llama):
    for version in (9, 3):
        asyncio.run(controller.update_weights_from_disk(tiny_llama, version))
    assert len(list(controller.path.glob("weights/version-*"))) == 1


@pytest.mark.parametrize(
    ("value", "words"),
    [(None, "model.norm.weight"), (torch.ones(3), "model.norm.weight"), (torch.nan, "not finite")],
    ids=["missing", "other shape", "NaN"],
)
def test_a_folder_with_wrong_tensors_is_refused(controller, tiny_llama, tmp_path, value, words):
    tensors, version = load_file(tiny_llama / "model.safetensors"), controller.get_version()
    norm = tensors.pop("model.norm.weight")
    if value is not None:
        tensors["model.norm.weight"] = value if torch.is_tensor(value) else norm * value
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(BadInput, match=words):
        asyncio.run(controller.update_weights_from_disk(tmp_path))
    assert controller.get_version() == version


def test_updates_go_through_the_disk_while_broadcasts_fail(controller, tiny_llama):
    assert not controller.call(f"{THEIRS}:refuse_broadcasts").errors
    (before,) = controller.workers
    asyncio.run(controller.update_weights_from_distributed(model := changed(tiny_llama, 4)))
    assert_serves(controller, model)
    assert [worker.pid for worker in controller.workers] == [before.pid]
    assert list(controller.path.glob("weights/version-*/model.safetensors"))


def test_an_engine_that_ignores_an_update_fails_the_probe(tiny_llama, tmp_path, monkeypatch):
    close = Controller.close

    async def close_slowly(self):
        """Meanwhile no replica is left, which must not count as all being up to date."""
        await asyncio.sleep(1)
        await close(self)

    monkeypatch.setattr(Controller, "close", close_slowly)
    changed(tiny_llama, 9).save_pretrained(tmp_path / "new")
    with started(tiny_llama, tmp_path, rollout={"restarts": 0}) as controller:
        assert not controller.call(f"{THEIRS}:ignore_updates").errors
        with pytest.raises(RunError, match="log-probabilities for a fixed input"):
            asyncio.run(controller.update_weights_from_disk(tmp_path / "new"))


def test_an_update_through_the_copy_for_evaluation_is_the_one_that_is_sent_again(
    tiny_llama, tmp_path
):
    with started(tiny_llama, tmp_path, rollout={"restart_delay": 0}) as controller:
        other = controller.for_evaluation()
        asyncio.run(controller.update_weights_from_distributed(changed(tiny_llama, 2)))
        asyncio.run(other.update_weights_from_distributed(model := changed(tiny_llama, 3)))
        os.kill(controller.workers[0].pid, signal.SIGKILL)
        assert_serves(controller, model)
        logs = "".join(log.read_text() for log in controller.path.glob("logs/rollout/*"))
        assert "fixed input" not in logs


def test_an_update_does_not_wait_for_a_replica_that_is_draining(tiny_llama, tmp_path):
    with started(tiny_llama, tmp_path, rollout={"backend": "torch:d2"}) as controller:
        controller.submit("hi", TAGGED, {"gate": str(tmp_path / "never")})
        until(lambda: controller.workers[0].running)
        pool = controller._thread.controller.pool
        controller._thread.do(lambda: pool.drain(pool.replicas[0]))
        asyncio.run(asyncio.wait_for(controller.update_weights_from_disk(tiny_llama), 60))
        assert [worker.version for worker in controller.workers] == [0, 1]


def test_whoever_waits_when_the_controller_is_destroyed_is_told_so(tiny_llama, tmp_path):
    controller = RolloutController({"model": tiny_llama, "run_dir": tmp_path / "run"})
    with pytest.raises(TimeoutError):
        controller.initialize(timeout=0)
    waiting = controller._thread.spawn(asyncio.Event().wait())
    controller.destroy()
    assert "was destroyed" in str(waiting.exception())
