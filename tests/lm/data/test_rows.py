import pytest

from hpc_rl.errors import RunError
from hpc_rl.lm.data.rows import Row, RowFile, encode_row, write_rows

ROWS = [
    Row("é?", 4, {"source": None}, [1, 2, 3]),
    Row([{"role": "user", "content": "hi"}], None, {}, [7]),
]


def test_rows_come_back_as_written_in_any_order(tmp_path):
    assert write_rows(tmp_path / "x.rows", (encode_row(row, "") for row in ROWS)) == 2
    rows = RowFile(tmp_path / "x.rows")
    assert (len(rows), rows[1], rows[0], rows[-1]) == (2, ROWS[1], ROWS[0], ROWS[1])
    assert list(rows) == ROWS


def test_failed_write_leaves_no_file(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write_rows(tmp_path / "x.rows", (encode_row(ROWS[1 // n], "") for n in (1, 0)))
    assert list(tmp_path.iterdir()) == []


def test_another_format_is_refused(tmp_path):
    (tmp_path / "x.rows").write_bytes(b"hpc-rl rows 2\n" + bytes(16))
    with pytest.raises(RunError, match="version"):
        RowFile(tmp_path / "x.rows")
