import base64
import struct

import numpy as np
import pytest

from hpc_rl.lm.engines.sglang.client import SGLangError
from hpc_rl.lm.engines.sglang.reply import int32_array, kept_sets_in, routed_experts_in


def packed(*numbers):
    return base64.b64encode(struct.pack(f"<{len(numbers)}i", *numbers)).decode()


def test_an_array_may_be_base64_of_little_endian_int32():
    array = int32_array("AQAAAAIAAAADAAAA")
    assert (array.tolist(), array.dtype) == ([1, 2, 3], np.int32)


@pytest.mark.parametrize(
    "meta",
    [
        {"output_token_sampling_mask": [[10, 11], [20]]},
        {"top_p_token_ids": [10, 11, 20], "top_p_token_offsets": [0, 2, 3]},
        {"top_p_token_ids": packed(10, 11, 20), "top_p_token_offsets": packed(0, 2, 3)},
    ],
)
def test_kept_sets_are_read_in_either_form(meta):
    assert [each.tolist() for each in kept_sets_in(meta)] == [[10, 11], [20]]


def test_routed_experts_take_their_shape_and_a_wrong_count_is_an_error():
    experts = routed_experts_in({"routed_experts": packed(*range(8))}, (2, 2, 2))
    assert experts.tolist() == [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
    with pytest.raises(SGLangError, match="7 routed experts"):
        routed_experts_in({"routed_experts": packed(*range(7))}, (2, 2, 2))
