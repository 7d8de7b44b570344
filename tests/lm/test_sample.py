import copy
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

from hpc_rl.lm.sample import NO_VERSION, Sample, SampleError, Status, decode_group, encode_group
from hpc_rl.lm.training.advantages import kept_set_stats
from hpc_rl.stats import metrics_of


def one_token_response():
    return Sample(tokens=[0, 1], response_length=1, loss_mask=[1], logprobs=[-0.3], versions=[4])


def test_appending_extends_everything_together():
    sample = one_token_response()
    sample.append_response_tokens([10, 20], [-0.1, -0.2], version=5)
    assert sample.tokens == [0, 1, 10, 20]
    assert sample.response_length == 3
    assert sample.loss_mask == [1, 1, 1]
    assert sample.logprobs == [-0.3, -0.1, -0.2]
    assert sample.versions == [4, 5, 5]
    assert (sample.prompt_tokens, sample.response_tokens) == ([0], [1, 10, 20])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logprobs": [-0.1], "trainable": False},
        {"logprobs": [-0.1, -0.2]},
        {"logprobs": [-0.1], "finish_reason": "done"},
        {"logprobs": [-0.1], "kept_ids": [10, 11], "kept_offsets": [0, 1]},
        {"logprobs": [-0.1], "kept_ids": [10]},
        {"trainable": False, "kept_ids": [10], "kept_offsets": [0, 1]},
        {"logprobs": [-0.1], "routed_experts": np.zeros((3, 2, 2))},
    ],
)
def test_a_refused_append_changes_nothing(options):
    sample = one_token_response()
    with pytest.raises(ValueError):
        sample.append_response_tokens([10], **options)
    assert sample == one_token_response()


def test_tool_output_is_masked_and_has_no_version():
    sample = one_token_response()
    sample.append_response_tokens([7, 8, 9], trainable=False)
    assert sample.loss_mask == [1, 0, 0, 0]
    assert sample.logprobs == [-0.3, 0, 0, 0]
    assert sample.versions == [4, NO_VERSION, NO_VERSION, NO_VERSION]
    assert sample.version == 4


@pytest.mark.parametrize(
    ("reason", "status"), [("stop", "completed"), ("length", "truncated"), ("abort", "aborted")]
)
def test_only_the_last_chunk_sets_the_status(reason, status):
    sample = Sample(tokens=[0])
    sample.append_response_tokens([1], [-1.0], finish_reason=reason, streaming=True)
    assert sample.status == "pending"
    sample.append_response_tokens([], finish_reason=reason)
    assert sample.status == status


def test_appending_to_a_shallow_copy_leaves_the_original_alone():
    sample = one_token_response()
    copy.copy(sample).append_response_tokens([5], [-1.0])
    assert sample == one_token_response()


def test_each_token_keeps_its_temperature_and_one_that_was_given_none_has_zero():
    sample = one_token_response()
    sample.append_response_tokens([10, 20], [-0.1, -0.2], temperature=0.25)
    sample.append_response_tokens([7], trainable=False)
    sample.append_response_tokens([30], [-0.1], temperature=0.5)
    assert decode_group(encode_group([sample]))[0].temperatures == [0, 0.25, 0.25, 0, 0.5]


def test_a_response_that_is_cut_by_hand_keeps_its_temperature_unless_it_had_several():
    cut = replace(one_token_response(), temperatures=[0.5, 0, 0.5])
    cut.append_response_tokens([10], [-0.1], temperature=0.25)
    assert cut.temperatures == [0.5, 0.25]
    with pytest.raises(SampleError, match="each of the 1 response tokens, since they differ"):
        replace(one_token_response(), temperatures=[0.5, 0.25]).aligned_temperatures()


def test_a_group_that_was_stored_without_temperatures_still_opens():
    [record] = msgspec.msgpack.decode(encode_group([one_token_response()]))
    del record["temperatures"]
    [sample] = decode_group(msgspec.msgpack.encode([record]))
    assert (sample.tokens, sample.aligned_temperatures()) == ([0, 1], [0])


