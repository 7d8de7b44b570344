import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.balance import useful_shares
from hpc_rl.lm.sample import Sample
from hpc_rl.lm.training.packing import example_of, pack_rows, pad_rows

# Few distinct prompts and tokens, so that they are often shared.
prompts = st.sampled_from([[1], [1, 2, 3], [4, 5, 6, 7, 8]])
responses = st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=8)
batches = st.lists(st.tuples(prompts, responses, st.integers(0, 2)), max_size=10).map(
    lambda batch: [sample_of(*each) for each in batch]
)


def sample_of(prompt, response, group=0):
    sample = Sample(tokens=prompt, group_index=group, rollout_id=0)
    for token, trained in response:
        sample.append_response_tokens([token], [-1.0] if trained else None, trainable=trained)
    return sample


def contexts(layout):
    """What the model sees where it predicts each trained token."""
    tokens, width = layout.tokens.flatten().tolist(), layout.tokens.shape[1]
    for place in layout.predictors.tolist():
        if layout.seen_until is None:
            yield tokens[place - place % width : place + 1]
        else:
            seen = [key for key in range(place + 1) if place < layout.seen_until[key]]
            assert layout.positions[seen].tolist() == list(range(len(seen)))
            yield [tokens[key] for key in seen]


@settings(deadline=None, derandomize=True, database=None)
@given(
    batches,
    st.integers(1, 40),
    st.sampled_from([pack_rows, pad_rows]),
)
def test_each_trained_token_is_predicted_once_from_its_own_past(samples, budget, lay_out):
    examples = [example for sample in samples if (example := example_of(sample))]

    found = []
    for layout in lay_out(examples, budget):
        assert layout.tokens.numel() <= budget or len(layout.examples) == 1
        targets = [target for example in layout.examples for target in example.targets]
        found += [[*seen, target] for seen, target in zip(contexts(layout), targets, strict=True)]

    expected = [
        sample.tokens[: len(sample.prompt_tokens) + offset + 1]
        for sample in samples
        for offset, trained in enumerate(sample.loss_mask)
        if trained
    ]
    assert sorted(found) == sorted(expected)


def test_a_prompt_is_fed_once_for_all_the_responses_that_fit():
    samples = [sample_of([1, 2, 3], [(first, True), (9, True)]) for first in (4, 5, 6)]
    examples = [example_of(sample) for sample in samples]
    assert [each.tokens.tolist() for each in pack_rows(examples, 6)] == [[[1, 2, 3, 4, 5, 6]]]
    split = [[[1, 2, 3, 4, 5]], [[1, 2, 3, 6]]]
    assert [each.tokens.tolist() for each in pack_rows(examples, 5)] == split


@settings(deadline=None, derandomize=True, database=None)
@given(batches)
def test_a_row_feeds_each_distinct_beginning_once(samples):
    examples = [example for sample in samples if (example := example_of(sample))]
    fed = [(*each.prompt, *each.response) for each in examples]
    beginnings = {tokens[: end + 1] for tokens in fed for end in range(len(tokens))}
    assert sum(layout.tokens.numel() for layout in pack_rows(examples, 1000)) == len(beginnings)


def test_groups_with_one_long_system_message_share_a_row_that_two_would_overflow():
    system = list(range(10, 30))
    samples = [sample_of([*system, group], [(1, True), (2, True)], group) for group in range(5)]
    (layout,) = pack_rows([example_of(sample) for sample in samples], 30)
    assert layout.tokens.numel() == 20 + 5 * 2


@pytest.mark.parametrize(
    ("groups", "least"), [(64, 0.85), pytest.param(256, 0.92, marks=pytest.mark.slow)]
)
def test_sixteen_ranks_hardly_wait_for_one_another_on_long_responses(groups, least):
    assert useful_shares(groups)[0] >= least
