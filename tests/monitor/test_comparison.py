import json

import pytest

from hpc_rl.fs.lines import encode
from hpc_rl.monitor.report.charts import chart, curves_of
from hpc_rl.monitor.samples.turns import parts_of
from hpc_rl.rundir.heartbeat import GpuTime, Usage
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.trainer import TrainerSettings
from tests.monitor.tools import HOSTILE, HOUR, cli, ended_run, is_inert, opened_in_chromium


@pytest.fixture
def runs(tmp_path):
    made = []
    for number, lr in enumerate((1e-6, 3e-6), 1):
        rollout = RolloutSettings(
            reward_kwargs={"hunter2": f"secret-{number}"}, workflow=HOSTILE * number
        )
        run = ended_run(tmp_path / f"lr-{number}", trainer=TrainerSettings(lr=lr), rollout=rollout)
        steps = range(1, 20 * number + 1)
        lines = ({"step": n, "reward": 0.5, "unfiltered_reward": n / 40} for n in steps)
        run.metrics.write_bytes(encode(lines))
        scores = enumerate([0.1, 0.4 * number, 0.3])
        run.evaluations.write_bytes(encode({"step": 10 * n, "reward": r} for n, r in scores))
        run.usage.publish(1, 0, Usage(gpu_time=GpuTime(number * HOUR)))
        made.append(run.path)
    return made


def test_compare_shows_results_cost_and_only_the_settings_that_differ(runs):
    first, second = json.loads(cli("compare", *runs, runs[0], "--json").stdout)
    assert (first["name"], second["name"]) == ("lr-1", "lr-2")
    assert second["settings"] == {
        "rollout.workflow": HOSTILE * 2,
        "rollout.reward_kwargs.hunter2": "secret-2",
        "trainer.lr": 3e-6,
    }
    assert second["reward"] == pytest.approx(35.5 / 40) and second["gpu_hours"] == 2
    assert second["best_evaluation"] == {"step": 10, "reward": 0.8}
    shown = cli("compare", *runs).stdout
    assert (
        is_inert(shown) and "3e-6" in shown and "0.8 at 10" in shown and "batch_size" not in shown
    )
    short, long = (line.split()[1] for line in shown.splitlines()[-2:])
    assert long.startswith(short) and (len(short), len(long), long[-1]) == (20, 40, "█")


def test_the_report_of_several_runs_overlays_them_and_hides_free_form_settings(runs, tmp_path):
    cli("report", *runs, "-o", page := tmp_path / "both.html")
    document = opened_in_chromium(page)
    tags = [each["tag"] for each in document.elements]
    assert tags.count("polyline") == 4 and not {"script", "img"} & set(tags)
    assert "rollout.reward_kwargs" in document.text and "3e-6" in document.text
    assert "hunter2" not in page.read_text() and "secret-" not in page.read_text()


@pytest.mark.parametrize(
    ("values", "last"),
    [
        ((1000.01, 1000.04), 3),
        ((0.99991, 1), 3001),
        ((1e-6, 1.001e-6), 5500),
        ((-12345, -12344), 10**7),
    ],
)
def test_ticks_are_distinct_and_true(values, last):
    drawn = chart("", curves_of({"step": n, "a": v} for n, v in enumerate(values)), last)
    for axis, top in ((drawn.up, max(values)), (drawn.across, last * 0.8)):
        shown = [float(t.label.replace("k", "e3").replace("M", "e6")) for t in axis]
        gap = shown[1] - shown[0]
        assert gap > 0 and shown[-1] >= top
        assert shown == pytest.approx(
            [shown[0] + n * gap for n in range(len(shown))], abs=gap / 100
        )


def test_reasoning_calls_and_results_are_set_apart():
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "user", "content": "1+1?"},
        {"role": "assistant", "content": "<think>Add.</think>One moment.", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "2"},
        {"role": "assistant", "reasoning_content": "Done.", "content": ""},
    ]
    assert parts_of({"prompt": "1+1?", "response": "", "messages": messages}) == [
        ("input", "user", "1+1?"),
        ("reasoning", "reasoning", "Add."),
        ("reply", "assistant", "One moment."),
        ("call", "call of add", '{"a":1}'),
        ("result", "result of add", "2"),
        ("reasoning", "reasoning", "Done."),
        ("reply", "assistant", ""),
    ]
