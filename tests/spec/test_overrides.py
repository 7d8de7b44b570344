import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from hpc_rl.errors import BadInput
from hpc_rl.spec.load import load_job
from hpc_rl.spec.overrides import differences, dump_job, override

TEXT = st.text() | st.text("0189eox.-+_: ~nul")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(-1e300, 1e300) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


def reloaded(job, folder):
    (folder.parent / "dumped.yaml").write_text(dump_job(job))
    return load_job(folder.parent / "dumped.yaml")


@settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None, max_examples=40
)
@given(value=VALUES, text=TEXT)
@example(value={"<<": ["1e-6", "0o7", "089", 1e-7]}, text="a\x85b")
def test_dumped_job_loads_as_an_equal_job(read, folder, value, text):
    job = read("  sbatch: {time: 12:00:00, hold: true, mem: false, comment: 'false'}")
    job = replace(
        job,
        rollout=replace(job.rollout, reward_kwargs={"x": value}),
        data=replace(job.data, system=text),
    )
    assert reloaded(job, folder) == job


def test_dumped_control_job_loads_as_an_equal_job(read, folder):
    job = read(base="env: {id: CartPole-v1}\ntrainer: {steps: 1}")
    assert reloaded(job, folder) == job


def test_override_needs_only_the_paths_that_it_names(read, folder):
    job = read()
    (folder / "train.jsonl").unlink()
    changed = override(job, ["trainer.steps=9", "trainer.sbatch.t=1:00:00"])
    assert (changed.trainer.steps, changed.trainer.sbatch) == (9, {"time": "1:00:00"})
    assert differences(job, changed) == ["trainer.steps", "trainer.sbatch.time"]
    assert override(job, []) == job
    with pytest.raises(BadInput, match="does not exist"):
        override(job, ["data.eval=absent.jsonl"])


@pytest.mark.parametrize("wrong", ["trainer.epochs=2", "eval.episodes=2", "cluster.site=my jobs"])
def test_override_is_checked_like_a_file(read, wrong):
    with pytest.raises(BadInput, match="command line"):
        override(read(), [wrong])