def test_a_group_survives_encoding():
    sample = Sample(
        prompt=[{"role": "user", "content": "1+1? é"}],
        label=2,
        metadata={"level": {"of": [1, 2.5, None, True]}},
        response="2",
        reward=1.0,
        tokens=[150_000],
        index=9,
        rollout_id=9,
        group_index=2,
    )
    sample.append_response_tokens([3, 4], [-0.5, -0.25], version=7, finish_reason="stop")
    sample.append_response_tokens([5], trainable=False)
    decoded = decode_group(encode_group([sample, Sample()]))
    assert decoded == [sample, Sample()]
    assert decoded[0].status is Status.COMPLETED


def test_odd_objects_travel_as_plain_values_or_text():
    metadata = {"path": Path("/a"), "array": np.arange(2), (1, 2): 10**30, "broken": "\ud800"}
    metadata["loop"] = metadata
    [sample] = decode_group(encode_group([Sample(label=np.float32(0.5), metadata=metadata)]))
    assert sample.label == 0.5
    assert sample.metadata == {
        "path": "/a",
        "array": [0, 1],
        "(1, 2)": "1" + "0" * 30,
        "broken": "?",
        "loop": "...",
    }


def with_kept(ids, offsets, **fields):
    arrays = {"kept_ids": np.int32(ids), "kept_offsets": np.int32(offsets)}
    return replace(one_token_response(), **arrays, **fields)


def test_tool_output_has_empty_kept_sets():
    sample = with_kept([10, 11], [0, 2])
    sample.append_response_tokens([7, 8, 9], trainable=False)
    assert (sample.kept_ids.tolist(), sample.kept_offsets.tolist()) == ([10, 11], [0, 2, 2, 2, 2])


def test_kept_sets_are_joined_as_ragged_int32():
    sample = with_kept([1], [0, 1])
    sample.append_response_tokens([10, 20], [-1, 0], kept_ids=[10, 11, 20], kept_offsets=[0, 2, 3])
    assert sample.kept_ids.tolist() == [1, 10, 11, 20]
    assert sample.kept_offsets.tolist() == [0, 1, 3, 4]
    assert sample.kept_ids.dtype == sample.kept_offsets.dtype == np.int32


def test_routed_experts_may_arrive_with_no_new_tokens():
    sample = Sample(tokens=[0, 1, 2], response_length=1)
    sample.append_response_tokens([], routed_experts=np.arange(8).reshape(2, 2, 2))
    assert sample.routed_experts.tolist() == [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
    assert sample.routed_experts.dtype == np.int32


def test_routed_experts_cover_tool_output_but_are_never_guessed_for_a_trained_token():
    sample = replace(one_token_response(), routed_experts=np.int32([[[3, 5]]]))
    sample.append_response_tokens([7, 8], trainable=False)
    assert sample.routed_experts.tolist() == [[[3, 5]]] * 3
    sample.append_response_tokens([9], [-1.0])
    assert sample.routed_experts is None


def test_recorded_choices_survive_encoding_and_count_for_equality():
    extras = {"routed_experts": np.int32([[[3, 5]]]), "removed": True, "reward_parts": {"a": 1.0}}
    sample = with_kept([1, 150_000], [0, 2], logprobs=[-0.5], **extras)
    assert decode_group(encode_group([sample])) == [sample]
    assert sample != replace(sample, kept_ids=np.int32([1, 2]))
    assert sample != replace(sample, routed_experts=None)


@pytest.mark.parametrize(("largest", "width"), [(255, 1), (256, 2), (65_535, 2), (65_536, 4)])
def test_routed_experts_travel_in_the_smallest_type_that_fits(largest, width):
    experts = np.full((1000, 10, 8), largest, np.int32)
    data = encode_group([Sample(tokens=[1], routed_experts=experts)])
    assert len(data) // experts.size == width
    np.testing.assert_array_equal(decode_group(data)[0].routed_experts, experts, strict=True)


def test_the_mean_kept_set_is_over_the_trained_tokens_of_samples_that_remain():
    masked = Sample(kept_offsets=np.int32([0, 3, 8, 10, 20]), loss_mask=[1, 0, 1, 0])
    unmasked = Sample(kept_offsets=np.int32([0, 4, 9]))
    removed = Sample(kept_offsets=np.int32([0, 100]), removed=True)
    unlimited = Sample(kept_offsets=np.int32([0, 0]), loss_mask=[1])
    stats = kept_set_stats([masked, unmasked, removed, unlimited])
    assert metrics_of(stats) == {"top_p_kept_vocab_per_token": 3.5}
    assert kept_set_stats([removed, one_token_response()]) == {}
