"""Real DeepSpeed on one and two CPU ranks. cases.py does the work, and these tests judge it."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hpc_rl.errors import RunError
from hpc_rl.lm.model.probe import score_probe
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.train.checkpoint_files import SavedValues
from hpc_rl.weights.buckets import write_export
from tests.lm.training.plain_grpo import distance, plain_gradients, random_groups
from tests.train.cases import (
    CLIPPED_NORM,
    HOLDINGS,
    KINDS,
    LAYOUTS,
    OFFLOADS,
    PRECISIONS,
    REPLAYS,
    STAGES,
    TUNED,
    objective_for,
    saved_tensors,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
each_size = pytest.mark.parametrize("size", ["1", "2"])
each_stage = pytest.mark.parametrize("zero", STAGES)
each_kind = pytest.mark.parametrize(("family", "zero"), KINDS)
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


@pytest.fixture(scope="module")
def model(tiny_llama, tmp_path_factory):
    """With tied embeddings, which a checkpoint must hold once and ZeRO must reduce once."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("tied") / "model")
    network = AutoModelForCausalLM.from_pretrained(tiny_llama)
    network.config.tie_word_embeddings = True
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(network.config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def root(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    run_ranks("tests.train.cases", ["0", "1", "alone"], root, model)
    return root


def run_ranks(program, names, *arguments):
    env = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", program, name, *arguments],
            cwd=Path(__file__).parents[2],
            env=os.environ | env,
        )
        for name in names
    ]
    try:
        # One that has failed would leave the other waiting.
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
        assert set(codes) == {0}
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


@pytest.fixture(scope="module")
def expected(model):
    return plain_gradients(AutoModelForCausalLM.from_pretrained(model), random_groups(3))


def results(folder, rank=0):
    return json.loads((folder / f"results-{rank}.json").read_text())


def part(folder, prefix):
    tensors = saved_tensors(folder).items()
    return {name.removeprefix(prefix): each for name, each in tensors if name.startswith(prefix)}


def first_gradient(folder):
    """After one step, Adam's first moment is a tenth of the gradient."""
    return {name: 10 * each for name, each in part(folder, "exp_avg/policy.policy.").items()}


def norm_of(gradients):
    return torch.cat([each.flatten() for each in gradients.values()]).norm().item()


def assert_identical(found, expected):
    assert found
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_same_state(found, expected):
    for prefix in ("value/", "exp_avg/", "exp_avg_sq/"):
        assert distance(part(found, prefix), part(expected, prefix)) < 1e-4
    headers = [json.loads((folder / "learner.json").read_text()) for folder in (found, expected)]
    assert headers[0] | {"shards": []} == headers[1] | {"shards": []}
    torch.testing.assert_close(part(found, "buffer/"), part(expected, "buffer/"), rtol=0, atol=0)


@each_size
@each_stage
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_is_the_plain_one_however_the_batch_is_divided(
    root, expected, size, zero, layout
):
    name = f"gradient-{zero}-{layout}"
    assert distance(first_gradient(root / size / name), expected) < 1e-5
    reported = results(root / size)[name]["figures"]["grad_norm"]
    assert reported == pytest.approx(norm_of(expected), rel=1e-4)


@each_size
@pytest.mark.parametrize("zero", TUNED)
def test_the_deepspeed_settings_that_a_job_may_give_leave_the_gradient_as_it_is(
    root, expected, size, zero
):
    assert distance(first_gradient(root / size / f"tuned-{zero}"), expected) < 1e-5


@each_size
@each_stage
def test_a_gradient_is_clipped_and_its_norm_reported_from_before(root, expected, size, zero):
    clipped = {name: each * CLIPPED_NORM / norm_of(expected) for name, each in expected.items()}
    assert distance(first_gradient(root / size / f"clipped-{zero}"), clipped) < 1e-4
    reported = results(root / size)[f"clipped-{zero}"]["figures"]["grad_norm"]
    assert reported == pytest.approx(norm_of(expected), rel=1e-4)


@each_size
@each_stage
def test_bfloat16_follows_float32_and_keeps_float32_master_weights(root, size, zero):
    half, full = (root / size / f"first-lm-{zero}-{each}" for each in ("bfloat16", "float32"))
    assert distance(first_gradient(half), first_gradient(full)) < 0.05
    master = part(half, "value/")["policy.policy.model.norm.weight"]
    # A step of 0.001 away from 1 is less than bfloat16 can hold.
    torch.testing.assert_close((master - 1).abs().median().item(), 1e-3, rtol=0.01, atol=0)


@each_kind
def test_a_rank_without_groups_changes_nothing(root, family, zero):
    assert_same_state(root / f"2/one-group-{family}-{zero}", root / f"1/one-group-{family}-0")


