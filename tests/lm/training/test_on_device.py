"""The trainer's own kernels and files, on a GPU if there is one, against plain float32 on a CPU."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hpc_rl.lm.model.output_layer import keep_logits_in_float32
from hpc_rl.train.ranks import Ranks
from tests.lm.training.plain_grpo import distance, plain_gradients, random_groups
from tests.train.cases import Cases, batch_for, saved_tensors
from tests.train.test_learner import assert_identical, first_gradient

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# Flex attention needs heads of at least 16.
SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("qwen3", {}), ("gemma3_text", {"sliding_window": 4, "sliding_window_pattern": 2})],
)
def test_packed_rows_give_the_plain_gradient_and_a_checkpoint_reads_back(tmp_path, kind, settings):
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **settings))
    network.save_pretrained(tmp_path / "model")
    cases = Cases(Ranks(device=DEVICE), tmp_path, tmp_path / "model")
    options = {"max_grad_norm": 1e9, "activation_checkpointing": True}

    cases.step_and_save("first", cases.learner("lm", **options), batch_for("lm", 0))

    expected = plain_gradients(network, random_groups(3))
    assert distance(first_gradient(tmp_path / "first"), expected) < 5e-3
    (revived := cases.learner("lm", **options)).load(tmp_path / "first")
    revived.save(tmp_path / "again").result()
    assert_identical(saved_tensors(tmp_path / "again"), saved_tensors(tmp_path / "first"))


def test_a_bfloat16_output_layer_gives_logits_that_are_not_rounded():
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SIZES, initializer_range=1.0)
    network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE)
    head, hidden = network.lm_head, torch.randn(1, 5, 64).to(DEVICE, torch.bfloat16)
    exact = [each.detach().cpu().double().requires_grad_() for each in (hidden, head.weight)]
    expected = exact[0] @ exact[1].T
    assert (head(hidden).cpu() - expected).abs().max() > 0.03

    keep_logits_in_float32(network)
    logits = head(hidden.requires_grad_())

    assert (logits.cpu() - expected).abs().max() < 1e-4
    logits.square().sum().backward(), expected.square().sum().backward()
    found = {0: hidden.grad.cpu(), 1: head.weight.grad.cpu()}
    assert distance(found, {number: each.grad for number, each in enumerate(exact)}) < 0.01
