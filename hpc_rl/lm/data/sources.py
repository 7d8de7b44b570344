"""The raw rows of a data set, wherever it is: in files, in a folder or on the hub."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.lm.data.columns import RawRow
from hpc_rl.lm.data.text_files import COMPRESSIONS, format_of, read_json, read_table
from hpc_rl.spec.parsing.scalars import glob_matches

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
# Rows held at once, of a source that gives them in batches.
_BATCH = 256


def read_raw_rows(
    source: str,
    *,
    prompt_keys: Sequence[str],
    answer_key: str = "answer",
    config: str | None = None,
    split: str = "train",
) -> Iterator[RawRow]:
    """`source` is a hub name, or an absolute file, folder or glob. The keys help to find rows."""
    if not Path(source).is_absolute():
        yield from _read_dataset(source, config, split)
        return

    def read(name: str) -> Iterator[RawRow]:
        for path in glob_matches(source):
            files = _files_of_split(path, config, name) if path.is_dir() else [path]
            if not files:
                yield from _read_dataset(str(path), config, name)
            for file in files:
                yield from _read_file(file, prompt_keys, answer_key)

    if "[" not in split and "+" not in split:
        yield from read(split)
        return
    # Slice here, so that a slice has the same rows as the whole. A file is one split, of any name.
    names = re.findall(r"(?:^|\+)\s*(\w+)", split)
    lengths = {name: sum(1 for _ in read(name)) for name in names}
    with _using_datasets(source) as datasets:
        slices = datasets.ReadInstruction.from_spec(split).to_absolute(lengths)
    for each in slices:
        yield from islice(read(each.splitname), each.from_, each.to)


def _read_file(path: Path, prompt_keys: Sequence[str], answer_key: str) -> Iterator[RawRow]:
    if format_of(path) in _JSON:
        return read_json(path, prompt_keys)
    if format_of(path) in (*_TABLES, ".txt"):
        return read_table(path, [*prompt_keys, answer_key])
    if path.suffix.lower() == ".parquet":
        return _read_parquet(path)
    if path.suffix.lower() == ".arrow":
        return _read_arrow(path)
    raise BadInput(
        f"{path} is in no format that hpc-rl reads. Save it as .parquet, or as .jsonl, .json, .csv "
        f"or .tsv, which may be compressed as {', '.join(COMPRESSIONS)}."
    )


def _read_parquet(path: Path) -> Iterator[RawRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Unless told otherwise, pyarrow reads ahead and keeps all that it has read.
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            names = file.schema_arrow.names
            if twice := [name for name in names if names.count(name) > 1]:
                raise BadInput(f'{path}: two columns are named "{twice[0]}". Rename one.')
            rows = (row for batch in file.iter_batches(_BATCH) for row in _as_written(batch))
            for number, row in enumerate(rows, 1):
                yield RawRow(f"{path}, row {number}", row)
    except (pyarrow.ArrowException, OSError) as error:
        raise BadInput(f"{path} is not a whole Parquet file: {error}") from None


def _as_written(batch: Any) -> list[dict[str, Any]]:
    """The batch's rows. A float32 goes through text, so that 0.1 does not become 0.10000000149."""
    import pyarrow

    def retyped(kind: Any, new: Any) -> Any:
        if pyarrow.types.is_struct(kind):
            return pyarrow.struct([each.with_type(retyped(each.type, new)) for each in kind])
        return new if kind == pyarrow.float32() else kind

    rows = batch.to_struct_array()
    through = [retyped(rows.type, new) for new in (pyarrow.string(), pyarrow.float64())]
    return list(
        (rows if through[0] == rows.type else rows.cast(through[0]).cast(through[1])).to_pylist()
    )


def _read_arrow(path: Path) -> Iterator[RawRow]:
    with _using_datasets(str(path)) as datasets:
        for number, row in enumerate(_rows_of(datasets.Dataset.from_file(str(path))), 1):
            yield RawRow(f"{path}, row {number}", row)


def _files_of_split(folder: Path, config: str | None, split: str) -> list[Path]:
    """The files that `datasets` would read, or none if we can't read them all ourselves.

    When we read them, a file gives the same rows however it is named, and errors name their line.
    """
    if _is_saved_dataset(folder):
        return []
    with _using_datasets(str(folder)) as datasets:
        settings = datasets.load_dataset_builder(str(folder), config).config
    files = [Path(name) for name in (settings.data_files or {}).get(split, [])]
    readable = all(format_of(file) in (*_JSON, *_TABLES, ".parquet") for file in files)
    return files if readable else []


def _read_dataset(source: str, config: str | None, split: str) -> Iterator[RawRow]:
    with _using_datasets(source) as datasets:
        if _is_saved_dataset(Path(source)):
            dataset = datasets.load_from_disk(source)
        else:
            dataset = datasets.load_dataset(source, config, split=split)
        if isinstance(dataset, datasets.DatasetDict):
            if split not in dataset:
                raise ValueError(f'It has no split "{split}", only {", ".join(dataset)}.')
            dataset = dataset[split]
        for number, row in enumerate(_rows_of(dataset), 1):
            yield RawRow(f"{source}, row {number} of {split}", row)


def _is_saved_dataset(folder: Path) -> bool:
    marks = ("state.json", "dataset_dict.json")
    return folder.is_absolute() and any((folder / mark).is_file() for mark in marks)


def _rows_of(dataset: Any) -> Iterator[dict[str, Any]]:
    for batch in dataset.iter(_BATCH):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


@contextmanager
def _using_datasets(source: str) -> Iterator[Any]:
    import datasets

    try:
        yield datasets
    except Exception as error:  # The library has dozens of kinds, and all are about the source.
        is_local = Path(source).is_absolute()
        what = source if is_local else f"{source}, which is no file or folder, from the hub"
        raise BadInput(
            f"Can't load the data set {what}: {error.__cause__ or error}\n"
            "Check its name. data.config, data.train_split and data.eval_split choose its parts."
        ) from None
