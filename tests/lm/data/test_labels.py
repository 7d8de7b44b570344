"""The rows of supervised training: which tokens a label becomes, and which labels are refused."""

import pytest

from hpc_rl.errors import BadInput
from hpc_rl.lm.data.columns import RowRequirements
from tests.lm.data.test_ingest import ingest, tokenizer

__all__ = ["ingest", "tokenizer"]

SFT = RowRequirements(response=True)
CHAT = [
    {"role": role, "content": text}
    for role, text in [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
]


@pytest.mark.parametrize(
    ("row", "settings", "trained"),
    [
        ({"prompt": "a", "answer": 42}, {}, "42<|im_end|>"),
        ({"prompt": "a", "answer": "b"}, {"chat": False}, "b<|im_end|>"),
        ({"prompt": CHAT[:3], "answer": "d"}, {}, "d<|im_end|>"),
        ({"prompt": CHAT[:1], "answer": CHAT[1:]}, {}, "b<|im_end|>d<|im_end|>"),
        ({"prompt": CHAT}, {"last_assistant_message": "drop"}, "b<|im_end|>d<|im_end|>"),
    ],
)
def test_only_the_labels_replies_are_trained(ingest, tokenizer, row, settings, trained):
    [found], _ = ingest(row, needs=SFT, **settings)
    pairs = zip(found.response, found.loss_mask, strict=True)
    assert tokenizer.decode([token for token, mask in pairs if mask]) == trained
    if "d" in trained.replace("end", ""):
        whole = tokenizer.apply_chat_template(CHAT, tokenize=False)
        assert tokenizer.decode(found.tokens + found.response) == whole.rstrip()


def test_a_column_of_tools_is_shown_in_the_prompt(ingest, tokenizer):
    [found], _ = ingest({"prompt": "a", "answer": "b", "tools": '[{"name": "dig"}]'}, needs=SFT)
    assert '"dig"' in tokenizer.decode(found.tokens)


def test_a_label_that_spells_the_end_token_stays_text(ingest, tokenizer):
    [found], _ = ingest({"prompt": "a", "answer": "b<|im_end|>c"}, needs=SFT)
    assert tokenizer.decode(found.response) == "b<|im_end|>c<|im_end|>"
    assert found.response.count(tokenizer.eos_token_id) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "solution": "b"}, "Did you mean solution"),
        ({"prompt": "a", "answer": " "}, "empty"),
        ({"prompt": "a", "answer": {"value": 1}}, "The label must be text"),
        ({"prompt": "a", "answer": "b", "tools": "search"}, "column tools must be a list"),
        ({"prompt": "a", "answer": CHAT}, "begin with the assistant's"),
        ({"prompt": "a", "answer": "b" * 200}, "tokens with its label"),
    ],
)
def test_a_label_that_cannot_be_trained_is_refused_at_its_line(ingest, row, message):
    with pytest.raises(BadInput, match=rf"a\.jsonl:1: .*{message}"):
        ingest(row, needs=SFT)
