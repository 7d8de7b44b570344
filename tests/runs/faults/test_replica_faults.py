"""Replicas die, hang and run faulty code, on the local executor."""

import signal

import pytest


def test_a_killed_replica_is_replaced_while_the_other_goes_on(cartpole):
    trial = cartpole(rollout={"backend": "torch:d2", "restart_delay": 5}, trainer={"steps": 40})
    trial.pace("slow")
    trial.follow()
    trial.until_step(1)
    trial.kill("rollout")
    (back,) = trial.until(lambda: trial.events("replica_back"))
    assert "Lost replica" in trial.finish()

    (lost,) = trial.events("replica_lost")
    assert lost["index"] == back["index"] and back["time"] - lost["time"] > 5
    assert any(lost["time"] + 1 < line["time"] < back["time"] for line in trial.lines("metrics"))
    trial.assert_completed(40)


def test_a_preempted_replicas_rollouts_go_on_from_their_tokens(llama):
    trial = llama(rollout={"workflow": "mine.py:held_between_turns"}, trainer={"steps": 1})
    (trial.folder / "hold-rollouts").touch()
    trial.follow()
    trial.until(lambda: len(trial.notes("first_turns")) == 4)
    trial.kill("rollout", signal.SIGTERM)
    trial.until(lambda: trial.events("replica_left"))
    (trial.folder / "hold-rollouts").unlink()
    trial.finish()

    assert trial.assert_completed(1)["continued"] == 2
    (line,), turns = trial.lines("metrics"), trial.notes("first_turns")
    assert line["rollout/continued_tokens"] == sum(len(tokens) for _, tokens in turns[:4])
    assert line["logprob_gap"] < 1e-3


@pytest.mark.parametrize("fault", ["dies", "hangs"])
def test_a_replica_that_fails_in_mid_update_holds_up_nobody(cartpole, fault):
    trial = cartpole(
        env={"id": "mine.py:faulty_update", "kwargs": {"fault": fault}},
        rollout={"backend": "torch:d2"},
        trainer={"steps": 100},
        cluster={"silence_limit": 8},
    )
    trial.pace("slow")
    trial.follow()
    (back,) = trial.until(lambda: trial.events("replica_back"))
    trial.finish()
    assert back["index"] == 1 and len(trial.events("started")) == 1
    trial.assert_completed(100)


def test_a_replica_that_is_given_notice_hands_in_what_it_has(cartpole):
    slow = {"id": "mine.py:uneven", "kwargs": {"slow_task": -1, "staleness": 0}}
    trial = cartpole(env=slow, rollout={"restarts": 0}, trainer={"steps": 20})
    trial.follow()
    trial.until_step(2)
    trial.kill("rollout", signal.SIGTERM)
    trial.finish()
    assert trial.events("replica_back") and not trial.events("replica_lost")
    assert sorted(each["task"] for each in trial.notes("made")) == list(range(40))
    trial.assert_completed(20)


def test_an_environment_that_always_raises_fails_the_run_with_its_traceback(cartpole):
    trial = cartpole(env={"id": "mine.py:cartpole", "kwargs": {"crash_at": 1}})
    for said in (trial.cli("run", "job.yaml", status=1), trial.cli("wait", "run", status=1)):
        assert "KeyError: 'the simulator fell over'" in said.stderr and "in step" in said.stderr
    assert len(trial.events("replica_broken")) == 1 + 3 and trial.step == 0
    trial.assert_no_process_left()


def test_a_reward_that_always_raises_fails_the_run_with_its_traceback(llama):
    trial = llama(rollout={"reward": "mine.py:raises"})
    for said in (trial.cli("run", "job.yaml", status=1), trial.cli("wait", "run", status=1)):
        assert 'return {}["the verifier is down"]' in said.stderr
    assert trial.step == 0 and "the verifier is down" in trial.status()["reason"]
    trial.assert_no_process_left()


def test_hangs_and_nans_are_stopped_counted_and_never_trained_on(llama):
    user_code = {"reward": "mine.py:unreliable", "workflow": "mine.py:hangs_in_a_child"}
    rollout = {**user_code, "timeout": 8, "retries": 0, "max_staleness": 0}
    trial = llama(rollout=rollout, trainer={"steps": 1, "batch_size": 6})
    trial.pace("hold-1")
    trial.follow()
    trial.until_step(1)
    trial.until(lambda: "sleep" not in [each.info["name"] for each in trial.processes()], limit=10)
    said = trial.finish()

    assert "took longer than 8 s" in said and "nan" in said
    assert {each["prompt"] for each in trial.rollouts()} <= {"Say 3.", "Say 4.", "Say 5."}
    assert trial.assert_completed(1)["rejected"] == len(trial.events("rollout_failed")) >= 3


@pytest.mark.sglang
@pytest.mark.timeout(900)
def test_a_crashed_server_is_restarted_in_place_and_dies_with_its_worker(llama, sglang_python):
    rollout = {"backend": "sglang:d1", "python": sglang_python}
    trial = llama(rollout=rollout, trainer={"steps": 1000})
    trial.pace("slow")
    trial.follow()
    trial.until(lambda: trial.step, limit=400)
    (worker,) = trial.processes("rollout")

    def schedulers():
        return [each for each in trial.processes() if "sglang::sched" in each.info["name"]]

    schedulers()[0].kill()
    trial.until(lambda: trial.events("replica_back"), limit=400)
    trial.until_step(trial.step + 4)
    assert trial.processes("rollout") == [worker]

    (scheduler,) = schedulers()
    worker.kill()
    trial.until(lambda: scheduler not in schedulers(), limit=10)
    trial.cli("cancel", "run")
    trial.cli("audit", "run")
    trial.assert_no_process_left()
