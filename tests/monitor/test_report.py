import json

from hpc_rl.fs.lines import encode
from hpc_rl.lm.sample import Sample, encode_group
from hpc_rl.monitor.report.charts import chart, curves_of
from hpc_rl.monitor.report.examples import examples_of
from hpc_rl.monitor.report.page import render
from hpc_rl.monitor.report.timeline import Span, Timeline
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.writer import Journal
from tests.monitor.tools import HOSTILE, cli, ended_run, is_inert, live_run, opened_in_chromium
from tests.rundir.builders import commit


def train(run, step, response):
    """One step, in an incarnation and so in a file of its own."""
    journal, task = Journal(run.journal), records.Task(step, step)
    chat = [{"role": "user", "content": f"Prompt {step}."}]
    group = [Sample(prompt=chat, response=response, reward=reward) for reward in (0.5, 1.0, 0.0)]
    journal.append(records.IssuedTask(task, 0, 0))
    journal.append(records.FinishedTask(task, 0, 1, extent := journal.store(encode_group(group))))
    journal.append(records.Batched(step, [task]))
    journal.append(records.Trained(step, {}))
    commit(journal)
    journal.close()
    return run.journal / extent.file


def test_what_a_model_or_a_user_wrote_stays_text_everywhere(tmp_path):
    run = ended_run(tmp_path / "<b>\x1b[31m", "failed", HOSTILE)
    train(run, 1, HOSTILE)
    run.metrics.write_bytes(encode([{"step": 1, "reward": 1, HOSTILE: 2, f"reward/{HOSTILE}": 3}]))
    started = {"time": 1, "event": "started", "job": HOSTILE, "host": HOSTILE}
    run.events.write_bytes(
        encode([started, {"time": 2, "event": "rollout_failed", "error": HOSTILE}])
    )
    (run.logs("trainer") / "1_0_log.out").write_text(HOSTILE + "\n")

    page = tmp_path / "report.html"
    cli("report", run.path, "-o", page)
    document = opened_in_chromium(page)
    text = document.text
    assert not {each["tag"] for each in document.elements} & {"script", "img"} and is_inert(text)
    shown = "</pre><script>document.title='hacked'</script><img src=x> \\x1b]0;x\\x07\\x9b2J [red]"
    assert text.count("userPrompt 1.") == 1 and text.count(f"response{shown}") == 2
    assert "reward 1" in text and "reward 0\n" in text and "reward 0.5" not in text

    for words in (["status"], ["top"], ["logs"], ["rollouts"], ["runs", "--why"]):
        out = cli(*words, run.path, COLUMNS="200").stdout
        assert is_inert(out) and shown in out, words
    out = cli("rollouts", run.path, "--json").stdout
    assert is_inert(out) and json.loads(out.splitlines()[0])["response"] == HOSTILE


def test_samples_come_from_the_steps_whose_data_is_still_kept(tmp_path):
    run = ended_run(tmp_path)
    files = [train(run, step, "") for step in range(1, 7)]
    files[0].unlink()
    (example,), _ = examples_of(run, 1)
    assert [group[0]["step"] for group in example.groups] == [2, 6]
    files[-1].write_bytes(bytes(files[-1].stat().st_size))
    assert "is damaged at byte 0" in render(run)


def test_a_run_with_nothing_to_show_has_a_report_that_overwrites_no_result(tmp_path):
    run = live_run(tmp_path)
    assert "No step has a reward yet" in render(run)
    assert "End it with .html" in cli("report", run.path, "-o", run.metrics, status=2).stderr


def test_a_long_curve_keeps_its_spike_in_few_points():
    lines = ({"step": n, "loss": 8 * (n == 7_500), "gap": None} for n in range(1, 10_001))
    drawn = chart("", curves_of(lines), 10_000, [5_000])
    (points,) = drawn.series.values()
    (spike,) = [point for point in points if point.top == 0]
    assert len(points) < 300 and abs(spike.x - 75) < 1 and drawn.restarts == [50]
    assert [tick.label for tick in drawn.up] == ["0", "2", "4", "6", "8"]
    for flat in (0, -3, 1e-9):
        (point,) = chart("", curves_of([{"step": 1, "a": flat}]), 1, []).series["a"]
        assert 0 <= point.y <= 100


def test_the_timeline_tells_a_preemption_from_a_death_and_a_survivor_from_a_successor():
    def event(time, name, job=None, **details):
        return {"time": time, "event": name, "job": job, "host": "n", **details}

    events = [
        *(event(0, "started", "1"), event(5, "replica_joined", "2", index=0)),
        event(20, "preempted"),
        *(event(40, "started", "1"), event(40, "trainer_back", since=25)),
        event(41, "replica_joined", "2", index=0),
        *(event(70, "started", "3"), event(70, "trainer_back", since=60)),
        event(80, "replica_joined", "4", index=0),
    ]
    trainer, replica = Timeline(events, last_alive=100).lanes
    assert [(span.start, span.end) for span in trainer.spans] == [(0, 25), (40, 60), (70, 100)]
    assert [(mark.time, mark.kind) for mark in trainer.marks] == [(20, "notice"), (60, "death")]
    assert replica.spans == [Span("2", "n", 5, 60), Span("4", "n", 80, 100)]
