import json

import pytest
from tokenizers.processors import TemplateProcessing

from hpc_rl.errors import BadInput
from hpc_rl.lm.ingest import Ingester, Tally
from hpc_rl.lm.prompts import Prompter
from hpc_rl.lm.rewards import gsm8k
from hpc_rl.lm.rows import Rows, write_rows
from hpc_rl.lm.sample import Sample
from hpc_rl.spec.data import Data
from tests.tiny_llama import byte_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def ingest(tmp_path, tokenizer):
    def ingest(*rows, needs_answers=False, needs_numbers=False, **settings):
        source = tmp_path / "a.jsonl"
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = Data(train=str(source), **settings)
        ingester = Ingester(
            data=data,
            prompter=Prompter(data, tokenizer),
            context_length=200,
            needs_answers=needs_answers,
            needs_numbers=needs_numbers,
        )
        tally = Tally()
        write_rows(tmp_path / "a.rows", ingester.read(data.train, "train", tally))
        return list(Rows(tmp_path / "a.rows")), tally

    return ingest


def chat(**turns):
    text = "".join(f"<|im_start|>{role}\n{said}<|im_end|>\n" for role, said in turns.items())
    return text + "<|im_start|>assistant\n"


def messages(**turns):
    return [{"role": role, "content": said} for role, said in turns.items()]


@pytest.mark.parametrize(
    ("row", "settings", "text"),
    [
        ({"prompt": "hi"}, {}, chat(user="hi")),
        ({"prompt": 42}, {"chat": False}, "42"),
        ({"prompt": "hi"}, {"system": "Be {x}"}, chat(system="Be {x}", user="hi")),
        (
            {"prompt": messages(system="own", user="hi")},
            {"system": "job's", "template": "{prompt}!"},
            chat(system="own", user="hi!"),
        ),
        (
            {"Question": "{answer}?", "answer": 7, "n": 2},
            {
                "prompt_key": "question",
                "template": r'{question} \boxed{} \boxed{answer} {"n": {n}}',
            },
            chat(user=r'{answer}? \boxed{} \boxed{answer} {"n": 2}'),
        ),
        ({"a": 1, "b": 2}, {"template": "{a}+{b}={x}", "chat": False}, "1+2={x}"),
        (
            {"prompt": "hi"},
            {"chat_template_kwargs": {"chat_template": "{{ mood }}", "mood": "calm"}},
            "calm",
        ),
    ],
)
def test_prompt_is_shaped_as_the_job_says(ingest, tokenizer, row, settings, text):
    [stored], _ = ingest(row, **settings)
    assert tokenizer.decode(stored.tokens) == text


def test_row_keeps_its_values_as_given(ingest):
    [row], _ = ingest({"Prompt": "q", "ANSWER": 4, "id": 10**30}, template="Q: {prompt}")
    assert (row.prompt, row.label, row.metadata) == ("q", 4, {"id": "1" + "0" * 30})


@pytest.mark.parametrize(
    "label", [1200, 1200.0, "1200", " +1,200. ", "1.20E+03", "$1,200", "#### 1200"]
)
def test_a_number_is_the_same_answer_however_it_was_saved(ingest, label):
    (row,), _ = ingest({"prompt": "a", "answer": label}, needs_numbers=True)
    rewards = [gsm8k(Sample(prompt="a", response=text, label=row.label)) for text in ("1200", "3")]
    assert rewards == [1, 0]


def test_plain_text_begins_with_one_start_token():
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    prompter = Prompter(Data(train="x", chat=False), tokenizer)
    letter = tokenizer.convert_tokens_to_ids("a")
    assert prompter.tokens("a") == prompter.tokens("<|im_start|>a") == [1, letter]


def test_model_without_a_chat_template_is_refused():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(BadInput, match="chat: false"):
        Prompter(Data(train="x"), tokenizer)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"promt": "a", "id": 1}, {}, "Did you mean promt.*data.prompt_key.*promt, id"),
        ({"prompt": " "}, {}, "empty"),
        ({"prompt": ["a"]}, {}, "list of messages"),
        ({"prompt": messages(user="a")}, {"chat": False}, "Remove data.chat"),
        ({"prompt": "\ud83d"}, {}, "half a character"),
        ({"prompt": "a"}, {"answer_key": "gold"}, "data.answer_key"),
        ({"prompt": "a"}, {"needs_answers": True}, "data.answer_key"),
        ({"prompt": "a", "answer": None}, {"needs_answers": True}, "empty"),
        *(
            ({"prompt": "a", "answer": label}, {"needs_numbers": True}, "number")
            for label in ("2,5", "1 234", "1.234,5", "(3)", "3-", "#DIV/0!", "n/a")
        ),
        ({"prompt": "a"}, {"template": "Solve it."}, "uses no column"),
        ({"prompt": "a", "context": ""}, {"template": "{prompt}{contxt}"}, "Write {context}"),
        ({"prompt": "a" * 200}, {"chat": False}, "200 tokens.*context of 200.*overlong"),
        ({"prompt": "abc"}, {"chat": False, "max_prompt_tokens": 2}, "3 tokens.*max_prompt_tokens"),
    ],
)
def test_wrong_row_is_refused_at_its_line(ingest, row, settings, message):
    with pytest.raises(BadInput, match=rf"a\.jsonl:1: .*{message}"):
        ingest(row, **settings)


def test_overlong_prompts_are_counted_and_never_cut(ingest):
    given = [{"prompt": "a" * length} for length in (3, 4, 2)]
    rows, tally = ingest(*given, chat=False, max_prompt_tokens=3, overlong="skip")
    assert ([len(row.tokens) for row in rows], tally.skipped) == ([3, 2], 1)
    with pytest.raises(BadInput, match="every prompt"):
        ingest(*given, chat=False, max_prompt_tokens=1, overlong="skip")


def test_empty_data_set_is_refused(ingest):
    with pytest.raises(BadInput, match="no rows"):
        ingest()
