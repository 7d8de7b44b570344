"""The torch engine's cache and linear layers, against whole passes of the plain model."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from hpc_rl.lm.engines.torch.batch import DecodeBatch, growing_cache
from hpc_rl.lm.engines.torch.network import put_weights_first


@torch.inference_mode()
def test_a_cache_that_outgrows_its_room_while_rows_come_and_go_gives_the_plain_logits(tiny_llama):
    fast, plain = (AutoModelForCausalLM.from_pretrained(tiny_llama) for _ in range(2))
    put_weights_first(fast)
    chance, rows = random.Random(0), [[5, 6, 7], [8]]
    batch = DecodeBatch(fast, rows, plain=True)
    for step in range(60):
        if step in (0, 25):
            batch.select(chosen := [1, 0, 1])
            rows = [rows[each] for each in chosen]
        if step == 30:
            batch.join(DecodeBatch(fast, [[9, 10]], plain=True))
            rows.append([9, 10])
        rows = [[*row, chance.randrange(3, 200)] for row in rows]
        batch.advance([row[-1] for row in rows])
        expected = torch.stack([plain(torch.tensor([row])).logits[0, -1] for row in rows])
        torch.testing.assert_close(batch.logits, expected, rtol=1e-4, atol=1e-4)


@torch.inference_mode()
def test_the_cache_is_copied_only_now_and_then():
    cache, token = growing_cache(), torch.ones(2, 1, 1, 4)
    kept = [cache.update(token, token, 0)[0] for _ in range(40)]
    assert len({each.data_ptr() for each in kept}) == 4


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_a_linear_layer_gives_the_plain_product_for_any_number_of_tokens(bias):
    put_weights_first(layer := torch.nn.Linear(6, 5, bias))
    for shape in [(6,), (3, 2, 6), *((count, 1, 6) for count in range(35))]:
        inputs = torch.randn(shape)
        expected = torch.nn.functional.linear(inputs, layer.weight, layer.bias)
        torch.testing.assert_close(layer(inputs), expected)
