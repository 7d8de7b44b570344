import os
import resource
from contextlib import ExitStack

import pytest

from hpc_rl.errors import RunError
from hpc_rl.rundir.journal import group_files, records
from hpc_rl.rundir.journal import writer as journals
from hpc_rl.rundir.journal.records import Task
from hpc_rl.rundir.journal.segments import history
from hpc_rl.rundir.journal.writer import Superseded
from tests.rundir.builders import commit, read, write_step


def test_what_was_committed_is_recovered_and_the_rest_is_not(run, open_journal):
    first = open_journal()
    written = write_step(first, 1)
    first.append(records.IssuedTask(Task(1, 1), 0, 1))
    second = open_journal()
    assert (second.incarnation, second.torn_bytes) == (2, 0)
    assert (second.ledger.trained, second.ledger.cursor, second.ledger.running) == (1, 1, {})
    assert read(second, second.ledger.batches[1][0].data) == b"group 1"
    assert list(history(run.journal)) == written


def test_a_torn_tail_is_cut_and_counted_and_the_run_goes_on(run, open_journal):
    written = write_step(open_journal(), 1)
    with next(run.journal.glob("*/*.ledger")).open("ab") as file:
        file.write(b"\x40\0\0\0torn")
    second = open_journal()
    written += write_step(second, 2)
    assert second.torn_bytes == 8
    assert list(history(run.journal)) == written


def test_a_group_whose_data_was_cut_short_is_not_finished(run, open_journal):
    first = open_journal()
    written = write_step(first, 1) + write_step(first, 2)
    os.truncate(next(run.journal.glob("*/*.groups")), 10)
    assert list(open_journal().ledger.running) == [Task(1, 1)]
    assert list(history(run.journal)) == written[:5]


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"group 2"), os.unlink])
def test_a_changed_or_missing_group_is_refused_with_its_file(run, open_journal, damage):
    journal = open_journal()
    extent = write_step(journal, 1)[1].data
    damage(run.journal / extent.file)
    with pytest.raises(RunError, match=extent.file):
        read(journal, extent)


@pytest.mark.parametrize("segment_bytes", [1, 2**20])
def test_a_replaced_writer_that_wakes_commits_nothing(
    run, open_journal, monkeypatch, segment_bytes
):
    monkeypatch.setattr(journals, "LEDGER_SEGMENT_BYTES", segment_bytes)
    frozen = open_journal()
    written = write_step(frozen, 1)
    frozen.append(records.CallbackSums({"late": 1}))
    under_way = frozen.prepare_commit()
    successor = open_journal()
    for late in (under_way, lambda: write_step(frozen, 2), lambda: commit(frozen)):
        with pytest.raises(Superseded):
            late()
    assert list(history(run.journal)) == written
    written += write_step(successor, 2)
    assert open_journal().ledger.sums == {}
    assert list(history(run.journal)) == written


def test_a_replaced_writer_does_not_take_its_successors_tidying_for_damage(open_journal):
    frozen = open_journal()
    extent = frozen.store(b"group")
    commit(frozen)
    (spent,) = open_journal().find_spent_files(0)()
    spent.unlink()
    for late in (lambda: commit(frozen), lambda: read(frozen, extent)):
        with pytest.raises(Superseded):
            late()


