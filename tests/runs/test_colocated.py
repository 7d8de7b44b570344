"""Replicas that the trainer's ranks fork."""

COLOCATED = {"layout": "colocated"}


def test_a_killed_replica_is_forked_again_and_none_outlives_the_run(llama):
    trial = llama(rollout={"max_staleness": 0}, cluster=COLOCATED)
    trial.pace("hold-1")
    trial.follow()
    trial.until_step(1)
    assert [job["role"] for job in trial.status()["jobs"]] == ["trainer"]
    assert trial.processes("rollout")[0].parent() == trial.processes("trainer")[0]
    trial.kill("rollout")
    trial.finish()
    trial.assert_completed(3)
    assert len(trial.events("replica_back")) == len(trial.events("started")) == 1
    assert max(line["logprob_gap"] for line in trial.lines("metrics")) < 1e-3
    assert "rollout 0: Connected" in trial.cli("logs", "run", "--role", "rollout").stdout


def test_the_run_fails_with_the_reason_when_no_rank_has_a_replica_left(cartpole):
    trial = cartpole(
        rollout={"backend": "torch:d2", "restarts": 0, "max_staleness": 0},
        trainer={"steps": 999, "sbatch": {"ntasks-per-node": 2}},
        cluster=COLOCATED,
    )
    trial.pace("slow")
    trial.follow()
    trial.until(lambda: trial.step and len(trial.events("replica_joined")) == 2)
    assert len({replica.ppid() for replica in trial.processes("rollout")}) == 2
    trial.kill("rollout")
    trial.until(lambda: "crashed" in "".join(trial.status()["warnings"]))
    trial.until_it_moves_on()
    trial.kill("rollout")
    assert "No replica is left. Replica 0 crashed" in trial.finish(status=1)
    trial.assert_no_process_left()
