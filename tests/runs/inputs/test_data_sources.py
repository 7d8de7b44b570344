"""Every kind of data source that the docs name loads through `hpc-rl check`."""

import bz2
import csv
import gzip
import json
import lzma
import re

import pytest

from tests.hub import save_data_set, save_parquet, serve_hub


def sums(count):
    """A test gives each source another count, which shows that its rows and no others were read."""
    return [{"prompt": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(count)]


def json_lines(count):
    return "".join(f"{json.dumps(row)}\n" for row in sums(count)).encode()


def write_table(file, count, delimiter):
    with file.open("w", newline="") as opened:
        writer = csv.DictWriter(opened, ["prompt", "answer"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(sums(count))


def counts_in(shown):
    found = re.findall(r"^data\.([\w.]+): (\d+) prompts", shown.stdout, re.MULTILINE)
    return {key: int(count) for key, count in found}


@pytest.fixture
def job_with(llama):
    return lambda **data: llama(data=data, rollout={"reward": "gsm8k"}, callbacks=[])


@pytest.fixture
def hub(tmp_path):
    """Call it for a hub that has lab/sums."""
    configs = {
        "easy": {"train": sums(2), "test": sums(3)},
        "hard": {"train": sums(4), "test": sums(5), "validation": sums(6)},
    }
    save_data_set(tmp_path / "hub/lab/sums", configs)
    return lambda: serve_hub(tmp_path / "hub", tmp_path / "cache")


def test_files_folders_lists_and_globs_load(job_with, hub):
    import pyarrow
    from datasets import Dataset, DatasetDict

    sources = {
        "jsonl": ("a.jsonl", 1),
        "json": ("a.json", 2),
        "csv": ("a.csv", 3),
        "tsv": ("a.tsv", 4),
        "parquet": ("a.parquet", 5),
        "arrow": ("a.arrow", 6),
        "gz": ("a.jsonl.gz", 7),
        "bz2": ("a.jsonl.bz2", 8),
        "xz": ("a.jsonl.xz", 9),
        "zst": ("a.jsonl.zst", 10),
        "folder": ("folder", 11),
        "saved": ("saved", 12),
        "saved_splits": ("saved-splits", 13),
        "list": (["a.jsonl", "a.csv", "a.jsonl.zst"], 1 + 3 + 10),
        "glob": ("shards/part-*.parquet", 7 + 8),
        "deep_glob": ("shards/**/part-*.parquet", 7 + 8 + 3),
        "ndjson": ("a.ndjson", 19),
        "txt": ("a.txt", 20),
    }
    trial = job_with(
        train={name: source for name, (source, _) in sources.items()},
        eval={"folder": "folder", "saved_splits": "saved-splits"},
    )
    here = trial.folder
    (here / "a.jsonl").write_bytes(json_lines(1))
    (here / "a.json").write_text(json.dumps(sums(2), indent=2))
    write_table(here / "a.csv", 3, ",")
    write_table(here / "a.tsv", 4, "\t")
    write_table(here / "a.txt", 20, ";")
    (here / "a.ndjson").write_bytes(json_lines(19))
    save_parquet(here / "a.parquet", sums(5))
    table = pyarrow.Table.from_pylist(sums(6))
    with pyarrow.ipc.new_stream(here / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    (here / "a.jsonl.gz").write_bytes(gzip.compress(json_lines(7)))
    (here / "a.jsonl.bz2").write_bytes(bz2.compress(json_lines(8)))
    (here / "a.jsonl.xz").write_bytes(lzma.compress(json_lines(9)))
    (here / "a.jsonl.zst").write_bytes(pyarrow.compress(json_lines(10), "zstd", asbytes=True))
    (here / "folder").mkdir()
    (here / "folder/train.jsonl").write_bytes(json_lines(11))
    (here / "folder/test.jsonl").write_bytes(json_lines(16))
    Dataset.from_list(sums(12)).save_to_disk(here / "saved")
    splits = {"train": Dataset.from_list(sums(13)), "test": Dataset.from_list(sums(17))}
    DatasetDict(splits).save_to_disk(here / "saved-splits")
    for name, count in {"part-0": 7, "part-1": 8, "other": 9, "more/part-2": 3}.items():
        save_parquet(here / f"shards/{name}.parquet", sums(count))

    with hub() as variables:
        trial.environment |= variables
        shown = trial.cli("check", "job.yaml")

    expected = {f"train.{name}": count for name, (_, count) in sources.items()}
    assert counts_in(shown) == expected | {"eval.folder": 16, "eval.saved_splits": 17}
    assert "job.yaml is sound" in shown.stdout


def test_a_hub_name_loads_and_then_needs_no_hub(job_with, hub):
    other = {"path": "lab/sums", "config": "hard", "split": "validation"}
    held_out = {"same": "lab/sums", "other": other, "slice": other | {"split": "train[:1]"}}
    trial = job_with(train="lab/sums", eval=held_out, config="easy")
    expected = {"train": 2, "eval.same": 3, "eval.other": 6, "eval.slice": 1}
    with hub() as variables:
        trial.environment |= variables
        assert counts_in(trial.cli("check", "job.yaml")) == expected
    trial.environment["HF_HUB_OFFLINE"] = "1"
    assert counts_in(trial.cli("check", "job.yaml")) == expected


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.train=lab/sum", ["lab/sum", "doesn't exist"]),
        ("data.config=medium", ["medium", "easy", "hard"]),
        ("data.train_split=validation", ["validation", "'train'", "'test'"]),
    ],
    ids=["name", "config", "split"],
)
def test_what_the_hub_lacks_is_refused_by_name(job_with, hub, override, words):
    trial = job_with(train="lab/sums", config="easy")
    with hub() as variables:
        trial.environment |= variables
        said = trial.cli("check", "job.yaml", override, status=2).stderr
    assert [word for word in words if word not in said] == []
    assert "Traceback" not in said
