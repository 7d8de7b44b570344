import json

import pytest
from tokenizers.processors import TemplateProcessing

from hpc_rl.errors import BadInput
from hpc_rl.lm.data.columns import RowRequirements
from hpc_rl.lm.data.ingest import Ingester
from hpc_rl.lm.data.prompts import PromptRenderer
from hpc_rl.lm.data.rows import RowFile, write_rows
from hpc_rl.lm.model.vocabulary import Vocabulary
from hpc_rl.lm.rewards import gsm8k
from hpc_rl.lm.rewards.built_in import expected_number, label_text
from hpc_rl.lm.sample import Sample
from hpc_rl.spec.sections.data import DataSettings
from tests.tiny_llama import byte_tokenizer

NUMBER = RowRequirements([lambda label, _: expected_number(label)])
ONE_VALUE = RowRequirements([lambda label, _: label_text(label)])
VERL = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "30+4?"}],
    "reward_model": {"ground_truth": "34", "style": "rule_v2"},
    "extra_info": {"index": 0, "hint": "Add."},
}


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def ingest(tmp_path, tokenizer):
    def ingest(*rows, needs=None, **settings):
        source = tmp_path / "a.jsonl"
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = DataSettings(train=str(source), **settings)
        renderer = PromptRenderer(data, Vocabulary(tokenizer, frozenset()))
        ingester = Ingester(
            "", data.sets("train")[""], renderer, needs or RowRequirements(), context=200
        )
        write_rows(tmp_path / "a.rows", ingester.encoded_rows())
        return list(RowFile(tmp_path / "a.rows")), ingester.row_counts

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
            {
                "chat_template_kwargs": {
                    "chat_template": "{{ mood }} {{ messages[0].content }}",
                    "mood": "calm",
                }
            },
            "calm hi",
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
    (row,), _ = ingest({"prompt": "a", "answer": label}, needs=NUMBER)
    rewards = [gsm8k(Sample(prompt="a", response=text, label=row.label)) for text in ("1200", "3")]
    assert rewards == [1, 0]


def test_dotted_keys_reach_nested_fields(ingest, tokenizer):
    settings = {"answer_key": "reward_model.Ground_Truth", "template": "{prompt} {extra_info.hint}"}
    [row], _ = ingest(VERL, needs=NUMBER, **settings)
    assert (row.label, row.metadata["reward_model"]) == ("34", VERL["reward_model"])
    assert tokenizer.decode(row.tokens) == chat(user="30+4? Add.")
    [row], _ = ingest(
        {"q": {"text": "a"}, "a.b": 1, "a": {"b": 2}}, prompt_key="q.text", answer_key="a.b"
    )
    assert (row.prompt, row.label) == ("a", 1)


def test_for_a_reward_of_verls_its_column_is_the_label_unless_the_job_names_another(ingest):
    row, needs = VERL | {"answer": "30+4=34", "gold": "x"}, RowRequirements(verl_label=True)
    assert ingest(row, needs=needs)[0][0].label == "34"
    assert ingest(row, needs=needs, answer_key="gold")[0][0].label == "x"


@pytest.mark.parametrize("box", [r"\boxed{{answer}}", r"\boxed {answer}"])
def test_a_box_in_the_template_never_gives_the_answer_away(ingest, tokenizer, box):
    [row], _ = ingest({"prompt": "3+4?", "answer": 7}, template=f"{{prompt}} {box}", chat=False)
    assert tokenizer.decode(row.tokens) == f"3+4? {box}"


def test_a_dropped_solution_can_be_the_label_and_is_gone_from_the_prompt(ingest):
    settings = {"answer_key": "prompt.-1.content", "last_assistant_message": "drop"}
    [row], _ = ingest({"prompt": messages(user="2+3?", assistant="5")}, **settings)
    assert (row.prompt, row.label, row.metadata) == (messages(user="2+3?"), "5", {})


def test_rows_keep_their_order_and_tokens_across_batches(ingest, tokenizer):
    rows, _ = ingest(*({"prompt": f"Row {n}"} for n in range(1500)))
    assert [tokenizer.decode(row.tokens) for row in rows] == [
        chat(user=f"Row {n}") for n in range(1500)
    ]


def test_plain_text_begins_with_one_start_token():
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    renderer = PromptRenderer(
        DataSettings(train="x", chat=False), Vocabulary(tokenizer, frozenset())
    )
    letter = tokenizer.convert_tokens_to_ids("a")
    assert renderer.tokens("a") == renderer.tokens("<|im_start|>a") == [1, letter]


def test_model_without_a_chat_template_is_refused():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(BadInput, match="chat: false"):
        PromptRenderer(DataSettings(train="x"), Vocabulary(tokenizer, frozenset()))


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"promt": "a", "id": 1}, {}, "Did you mean promt.*data.prompt_key.*promt, id"),
        ({"prompt": " "}, {}, "empty"),
        ({"prompt": ["a"]}, {}, "list of messages"),
        ({"prompt": messages(user="a")}, {"chat": False}, "Remove data.chat"),
        ({"prompt": "\ud83d"}, {}, "half a character"),
        ({"prompt": "a"}, {"answer_key": "gold"}, "data.answer_key"),
        ({"prompt": "a"}, {"needs": ONE_VALUE}, "data.answer_key"),
        ({"prompt": "a", "answer": None}, {"needs": ONE_VALUE}, "empty"),
        *(
            ({"prompt": "a", "answer": label}, {"needs": NUMBER}, "number")
            for label in ("2,5", "1 234", "1.234,5", "(3)", "3-", "#DIV/0!", "n/a")
        ),
        (VERL, {"needs": NUMBER}, "Did you mean reward_model.ground_truth"),
        (
            VERL,
            {"answer_key": "reward_model.groundtruth"},
            "Did you mean reward_model.ground_truth",
        ),
        *(
            (
                VERL,
                {"needs": needs, "answer_key": "reward_model"},
                "one value.*reward_model.ground_truth, reward_model.style",
            )
            for needs in (NUMBER, ONE_VALUE)
        ),
        ({"prompt": "a", "solution": "1"}, {"needs": ONE_VALUE}, "Did you mean solution"),
        ({"prompt": "a", "answer": [1, 2]}, {"needs": ONE_VALUE}, "one value"),
        ({"prompt": "a", "answer": "['1']"}, {"needs": ONE_VALUE}, "one value"),
        ({"prompt": "a"}, {"needs": RowRequirements(answer_column=True)}, "data.answer_key"),
        ({"prompt": "a"}, {"needs": RowRequirements(columns={"tests": "f"})}, 'f takes "tests"'),
        (VERL, {"template": "{prompt} {extra_info.hnt}"}, "extra_info has only"),
        ({"prompt": str(VERL["prompt"])}, {}, "saved as text"),
        ({"prompt": "<image> Who?", "images": ["a.png"]}, {}, "text only"),
        ({"prompt": "a" * 3_000_000}, {}, "characters, more than the 2,000,000"),
        ({"prompt": "a", "context": "b"}, {"template": "{context} Go."}, "leaves out the prompt"),
        ({"prompt": [{"role": "user", "content": "a", "tool_calls": 5}]}, {}, "list of messages"),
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
    rows, row_counts = ingest(*given, chat=False, max_prompt_tokens=3, overlong="skip")
    assert ([len(row.tokens) for row in rows], row_counts.skipped) == ([3, 2], 1)
    with pytest.raises(BadInput, match="every prompt"):
        ingest(*given, chat=False, max_prompt_tokens=1, overlong="skip")


def test_empty_data_set_is_refused(ingest):
    with pytest.raises(BadInput, match="no rows"):
        ingest()
