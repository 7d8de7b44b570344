"""A task goes on, in another actor, from what its first attempt had made."""

import asyncio
from pathlib import Path

import pytest

from hpc_rl.lm.sample import decode_group
from hpc_rl.rundir.journal.records import Task
from hpc_rl.spec.sections.rollout import Sampling
from hpc_rl.stats import metrics_of
from tests.examples import example
from tests.lm.waiting import until

TASK = Task(id=0, item=1)
CODE = """
import asyncio, os, pathlib, hpc_rl

def note(folder, text):
    with open(f"{folder}/calls", "a") as file:
        print(text, file=file)

async def acting(engine, sample, folder):
    await engine.generate(sample)
    note(folder, f"{sample.index} {sample.response_tokens}")
    while sample.index == 1 and os.path.exists(f"{folder}/hold"):
        await asyncio.sleep(0.01)
    if sample.index == 2 and os.path.exists(f"{folder}/fail"):
        await asyncio.sleep(0.2)
        raise KeyError("on purpose")
    return await engine.generate(sample)

async def with_a_set(engine, sample, folder):
    sample.label = {1, 2} if sample.index else [1, 2]
    return await acting(engine, sample, folder)

@hpc_rl.repeatable
async def harmless(engine, sample, folder):
    return await acting(engine, sample, folder)
"""


@pytest.fixture
def two_actors(start, run, inputs, tmp_path):
    """The second has another seed, so it repeats only the tokens that it is given."""

    def two_actors(workflow=None, **rollout):
        if workflow:
            (tmp_path / "theirs.py").write_text(CODE)
            rollout["workflow"] = f"{tmp_path}/theirs.py:{workflow}"
            rollout["workflow_kwargs"] = {"folder": str(tmp_path)}
        first, second = start(**rollout), start(seed=1, **rollout)
        run(second.load(Path(inputs.model), 4))
        return first, second

    return two_actors


async def saved_when(actor, condition, moment):
    progress = actor.progress_of(TASK, b"")
    running = asyncio.create_task(actor.run(TASK, progress))
    await until(lambda: condition(progress))
    saved = progress.save(moment)
    running.cancel()
    return saved


def calls_by_rollout(folder):
    lines = (folder / "calls").read_text().splitlines()
    return [[line for line in lines if line.startswith(str(index))] for index in range(3)]


@pytest.mark.parametrize("moment", ["running", "stopped"])
def test_running_generations_go_on_from_their_tokens(run, two_actors, moment):
    sampling = Sampling(max_new_tokens=150, top_p=0.9)
    first, second = two_actors(sampling=sampling)
    saved = run(saved_when(first, lambda progress: progress.size > 30, moment))
    group = run(second.run(TASK, second.progress_of(TASK, saved.data)))
    assert saved.version == group.version == 3
    samples, unbroken = decode_group(group.data), decode_group(run(first.run(TASK)).data)
    for sample, whole in zip(samples, unbroken, strict=True):
        old = sample.versions.count(3)
        assert old and sample.versions == sorted(sample.versions)
        assert sample.response_tokens[:old] == whole.response_tokens[:old]
        assert sample.logprobs[:old] == pytest.approx(whole.logprobs[:old], abs=1e-5)
        assert len(sample.kept_offsets) == sample.response_length + 1 <= 151
    continued = sum(sample.versions.count(3) for sample in samples)
    assert metrics_of(group.stats)["continued_tokens"] == continued > 30
    assert any(4 in sample.versions for sample in samples)


@pytest.mark.parametrize("workflow", ["acting", "harmless"])
def test_only_a_repeatable_workflow_sees_the_same_text_twice(run, two_actors, tmp_path, workflow):
    first, second = two_actors(workflow)
    (tmp_path / "hold").touch()
    saved = run(saved_when(first, lambda progress: len(progress.finished) == 2, "stopped"))
    (tmp_path / "hold").unlink()
    group = run(second.run(TASK, second.progress_of(TASK, saved.data)))
    calls = calls_by_rollout(tmp_path)
    assert list(map(len, calls)) == [1, 2, 1]
    assert (calls[1][0] == calls[1][1]) == (workflow == "harmless")
    versions = [set(sample.versions) for sample in decode_group(group.data)]
    assert versions == [{3}, {3, 4} if workflow == "harmless" else {4}, {3}]
    assert metrics_of(group.stats).get("restarted_rollouts", 0) == (workflow == "acting")


def test_a_rollout_is_not_kept_if_its_reward_would_see_another_label(run, two_actors, tmp_path):
    first, second = two_actors("with_a_set")
    (tmp_path / "hold").touch()
    saved = run(saved_when(first, lambda progress: len(progress.finished) == 2, "stopped"))
    kept = second.progress_of(TASK, saved.data)
    assert (list(kept.finished), kept.restarted) == ([0], 2)


def test_an_unmarked_workflows_first_tokens_are_kept_on_notice_for_one_use(run, two_actors):
    first, _ = two_actors("acting", sampling=Sampling(max_new_tokens=300))

    def has_tokens(progress):
        return progress.save("stopped").data and not progress.save("running").data

    assert run(saved_when(first, has_tokens, "stopped")).is_single_use


def test_a_failed_rollout_begins_again_and_the_finished_ones_are_kept(run, two_actors, tmp_path):
    first, second = two_actors("harmless")
    (tmp_path / "fail").touch()
    progress = first.progress_of(TASK, b"")
    with pytest.raises(KeyError):
        run(first.run(TASK, progress))
    (tmp_path / "fail").unlink()
    group = run(second.run(TASK, second.progress_of(TASK, progress.save("failed").data)))
    assert [set(sample.versions) for sample in decode_group(group.data)] == [{3}, {3}, {4}]
    assert list(map(len, calls_by_rollout(tmp_path))) == [1, 1, 2]


def test_rollouts_that_twice_fail_to_be_scored_are_not_kept(run, start, tmp_path):
    (tmp_path / "broken.py").write_text("def reward(sample):\n    raise KeyError('on purpose')\n")
    actor, saved, sizes = start(reward=f"{tmp_path}/broken.py:reward"), b"", []
    for _ in range(2):
        progress = actor.progress_of(TASK, saved)
        with pytest.raises(Exception, match="on purpose"):
            run(actor.run(TASK, progress))
        saved = progress.save("failed").data
        sizes.append(len(saved))
    assert sizes[0] and not sizes[1]


def test_every_tool_of_a_job_must_be_marked_as_the_docs_do_it(start, tmp_path):
    marked = example("autoscaling.md", "word_count")
    unmarked = 'def send(text: str):\n    """Send it."""\n'
    (tmp_path / "tools.py").write_text(f"{marked}\n{unmarked}")
    for names, expected in [(["word_count"], True), (["word_count", "send"], False)]:
        tools = [f"{tmp_path}/tools.py:{name}" for name in names]
        assert start(tools=tools, tool_parser="hermes").runner.is_repeatable == expected