def test_after_a_full_disk_nothing_is_acknowledged_and_a_resume_works(run, open_journal):
    first = open_journal()
    written = write_step(first, 1)
    first.append(records.IssuedTask(Task(1, 1), 0, 1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = next(run.journal.glob("*/*.ledger")).stat().st_size + 3
    with pytest.raises(OSError, match="too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            commit(first)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    first.append(records.LostTask(Task(1, 1)))
    with pytest.raises(OSError, match="too large"):
        commit(first)
    written += write_step(open_journal(), 2)
    assert list(history(run.journal)) == written


def test_an_incarnation_that_died_on_its_claim_changes_nothing(run, open_journal):
    written = write_step(open_journal(), 1)
    (run.journal / "000002").mkdir()
    (run.journal / "000002/000001.ledger").write_bytes(b"\1\2")
    assert open_journal().incarnation == 3
    assert list(history(run.journal)) == written


def test_a_users_files_in_the_folder_are_ignored(run, open_journal):
    first = open_journal()
    written = write_step(first, 1)
    (run.journal / "notes.txt").touch()
    (run.journal / "000001.backup").mkdir()
    segment = "000001.ledger"
    (run.journal / "000001.backup" / segment).write_bytes(
        (run.journal / "000001" / segment).read_bytes()
    )
    written += write_step(first, 2)
    assert open_journal().ledger.trained == 2
    assert list(history(run.journal)) == written


def test_recovery_reads_only_the_last_segment_and_history_all(run, open_journal, monkeypatch):
    monkeypatch.setattr(journals, "LEDGER_SEGMENT_BYTES", 300)
    first = open_journal()
    written = [record for step in range(1, 12) for record in write_step(first, step)]
    assert list(history(run.journal)) == written
    *older, _ = sorted(run.journal.glob("*/*.ledger"))
    assert len(older) > 2
    for path in older:
        path.unlink()
    assert open_journal().ledger.trained == 11
    with pytest.raises(RunError, match="missing"):
        list(history(run.journal))


def test_what_is_appended_during_a_commit_belongs_to_the_next(run, open_journal, monkeypatch):
    monkeypatch.setattr(journals, "LEDGER_SEGMENT_BYTES", 1)
    journal = open_journal()
    journal.append(records.IssuedTask(Task(0, 0), 0, 0))
    under_way = journal.prepare_commit()
    journal.append(records.IssuedTask(Task(1, 1), 0, 0))
    under_way()
    assert list(open_journal().ledger.running) == [Task(0, 0)]


def test_groups_that_arrive_in_turns_are_whole_and_one_that_never_does_harms_none(
    open_journal, monkeypatch
):
    monkeypatch.setattr(group_files, "SEGMENT_BYTES", 10)
    journal, data = open_journal(), [b"first!", b"broken", b"second", b""]
    with ExitStack() as arriving:
        rooms = [arriving.enter_context(journal.groups.room_for(len(each))) for each in data]
        for start in range(0, 6, 2):
            for number in (2, 0):
                rooms[number].add(data[number][start : start + 2])
        assert journal.find_spent_files(0)() == [], "a file that is being filled"
    for number in (0, 2, 3):
        journal.append(records.IssuedTask(task := Task(number, 0), 0, 0))
        journal.append(records.FinishedTask(task, 0, 1, rooms[number].extent))
    assert len(journal.groups.open) == 1
    commit(journal)
    successor = open_journal()
    found = [read(successor, each.data) for each in successor.ledger.finished.values()]
    assert found == [b"first!", b"second", b""]


def test_a_damaged_group_never_gives_its_last_chunk(run, open_journal):
    journal, given = open_journal(), []
    extent = journal.store(b"abcdef")
    commit(journal)
    (run.journal / extent.file).write_bytes(b"Abcdef")
    with pytest.raises(RunError, match="damaged"), journal.reading() as reader:
        given.extend(reader.chunks(extent, 2))
    assert given == [b"Ab", b"cd"]


def test_only_data_that_no_replay_needs_is_spent_and_the_first_and_the_newest_are_kept(
    open_journal, monkeypatch
):
    monkeypatch.setattr(group_files, "SEGMENT_BYTES", 1)
    journal = open_journal()
    journal.append(records.IssuedTask(Task(9, 9), 0, 0))
    journal.append(records.FinishedTask(Task(9, 9), 0, 1, journal.store(b"waiting")))
    for step in range(1, 6):
        write_step(journal, step)
    assert journal.find_spent_files(0)() == []
    journal.append(records.BatchesReleased(3))

    def spent(keep_bytes):
        return sorted(path.read_text() for path in journal.find_spent_files(keep_bytes)())

    assert spent(0) == ["group 1", "group 2", "group 3"]
    assert spent(len("group 3")) == ["group 1", "group 2"]
    for step in range(6, 9):
        write_step(journal, step)
    journal.append(records.BatchesReleased(7))
    # The oldest get a quarter of the room.
    assert spent(4 * len("group 1")) == ["group 2", "group 3", "group 4"]