@each_kind
def test_training_and_its_figures_depend_on_neither_ranks_nor_stage(root, family, zero):
    name, plain = f"second-{family}-{zero}-float32", f"second-{family}-0-float32"
    assert_same_state(root / "2" / name, root / "1" / plain)
    first, second = (results(root / "2", rank)[name]["figures"] for rank in (0, 1))
    assert first == second
    expected = results(root / "1")[plain]["figures"]
    assert first == {
        key: None if each is None else pytest.approx(each, rel=1e-3)
        for key, each in expected.items()
    }


@each_size
@pytest.mark.parametrize(("family", "zero", "precision"), REPLAYS)
def test_a_replayed_step_is_the_same_bit_for_bit(root, size, family, zero, precision):
    second, replayed = (f"{when}-{family}-{zero}-{precision}" for when in ("second", "replayed"))
    assert_identical(saved_tensors(root / size / replayed), saved_tensors(root / size / second))
    assert results(root / size)[replayed] == results(root / size)[second]


@each_kind
@pytest.mark.parametrize(("before", "after"), [("2", "1"), ("1", "2")])
def test_other_ranks_go_on_from_a_checkpoint_with_its_optimizer_state(
    root, family, zero, before, after
):
    undisturbed = root / before / f"second-{family}-{zero}-float32"
    assert_same_state(root / after / f"taken-over-{family}-{zero}", undisturbed)


@each_stage
def test_each_rank_writes_half_of_a_checkpoint_to_files_of_its_own(root, zero):
    name = f"first-lm-{zero}-float32"
    first, second = (results(root / "2", rank)[name]["written"] for rank in (0, 1))
    assert sorted(first + second) == sorted(os.listdir(root / "2" / name))
    shards = [[root / "2" / name / n for n in own if "json" not in n] for own in (first, second)]
    sizes = [sum(len(each) for file in own for each in load_file(file).values()) for own in shards]
    half = sum(each.numel() for each in saved_tensors(root / "2" / name).values()) / 2
    assert sizes == pytest.approx([half, half], rel=0.01)


@each_size
@pytest.mark.parametrize(("zero", "offload"), HOLDINGS)
def test_a_checkpoint_is_written_beside_the_next_step_and_holds_nothing_of_it(
    root, size, zero, offload
):
    names = f"slow-{zero}-{offload}", f"quick-{zero}-{offload}"
    assert_identical(*(saved_tensors(root / size / name) for name in names))


@each_size
@each_stage
@each_precision
def test_a_gradient_that_is_not_finite_is_skipped_on_every_rank(root, size, zero, precision):
    name = f"overflow-{zero}-{precision}"
    for rank in range(int(size)):
        assert "gradient was not finite" in results(root / size, rank)[name]
    before, after = (part(root / size / f"{when}-{name}", "value/") for when in ("before", "after"))
    assert_identical(after, before)


@each_size
@each_stage
@each_precision
def test_a_skipped_update_leaves_no_trace_in_the_next(root, size, zero, precision):
    names = f"next-overflow-{zero}-{precision}", f"first-lm-{zero}-{precision}"
    assert_identical(*(saved_tensors(root / size / name) for name in names))


@each_stage
@each_precision
def test_published_weights_are_the_trained_ones(root, zero, precision):
    name, dtype = f"{zero}-{precision}", getattr(torch, precision)
    network = AutoModelForCausalLM.from_pretrained(root / f"2/weights-lm-{name}")
    masters = part(root / f"2/second-lm-{name}", "value/policy.policy.")
    assert_identical(dict(network.named_parameters()), {k: v.to(dtype) for k, v in masters.items()})
    # The trainer doesn't round its logits to bfloat16.
    network.lm_head.register_forward_hook(
        lambda head, args, _: args[0].float() @ head.weight.float().T
    )
    assert results(root / "2")[f"probe-lm-{name}"] == pytest.approx(score_probe(network), abs=1e-5)


@each_precision
def test_a_published_module_is_the_trained_one(root, precision):
    module = load_file(root / f"2/weights-control-2-{precision}/default/model.safetensors")
    masters = part(root / f"2/second-control-2-{precision}", "value/policy.default.")
    rounded = {key: each.to(getattr(torch, precision)).float() for key, each in masters.items()}
    assert_identical({key: module[key] for key in masters}, rounded)


def test_a_lora_policy_is_published_alike_from_scattered_weights(root):
    folders = (root / f"2/weights-lm-parts-{zero}-float32" for zero in (3, 0))
    found, expected = (
        {f.name: load_file(f) for f in each.glob("*.safetensors")} for each in folders
    )
    assert found
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("zero", "offload"), OFFLOADS)
def test_offloading_changes_neither_a_step_nor_its_replay(root, zero, offload):
    for when in ("second", "replayed"):
        offloaded = root / f"2/{when}-lm-{zero}-float32-{offload}"
        assert_same_state(offloaded, root / "1/second-lm-0-float32")


