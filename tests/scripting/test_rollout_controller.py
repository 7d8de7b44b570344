"""A RolloutController on three real replicas, which its tests share."""

import asyncio
import itertools
import json
import os
import queue
import signal
import time
from pathlib import Path

import pytest
import torch

from hpc_rl import RolloutController, WorkflowContractError
from hpc_rl.errors import BadInput, RunError
from hpc_rl.rundir.layout import RunDir

THEIRS = Path(__file__).with_name("theirs.py")
TAGGED = f"{THEIRS}:tagged"
BATCH, CONCURRENT = 4, 6


@pytest.fixture(scope="module")
def shared(tiny_llama, tmp_path_factory):
    job = {
        "model": tiny_llama,
        "run_dir": tmp_path_factory.mktemp("serving") / "run",
        "rollout": {
            "backend": "torch:d3",
            "group_size": 1,
            "max_concurrent": CONCURRENT,
            "retries": 1,
            "restart_delay": 0,
            "sampling": {"max_new_tokens": 3},
        },
        "trainer": {"batch_size": BATCH},
    }
    with RolloutController(job, trace=True) as controller:
        workers = controller.workers
        yield controller
    assert controller.workers == [] and not any(map(is_alive, workers))
    controller.destroy()


@pytest.fixture
def controller(shared):
    """With room in its staleness window, whatever was done before."""
    shared.set_version(shared.get_version() + 100)
    until_current(shared)
    return shared


def is_alive(worker):
    return Path(f"/proc/{worker.pid}/cwd").exists()


def until(condition):
    while not condition():
        time.sleep(0.02)


def until_current(controller):
    until(lambda: [w.version for w in controller.workers] == [controller.get_version()] * 3)


def numbered(count):
    return [{"prompt": f"Say {number}.", "answer": number} for number in range(count)]


def test_an_idle_pool_takes_turns_and_a_busy_replica_is_passed_over(controller, tmp_path):
    places = [controller.rollout_batch(["hi"], TAGGED)[0][0].metadata["replica"] for _ in range(6)]
    assert places == [0, 1, 2, 0, 1, 2]

    controller.submit("hi", TAGGED, {"gate": str(tmp_path / "open")})
    samples = [asyncio.run(controller.agenerate("hi")) for _ in range(4)]
    traces = map(json.loads, (controller.path / "trace.jsonl").read_text().splitlines())
    issued = {trace["task"]: trace["timeline"][1]["replica"] for trace in traces}
    assert [issued[sample.group_index] for sample in samples] == [1, 2, 1, 2]
    (tmp_path / "open").touch()
    assert controller.wait(1)[0][0].metadata["replica"] == 0


def test_a_job_that_has_worked_is_recorded_so_that_its_crash_blames_no_node(controller):
    controller.rollout_batch(["hi"] * 3)
    state = RunDir(controller.path).state
    deadline = time.monotonic() + 60
    until(lambda: len(state.read().productive) == 3 or time.monotonic() > deadline)
    assert state.read().productive.keys() == state.read().jobs.keys() != set()


def test_a_timeout_says_how_many_arrived_and_loses_none(controller, tmp_path):
    quick = controller.submit("quick")
    slow = controller.submit("slow", TAGGED, {"gate": str(tmp_path / "open")})
    until(lambda: "enqueued 0, running 1," in controller.progress())
    with pytest.raises(TimeoutError, match="1 of 2 results"):
        controller.wait(2, timeout=0.1)
    (tmp_path / "open").touch()
    assert [result[0].group_index for result in controller.wait(2)] == [quick, slow]


def test_a_full_queue_pushes_back(controller):
    controller.pause()
    for _ in range(16 * CONCURRENT):
        controller.submit("hi")
    with pytest.raises(queue.Full, match="enqueued 96, running 0"):
        controller.submit("one too many")
    controller.resume()
    assert all(controller.wait(16 * CONCURRENT))


def test_rollout_batch_obeys_max_concurrent_and_no_other_limit(controller):
    version = controller.get_version()
    controller.set_version(0)
    while controller.get_capacity():
        controller.submit("hi")
        controller.wait(1)
    for count in (20, 120):
        samples = [sample for (sample,) in controller.rollout_batch(numbered(count), TAGGED)]
        assert [sample.label for sample in samples] == list(range(count))
        spans = [(sample.metadata["began"], sample.metadata["ended"]) for sample in samples]
        assert max(sum(a <= now < b for a, b in spans) for now, _ in spans) <= CONCURRENT

    controller.submit("held back")
    assert "the staleness window is full" in controller.progress()
    controller.submit("hi", TAGGED, is_eval=True, group_size=3)
    (result,) = controller.wait(1)
    assert [(each.metadata["is_eval"], each.metadata["size"]) for each in result] == [(True, 3)] * 3
    controller.set_version(version)
    assert controller.wait(1)[0][0].prompt == "held back"


def test_an_evaluation_takes_no_capacity_and_keeps_its_results_apart(controller, tmp_path):
    judge = controller.for_evaluation().initialize()
    judge.submit("exam", TAGGED, {"gate": str(tmp_path / "open")})
    until(lambda: "running 1," in controller.progress())
    assert controller.get_capacity() == CONCURRENT
    (tmp_path / "open").touch()
    with pytest.raises(TimeoutError):
        controller.wait(1, timeout=0.5)
    assert judge.wait(1)[0][0].metadata["is_eval"]
    judge.destroy()
    assert len(controller.workers) == 3


