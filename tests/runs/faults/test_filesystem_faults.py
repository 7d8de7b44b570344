"""A run whose filesystem stalls, whose trainer is suspended, or whose folder is deleted."""

import shutil
import signal
import time

from tests.fs.mounts import stale_view

SILENCE_LIMIT = 3
# Loaded by every process of the run. It notes the controller's file operations on its event loop.
SPY = """
import asyncio, sys

def note(event, arguments):
    touches_files = event == "open" or event.startswith(("os.", "shutil."))
    if touches_files and asyncio._get_running_loop() and "/run/" in repr(arguments):
        print(event, arguments, file=notes, flush=True)

if "controller" in sys.orig_argv:
    notes = open("on-the-loop", "a")
    sys.addaudithook(note)
"""


def test_a_stalled_filesystem_costs_no_heartbeat_and_is_named(cartpole, tmp_path):
    (spy := tmp_path / "spy").mkdir()
    (spy / "sitecustomize.py").write_text(SPY)
    trial = cartpole(
        rollout={"backend": "torch:d2t1"},
        checkpoint={"every": 2, "keep": 1, "keep_best": 1, "export_every": 4},
        cluster={"silence_limit": SILENCE_LIMIT},
    )
    path = trial.environment.get("PYTHONPATH")
    trial.environment["PYTHONPATH"] = ":".join(filter(None, [str(spy), path]))
    (backing := tmp_path / "backing").mkdir()
    with stale_view(backing, tmp_path / "shared") as view:
        (view.path / "run").mkdir()
        trial.run.symlink_to(view.path / "run")
        trial.pace("hold-2")
        trial.cli("submit", "job.yaml", "cluster.executor=local")
        trial.until(lambda: trial.step == 2 and len(trial.events("replica_joined")) == 2)
        victim = trial.processes("rollout")[0]
        index = int(victim.cmdline()[-1])
        with view.stalled():
            # Both give the controller something to write.
            victim.kill()
            trial.pace("hold-8")
            time.sleep(4 * SILENCE_LIMIT)
        trial.until(lambda: "stalled for" in "".join(trial.status()["warnings"]), limit=30)
        trial.pace(None)
        trial.cli("wait", "run")
        trial.assert_completed(12)
        assert [event["index"] for event in trial.events("replica_lost")] == [index]
        assert len(trial.events("started")) == 1 and trial.events("filesystem_stalled")
        assert "cluster.interface" not in trial.cli("logs", "run").stdout
    assert (trial.folder / "on-the-loop").read_text() == ""


def test_a_suspended_run_is_not_taken_for_a_hung_one(cartpole):
    trial = cartpole(cluster={"silence_limit": 8})
    trial.pace("hold-2")
    trial.cli("submit", "job.yaml", "cluster.executor=local")
    trial.until_step(2)
    processes = trial.processes()
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    time.sleep(6)
    for process in processes:
        process.send_signal(signal.SIGCONT)
    trial.pace(None)
    assert "suspended for" in trial.cli("wait", "run").stderr
    trial.assert_completed(12)


def test_deleting_a_live_run_ends_its_processes_and_nothing_is_made_again(cartpole):
    trial = cartpole()
    trial.pace("hold-3")
    follower = trial.follow()
    trial.until_step(3)
    while trial.run.exists():
        shutil.rmtree(trial.run, ignore_errors=True)
    assert follower.wait(60) == 1
    deadline = time.monotonic() + 60
    while left := trial.processes():
        assert time.monotonic() < deadline, [process.cmdline() for process in left]
        time.sleep(0.1)
    assert not trial.run.exists()
    assert "has been deleted or moved" in trial.finish(status=1)


def test_a_trainer_in_mid_step_ends_when_a_deletion_has_so_far_taken_only_the_heartbeat(cartpole):
    trial = cartpole()
    trial.pace("hold-1")
    trial.cli("submit", "job.yaml", "cluster.executor=local")
    trial.until_step(1)
    (trainer,) = trial.processes("trainer")
    # Otherwise the replica would have the silent trainer ended.
    trial.kill("rollout", signal.SIGSTOP)
    (trial.run / "names").rename(trial.folder / "names")
    assert trial.until(lambda: trainer not in trial.processes("trainer"), limit=60)