@each_size
@pytest.mark.parametrize(("zero", "offload"), HOLDINGS)
def test_the_jobs_betas_and_epsilon_give_the_steps_of_torchs_adamw(
    root, model, size, zero, offload
):
    network = AutoModelForCausalLM.from_pretrained(model)
    weights = dict(network.named_parameters())
    start = {name: each.detach().clone() for name, each in weights.items()}
    adam = torch.optim.AdamW(weights.values(), 1e-3, (0.5, 0.8), eps=1e-3, weight_decay=0)
    for step in range(2):
        adam.zero_grad()
        gradients = plain_gradients(network, random_groups(3, seed=step, version=step))
        for name, each in weights.items():
            each.grad = gradients[name]
        adam.step()

    found = part(root / size / f"adam-{zero}-{offload}-1", "value/policy.policy.")
    moves = [
        {name: each[name].detach() - start[name] for name in start} for each in (found, weights)
    ]
    assert distance(*moves) < 1e-3


@each_stage
def test_only_what_is_trained_is_in_a_checkpoint(root, zero):
    names = part(root / f"2/first-lm-parts-{zero}-float32", "value/")
    assert {name for name in names if ".lora_" not in name} == {
        "policy.critic.head.weight",
        "policy.critic.head.bias",
    }


@each_stage
def test_each_module_moves_by_its_own_rate_as_the_schedule_scales_it(root, zero):
    """Adam's first update moves a weight by the rate, and a second by about as much at most."""
    name = f"first-lm-parts-{zero}-float32"
    assert results(root / "2")[name]["figures"]["lr"] == 1e-3 / 4
    for module, began_at_0, rate in (("policy", "lora_B", 1e-3), ("critic", "head", 3e-3)):
        weights = part(root / "2" / name, f"value/policy.{module}.")
        furthest = max(each.abs().max() for key, each in weights.items() if began_at_0 in key)
        assert furthest == pytest.approx(2 * rate / 4, rel=0.01)


@each_precision
def test_control_reward_is_the_mean_of_the_last_hundred_episodes(root, precision):
    figures = results(root / "2")[f"replayed-control-2-{precision}"]["figures"]
    # Six fragments of 12 steps held episodes 0 to 239, each with a return of 1000.125 more.
    assert figures["reward"] == 1000.125 + (140 + 239) / 2
    assert figures["env_steps"] == 72


def test_the_probe_leaves_zero_3_its_order_of_prefetching(root):
    assert set(results(root / "2")["prefetching"]) == {True}


def test_zero_3_computes_with_loaded_weights_at_once(root):
    saved, loaded = results(root / "2")["probes"]
    assert saved == loaded


def test_collectives_combine_what_each_rank_brings(root):
    combined = {"sum": [2, 2.0], "max": [1, 0], "gather": ["", "x" * 300], "merge": 8}
    assert [results(root / "2", rank)["collectives"] for rank in (0, 1)] == [combined] * 2


@each_precision
def test_a_checkpoint_is_exported_through_a_model_that_has_no_memory(
    root, model, tmp_path, precision
):
    with torch.device("meta"):
        objective = objective_for("lm", model, TrainerSettings(precision=precision))
    assert all(each.is_meta for each in objective.parameters())
    values = SavedValues(objective, root / f"2/second-lm-3-{precision}")
    write_export(objective.export()._replace(sharding=values), tmp_path, 100_000)
    published = root / f"2/weights-lm-3-{precision}"
    assert {f.name: f.read_bytes() for f in tmp_path.iterdir()} == {
        f.name: f.read_bytes() for f in published.iterdir()
    }


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "learner.json").unlink(), "not a whole checkpoint"),
        (lambda folder: (folder / "learner.json").write_text('{"format": 3}'), "has format 3"),
        (
            lambda folder: save_file({}, folder / "learner-00000.safetensors"),
            "a part of .* missing",
        ),
        (lambda folder: (folder / "learner-00000.safetensors").unlink(), "00000.* is missing"),
        (lambda folder: os.truncate(folder / "learner-00000.safetensors", 4000), "is damaged"),
    ],
)
def test_a_damaged_checkpoint_is_refused(root, tmp_path, damage, message):
    folder = shutil.copytree(root / "1/first-control-0-float32", tmp_path / "checkpoint")
    damage(folder)
    with pytest.raises(RunError, match=message):
        SavedValues(objective_for("control", None, TrainerSettings()), folder)


def test_a_checkpoint_of_another_model_is_refused(root):
    objective = objective_for("control", None, TrainerSettings())
    with pytest.raises(RunError, match="is of another model"):
        SavedValues(objective, root / "1/first-lm-0-float32")
    objective.policy["default"].log_std = torch.nn.Parameter(torch.zeros(5))
    with pytest.raises(RunError, match=r"log_std has shape \[2\], not \[5\]"):
        SavedValues(objective, root / "1/first-control-0-float32")


def test_objectives_and_snapshots_are_imported_without_deepspeed():
    code = "import sys, hpc_rl.train.checkpoint_files, hpc_rl.train.objective; print(*sys.modules)"
    assert (
        "deepspeed" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
