"""Run directories and journals, made without submitting anything."""

from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import Task
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Inputs, State, SubmitOrigin
from hpc_rl.spec.job import Job


def make_state(run_dir="/run", steps=4, items=None, eval_items=0, **sections):
    return State(
        job=Job(name="test", run_dir=str(run_dir), **sections),
        inputs=Inputs(folder="", train_items=items, eval_items=eval_items),
        steps=steps,
        label="test",
        origin=SubmitOrigin("python", "/", 1, []),
    )


def make_run(path, **settings):
    run = RunDir(path)
    run.make_folders()
    run.state.create(make_state(path, **settings))
    return run


def commit(journal):
    journal.prepare_commit()()


def read(journal, extent):
    with journal.reading() as reader:
        return b"".join(reader.chunks(extent, 3))


def write_step(journal, step):
    """Commits a step of one group, and returns its records."""
    task = Task(step - 1, step - 1)
    written = [
        records.IssuedTask(task, 0, step - 1),
        records.FinishedTask(task, step - 1, 1, journal.store(b"group %d" % step)),
        records.Batched(step, [task]),
        records.Trained(step, {"reward": step / 8}),
    ]
    for record in written:
        journal.append(record)
    commit(journal)
    return written
