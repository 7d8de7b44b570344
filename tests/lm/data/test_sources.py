import bz2
import gzip
import json
import lzma

import pytest

from hpc_rl.errors import BadInput
from hpc_rl.lm.data.sources import read_raw_rows

ROWS = [{"prompt": 'é, "x";\ny', "answer": "04"}, {"prompt": "b", "answer": "1,5"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"é, ""x"";\ny",04\nb,"1,5"\n'
SEMICOLONS = 'prompt;answer\n"é, ""x"";\ny";04\nb;1,5\n'


def read(path, **options):
    return [
        record.columns for record in read_raw_rows(str(path), prompt_keys=["prompt"], **options)
    ]


@pytest.mark.parametrize("saved", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\n" + LINES.replace("}\n", "}\n \n")),
        ("a.json", LINES),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps({"version": 1, "tags": [], "data": ROWS})),
        ("a.csv", CSV),
        ("a.csv", "My sums, 2nd try\n\n" + CSV + ",\n\n"),
        ("a.csv", "sep=;\n" + SEMICOLONS),
        ("a.csv", ',prompt,answer,\n0,"é, ""x"";\ny",04,\n1,b,"1,5",\n'),
        ("a.tsv", 'prompt\tanswer\n"é, ""x"";\ny"\t04\nb\t1,5\n'),
    ],
)
def test_files_as_people_save_them_read_alike(tmp_path, name, text, saved):
    (tmp_path / name).write_text(text, encoding=saved[0], newline=saved[1])
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n', "a.jsonl:3: this is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n"b"\n', "a.jsonl:2: a row must be an object"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "\xe9"}\n', "a.jsonl:2: .*UTF-8"),
        ("a.json", b'[\n{"prompt": "a"}\n{"prompt": "b"}]', "a.json:3: this is not valid JSON"),
        (
            "a.jsonl",
            b'{"prompt": "a"}\n{"prompt": "b", "prompt": "c"}',
            'a.jsonl:2: .*"prompt" twice',
        ),
        ("a.json", b"[" * 100_000, "nested"),
        ("a.csv", b'title\nprompt,answer\n"a\nb",1\nc,d,2\n', "a.csv:5: this row has 3 cells"),
        ("a.csv", b"prompt,answer\na\n", "a.csv:2: this row has 1 cells"),
        ("a.csv", b'prompt,answer\n"a,1\nb,2\n', "a.csv:2: this row is broken"),
        ("a.csv", b"prompt,Prompt\na,b\n", "a.csv:1: two columns"),
        ("a.csv", b"prompt\n" + b"a\n" * 200_000 + b"\xe9", "a.csv:200002: .*UTF-8"),
        ("a.json", b'{"prompt": "a", "data": [{"prompt": "b"}]}', 'itself and in "data"'),
        ("a.json", b'{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', '"train" and in'),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "Can't read .*a.jsonl.gz"),
        ("a.jsonl.xz", LINES.encode(), "Can't read .*a.jsonl.xz"),
        ("a.jsonl.zst", LINES.encode(), "Can't read .*a.jsonl.zst"),
        ("a.parquet", b"text", "not a whole Parquet file"),
        ("a.xlsx", b"PK", "Save it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_file_is_refused_at_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        (
            "a.json",
            '{"prompt": "a", "tests": [{"x": 1}, {"x": 2}]}',
            [{"prompt": "a", "tests": [{"x": 1}, {"x": 2}]}],
        ),
        ("a.json", '{"by": [{"name": "x"}], "rows": [{"prompt": "a"}]}', [{"prompt": "a"}]),
        ("a.csv", "prompt\nsum\ntotal\n", [{"prompt": "sum"}, {"prompt": "total"}]),
        (
            "a.jsonl",
            '{"prompt": "a\u2028b"}\r{"prompt": "c"}',
            [{"prompt": "a\u2028b"}, {"prompt": "c"}],
        ),
    ],
)
def test_a_row_is_never_taken_for_something_else(tmp_path, name, text, rows):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == rows


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst"])
def test_compressed_files_read_like_plain_ones(tmp_path, suffix):
    import pyarrow

    def zstd(data):
        return pyarrow.compress(data, "zstd", asbytes=True)

    compress = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd}
    for name, text in {"a.jsonl": LINES, "a.json": json.dumps(ROWS), "a.csv": CSV}.items():
        (tmp_path / f"{name}{suffix}").write_bytes(compress[suffix](text.encode("utf-16")))
        assert read(tmp_path / f"{name}{suffix}") == ROWS


def test_a_glob_gives_its_files_in_order_even_under_brackets(tmp_path):
    folder = tmp_path / "try[1]"
    (folder / "deep").mkdir(parents=True)
    for name in ("b", "a", "deep/c", ".hidden"):
        (folder / f"{name}.csv").write_text(f"prompt\n{name}")
    assert [row["prompt"] for row in read(folder / "*.csv")] == ["a", "b"]
    assert [row["prompt"] for row in read(folder / "**")] == ["a", "b", "deep/c"]


def test_files_in_a_folder_read_as_they_do_alone(tmp_path):
    (tmp_path / "train.csv").write_text(SEMICOLONS)
    (tmp_path / "test.csv").write_text("prompt,answer\na")
    assert read(tmp_path) == ROWS
    with pytest.raises(BadInput, match=r"test\.csv:2: "):
        read(tmp_path, split="test")


@pytest.mark.parametrize("start", ['{"prompt": "a"}\n{"prompt": "', "prompt\n"])
def test_an_endless_line_is_refused_without_reading_it_all(tmp_path, start):
    path = tmp_path / ("a.jsonl" if "{" in start else "a.csv")
    with path.open("wb") as file:
        file.write(start.encode())
        file.truncate(2**40)
    with pytest.raises(BadInput, match=r":2: this row is over 64 MB"):
        read(path)


def test_a_parquet_file_gives_its_rows_as_written(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == ROWS


def test_data_set_folders_give_the_config_and_split_asked_for(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    hub, saved = tmp_path / "hub", tmp_path / "saved"
    hub.mkdir()
    (hub / "rows.jsonl").write_text(LINES)
    (hub / "README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files:\n"
        "  - {split: test, path: rows.jsonl}\n---\n"
    )
    datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)).save_to_disk(saved)
    for folder in (hub, saved):
        assert read(folder, config="main", split="test") == ROWS
        with pytest.raises(BadInput, match=r"data\.train_split"):
            read(folder, config="main", split="train")


def test_a_slice_has_the_very_rows_of_the_whole(tmp_path):
    import datasets

    rows = [{"prompt": "NA", "answer": answer} for answer in ("007", "1.10", "3", "4")]
    (folder := tmp_path / "files").mkdir()
    (folder / "train.csv").write_text("prompt,answer\nNA,007\nNA,1.10\nNA,3\nNA,4")
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(tmp_path / "dict")
    for source in (folder, folder / "train.csv", tmp_path / "one", tmp_path / "dict"):
        assert read(source, split="train[:2]") == rows[:2]
        assert read(source, split="train[75%:]") == rows[3:]


def test_parquet_numbers_are_as_written_and_no_column_hides_another(tmp_path):
    import pyarrow.parquet

    small = pyarrow.array([0.1], pyarrow.float32())
    nested = pyarrow.StructArray.from_arrays([small], ["x"])
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table([small, nested], ["a", "b"]), path)
    assert read(path) == [{"a": 0.1, "b": {"x": 0.1}}]
    pyarrow.parquet.write_table(pyarrow.table([small, small], ["a", "a"]), path)
    with pytest.raises(BadInput, match="two columns"):
        read(path)
