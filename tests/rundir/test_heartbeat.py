import os

from hpc_rl.rundir.heartbeat import NameRecords


def test_a_dead_incarnations_record_never_hides_a_later_ones(tmp_path):
    names = NameRecords(tmp_path, str)
    assert names.resolve() is None
    names.publish(9, 5000, "dead")
    names.publish(10, 0, "live")
    for serial in range(5001, 5004):
        names.publish(9, serial, "woken")
    assert names.resolve() == "live"


def test_refreshing_piles_up_no_files(tmp_path):
    for serial in range(30):
        NameRecords(tmp_path, int).publish(1, serial, serial)
    assert NameRecords(tmp_path, int).resolve() == 29
    assert len(os.listdir(tmp_path)) == 2


def test_an_unreadable_record_is_passed_over(tmp_path):
    NameRecords(tmp_path, str).publish(1, 0, "whole")
    for name, content in (("7", b""), ("8", b"12"), ("9", b'"\xff"')):
        (tmp_path / name).write_bytes(content)
    assert NameRecords(tmp_path, str).resolve() == "whole"
