import json
from pathlib import Path

from hpc_rl.fs.lines import LineReader, LineWriter, last_lines, parse


def test_a_reader_gives_each_line_once_however_the_bytes_arrive(tmp_path):
    path, lines = tmp_path / "lines", [{"n": n, "text": "é\n"} for n in range(3)]
    reader = LineReader(path)
    seen = reader.new_lines()
    with path.open("wb", buffering=0) as file:
        for byte in "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode():
            file.write(bytes([byte]))
            seen += reader.new_lines()
    assert seen == lines


def test_lines_that_are_not_objects_are_passed_over():
    assert parse(b'\0\0\n{"a": "\xff"}\n[1]\n{"a":\n{"a": 1}\n') == [{"a": 1}]


def test_the_last_line_is_the_last_whole_one(tmp_path):
    assert last_lines(tmp_path / "lines") == []
    (tmp_path / "lines").write_text("".join(f'{{"n": {n}}}\n' for n in range(20000)) + '{"n": 2')
    assert last_lines(tmp_path / "lines")[-1] == {"n": 19999}


def test_a_replaced_writer_can_add_nothing(tmp_path):
    old, new = LineWriter(tmp_path / "lines", []), LineWriter(tmp_path / "lines", [b'{"n":0}\n'])
    for writer, number in ((old, 9), (new, 1)):
        writer.append({"n": number})
        writer.close()
    assert LineReader(tmp_path / "lines").new_lines() == [{"n": 0}, {"n": 1}]


def test_a_writer_that_is_replaced_while_it_opens_the_file_can_add_nothing(tmp_path, monkeypatch):
    def freeze_after(draft, path):
        monkeypatch.undo()
        draft.replace(path)
        LineWriter(path, []).close()

    monkeypatch.setattr(Path, "replace", freeze_after)
    old = LineWriter(tmp_path / "lines", [])
    old.append({"n": 9})
    old.close()
    assert (tmp_path / "lines").read_bytes() == b""
