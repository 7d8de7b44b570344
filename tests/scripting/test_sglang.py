"""A RolloutController on real SGLang servers, started and provided."""

import asyncio
import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from hpc_rl import RolloutController

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]
THEIRS = Path(__file__).with_name("theirs.py")


def targets(controller):
    (file,) = controller.path.parent.glob("*/targets.json")
    return json.loads(file.read_text())


@pytest.fixture(scope="module")
def controller(tiny_llama, sglang_python, tmp_path_factory):
    rollout = {"backend": "sglang:d2", "python": sglang_python, "reward": "gsm8k"}
    rollout |= {"max_staleness": 1, "max_concurrent": 5, "sampling": {"max_new_tokens": 8}}
    job = {"model": tiny_llama, "run_dir": tmp_path_factory.mktemp("started") / "run"}
    job |= {"trainer": {"batch_size": 128}, "rollout": rollout}
    with RolloutController(job) as controller:
        yield controller


def test_two_servers_answer_ten_chat_prompts(controller):
    prompts = [[{"role": "user", "content": f"What is {n} + 1?"}] for n in range(10)]
    data = [{"prompt": prompt, "answer": f"#### {n + 1}"} for n, prompt in enumerate(prompts)]
    results = controller.rollout_batch(data, "rlvr", group_size=1)
    assert [result[0].prompt for result in results] == prompts
    for result in results:
        tensors = result.tensors()
        assert tensors["attention_mask"].sum() == len(result[0].tokens)
        assert tensors["rewards"].item() in (0, 1)


@pytest.mark.parametrize("version", [0, 10])
def test_the_endpoint_tags_a_completion_with_the_version_served(controller, version):
    controller.set_version(version)
    ((sample,),) = controller.rollout_batch(["hi"], f"{THEIRS}:by_endpoint", group_size=1)
    assert (sample.metadata["tag"], sample.version) == (f"version-{version}", version)


def test_updates_pauses_and_versions_reach_both_servers(controller, tiny_llama):
    tensors = load_file(tiny_llama / "model.safetensors")
    asyncio.run(controller.init_weights_update_group())
    asyncio.run(controller.update_weights_from_distributed(tensors, version=2))
    assert [asyncio.run(controller.agenerate("hi")).version for _ in "12"] == [2, 2]
    asyncio.run(controller.update_weights_from_disk(tiny_llama, version=4))
    assert [asyncio.run(controller.agenerate("hi")).version for _ in "12"] == [4, 4]
    assert not controller.call("pause").errors
    controller.submit("hi", "hpc_rl.lm.rollout.actor:generate_unscored", group_size=1)
    with pytest.raises(TimeoutError):
        controller.wait(1, timeout=2)
    controller.resume()
    assert controller.wait(1)[0][0].version == 4
    controller.set_version(10)
    assert [asyncio.run(controller.agenerate("hi")).version for _ in "12"] == [10, 10]


def test_servers_are_listed_once_and_a_provided_one_is_left_running(
    controller, tiny_llama, tmp_path, monkeypatch
):
    controller.for_evaluation().initialize(role="eval")
    started = targets(controller)
    assert [(each["labels"]["role"], each["labels"]["source"]) for each in started] == [
        ("rollout", "started")
    ] * 2

    (address,) = started[0]["targets"]
    keys = controller.call(f"{THEIRS}:server_key").values
    monkeypatch.setenv("SGLANG_API_KEY", keys[0])
    rollout = {"backend": "sglang:d1", "servers": [f"http://{address}"]}
    guest = RolloutController(
        {"model": tiny_llama, "run_dir": tmp_path / "run", "rollout": rollout}
    )
    guest.initialize(role="eval")
    assert asyncio.run(guest.agenerate("hi", max_new_tokens=2)).response_length
    (provided,) = targets(guest)
    assert provided["targets"] == [address]
    assert (provided["labels"]["role"], provided["labels"]["source"]) == ("eval", "provided")
    guest.destroy()

    assert all(controller.rollout_batch(["hi"] * 2, "hpc_rl.lm.rollout.actor:generate_unscored"))
    assert controller.call(f"{THEIRS}:server_key").values == keys
