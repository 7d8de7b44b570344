import json
import shutil

import pytest


def test_bench_measures_two_ranks_from_a_config_alone_and_writes_a_profile(llama, tiny_llama):
    trial = llama(trainer={"zero": 3, "sbatch": {"ntasks-per-node": 2}})
    (model := trial.folder / "model").mkdir()
    shutil.copy(tiny_llama / "config.json", model)
    flags = ["--random-weights", "--steps", 1, "--profile", "trace.json", "--json"]

    found = json.loads(trial.cli("bench", "job.yaml", f"model={model}", *flags).stdout)

    assert found["tokens_per_s"] > 0 and found["peak_memory"] > 10**8 and found["mfu"] is None
    events = json.loads((trial.folder / "trace.json").read_text())["traceEvents"]
    assert any("Backward" in each["name"] for each in events)
    assert not trial.run.exists()
    trial.assert_no_process_left()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--profile", "job.yaml"], "must be a new file"),
        (["trainer.sequence_parallel=2"], "does not divide"),
        (["trainer.sbatch.gpus-per-node=64"], "but this machine has"),
    ],
)
def test_bench_refuses_bad_input_before_it_starts(llama, arguments, message):
    assert message in llama().cli("bench", "job.yaml", *arguments, status=2).stderr


def test_bench_refuses_a_control_job(cartpole):
    assert "language job" in cartpole().cli("bench", "job.yaml", status=2).stderr
