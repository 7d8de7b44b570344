"""Stopping, resuming and scaling, on the local executor."""

import os
import signal

from safetensors.numpy import load_file


def test_ctrl_c_stops_cleanly_and_the_same_command_goes_on(cartpole):
    trial = cartpole(trainer={"steps": 30})
    trial.pace("slow")
    # A shell's background job, such as these tests may be, hands down an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    command = trial.follow()
    signal.signal(signal.SIGINT, inherited)
    trial.until_step(2)
    os.killpg(command.pid, signal.SIGINT)
    command.wait()
    assert "Traceback" not in trial.finish(status=130)
    trial.assert_no_process_left()
    assert trial.status()["state"] == "interrupted"

    stopped_at = trial.step
    assert f"Resumed from step {stopped_at}, with 0" in trial.cli("run", "job.yaml").stderr
    assert trial.assert_completed(30)["reissued"] == 0


def test_a_cancel_is_final_until_a_person_resumes(cartpole):
    trial = cartpole(trainer={"steps": 30})
    trial.pace("slow")
    trial.cli("submit", "job.yaml", "cluster.executor=local")
    trial.until_step(1)
    before = trial.status()
    trial.cli("resume", "run")
    assert before["state"] == "running" and trial.status()["jobs"] == before["jobs"]
    assert before["trainer"]["pid"] == trial.processes("trainer")[0].pid
    assert [each["pid"] for each in before["replicas"]] == [trial.processes("rollout")[0].pid]

    trial.cli("cancel", "run")
    trial.cli("wait", "run", status=1)
    trial.cli("resume", "run", "--if-interrupted")
    trial.assert_no_process_left()
    assert trial.status()["state"] == "cancelled"

    trial.pace(None)
    trial.cli("resume", "run")
    trial.cli("wait", "run")
    trial.assert_completed(30)


def test_cron_revives_a_run_whose_every_process_has_died(cartpole):
    trial = cartpole()
    trial.pace("hold-3")
    trial.cli("submit", "job.yaml", "cluster.executor=local")
    trial.until_step(3)
    trial.kill_everything()
    assert trial.status()["state"] == "interrupted"
    trial.pace(None)
    trial.cli("resume", "run", "--if-interrupted")
    trial.cli("wait", "run")
    trial.assert_completed(12)


def test_a_completed_run_is_extended_on_other_numbers_of_ranks(cartpole):
    trial = cartpole(trainer={"steps": 4, "zero": 2, "sbatch": {"ntasks-per-node": 2}})
    trial.cli("run", "job.yaml")
    assert "can't end after 3" in trial.cli("resume", "run", "trainer.steps=3", status=2).stderr
    assert "batch_size" in trial.cli("resume", "run", "trainer.batch_size=3", status=2).stderr
    for steps, ranks in ((8, 1), (12, 2)):
        trial.cli(
            "resume", "run", f"trainer.steps={steps}", f"trainer.sbatch.ntasks-per-node={ranks}"
        )
        trial.cli("wait", "run")

    assert [event["ranks"] for event in trial.events("started")] == [2, 1, 2]
    assert [(event["step"], event["replay"]) for event in trial.events("resumed")] == [
        (4, 0),
        (8, 0),
    ]
    assert load_file(trial.run / "final/default/model.safetensors")
    trial.assert_completed(12)


def test_replicas_are_scaled_up_and_down_in_mid_run(cartpole):
    trial = cartpole(trainer={"steps": 80, "batch_size": 6})
    trial.pace("slow")
    trial.follow()
    trial.until_step(1)

    def serving():
        replicas = trial.status()["replicas"]
        return [each["index"] for each in replicas if each["version"] is not None]

    for count in (3, 1):
        trial.cli("scale", "run", count)
        trial.until(lambda count=count: serving() == list(range(count)))
        assert len(trial.processes("rollout")) == count
        trial.until_it_moves_on()
    trial.finish()
    assert len(trial.events("started")) == 1
    trial.assert_completed(80)


def test_edited_files_are_taken_only_when_a_person_accepts_them(llama):
    trial = llama(trainer={"steps": 1})
    trial.cli("submit", "job.yaml", "cluster.executor=local")
    code, data = trial.folder / "mine.py", trial.folder / "prompts.jsonl"
    code.write_text(code.read_text().replace("return sample.index % 2", "return 7"))
    data.write_text(data.read_text().replace("Say", "Shout"))
    trial.cli("wait", "run")
    said = trial.cli("resume", "run").stderr
    assert "mine.py has changed" in said and "prompts.jsonl has changed" in said
    trial.cli("run", "job.yaml", "trainer.steps=2", "--accept-changes")

    seen = {(each["step"], each["prompt"][:3], each["reward"]) for each in trial.rollouts()}
    assert seen == {(1, "Say", 0), (1, "Say", 1), (2, "Sho", 7)}


def test_a_moved_run_goes_on_in_its_new_place(cartpole):
    trial = cartpole(trainer={"steps": 2})
    trial.cli("run", "job.yaml")
    original = trial.run.rename(trial.folder / "moved")
    trial.cli("resume", original, "trainer.steps=4")
    trial.cli("wait", original)
    assert len(trial.notes("moved/metrics")) == 4 and not trial.run.exists()