def test_filters_and_workflows_are_import_strings_checked_at_the_call(controller):
    with pytest.raises(BadInput, match="Pass an import string"):
        controller.submit("hi", should_accept_fn=lambda samples: True)
    for wrong in ({"should_accept_fn": "no.such:filter"}, {"workflow": f"{THEIRS}:absent"}):
        with pytest.raises(BadInput, match="Can't import"):
            controller.submit("hi", **wrong)
    results = controller.rollout_batch(numbered(4), should_accept_fn=f"{THEIRS}:even")
    assert [result is None for result in results] == [False, True, False, True]


def test_a_workflow_that_keeps_raising_reaches_the_caller(controller, caplog):
    assert controller.rollout_batch(["hi"], f"{THEIRS}:raises") == [None]
    assert caplog.text.count("LookupError: the tool is down") == 2
    with pytest.raises(RunError, match="the tool is down"):
        controller.rollout_batch(["hi"] * 3, f"{THEIRS}:raises")


def test_versions_pauses_and_resumes_reach_each_replica_once(controller):
    assert not controller.call(f"{THEIRS}:spy", failing=1).errors
    controller.pause()
    controller.submit("hi")
    controller.set_version(version := controller.get_version() + 1)
    until_current(controller)
    with pytest.raises(TimeoutError):
        controller.wait(1, timeout=0.3)
    controller.resume()
    assert controller.wait(1)[0][0].versions[0] == version == controller.get_version()
    assert controller.call("calls").values == {
        n: ["pause", "set_version", "resume"] for n in range(3)
    }
    controller.call(f"{THEIRS}:spy", failing=None)


def test_figures_merge_by_their_kind(controller, tmp_path):
    controller.export_stats()
    for _ in range(3):
        controller.rollout_batch(["hi"], f"{THEIRS}:recording")
    expected = {"mean": 0.6, "size_mean": 70 / 3, "size_min": 10, "size_max": 40, "calls": 8}
    assert controller.export_stats() == pytest.approx(expected)
    assert controller.export_stats() == {}


@pytest.mark.parametrize("way", ["disk", "broadcast"])
def test_new_weights_are_held_by_all_and_by_a_replica_that_comes_back(
    controller, tiny_llama, tmp_path, way
):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    model.lm_head.weight.data *= len(way)
    version = controller.get_version() + 1
    if way == "disk":
        model.save_pretrained(tmp_path)
        asyncio.run(controller.update_weights_from_disk(tmp_path))
    else:
        with pytest.raises(BadInput, match=r"needs model\.embed_tokens\.weight, of shape"):
            asyncio.run(
                controller.update_weights_from_distributed({"lm_head.weight": torch.ones(1)})
            )
        asyncio.run(controller.init_weights_update_group())
        asyncio.run(controller.update_weights_from_distributed(model))
    assert [worker.version for worker in controller.workers] == [version] * 3

    gate = tmp_path / "open"
    for _ in range(3):
        controller.submit("hi", TAGGED, {"gate": str(gate)})
    victim = controller.workers[2]
    os.kill(victim.pid, signal.SIGKILL)
    until(lambda: victim.pid not in [worker.pid for worker in controller.workers])
    gate.touch()
    assert all(controller.wait(3))
    until_current(controller)
    for _ in range(3):
        sample = asyncio.run(controller.agenerate([5, 6, 7], max_new_tokens=1))
        expected = model(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(-1)[sample.tokens[3]]
        assert sample.logprobs == pytest.approx([expected.item()], abs=1e-4)
        assert (sample.version, sample.reward) == (version, None)


def test_a_result_converts_to_tensors(controller):
    (result,) = controller.rollout_batch(["hi"], group_size=2)
    result[1].append_response_tokens([9, 9], trainable=False)
    result[1].append_response_tokens([7], [-1.0], version=0, temperature=0.5)
    tensors = result.tensors(pad_id=1)
    assert tensors["temperatures"][1, len(result[1].tokens) - 2 :][:2].tolist() == [1, 0.5]
    for row, sample in enumerate(result):
        assert tensors["input_ids"][row, tensors["attention_mask"][row]].tolist() == sample.tokens
        trained = [p for p, kept in zip(sample.logprobs, sample.loss_mask, strict=True) if kept]
        assert tensors["logprobs"][row, tensors["loss_mask"][row]].tolist() == trained


# From here on, tasks are left under way.


def test_prepare_batch_cycles_the_loader_and_works_ahead(controller):
    loader, filtered = [numbered(3)[:2], numbered(3)[2:]], {"should_accept_fn": f"{THEIRS}:even"}
    first = controller.prepare_batch(loader, **filtered)
    assert len(first) == BATCH and {result[0].label for result in first} == {0, 2}

    until(lambda: "enqueued 0, running 0," in controller.progress())
    controller.pause()
    ready = [controller.prepare_batch(loader, dynamic_bs=True, timeout=0, **filtered) for _ in "12"]
    controller.resume()
    assert 0 < len(ready[0] + ready[1]) < 2 * BATCH


@pytest.mark.parametrize("dynamic_bs", [False, True])
def test_a_broken_contract_is_raised_in_the_caller_and_not_tried_again(
    controller, tmp_path, dynamic_bs
):
    diary = tmp_path / "diary"
    loader = itertools.chain(["bad"], itertools.repeat("good"))
    with pytest.raises(WorkflowContractError, match=r"theirs.py:broken .* task \d+.* not a str"):
        while True:
            controller.prepare_batch(
                loader, f"{THEIRS}:broken", {"diary": str(diary)}, dynamic_bs=dynamic_bs
            )
    until(lambda: "enqueued 0, running 0," in controller.progress())
    assert len(diary.read_text().split()) == 1
