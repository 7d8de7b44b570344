"""One real run, in a folder with an awkward name. It is watched, killed, cleaned and revived."""

import json
import os
import pty
import re
import select
import subprocess
import termios
import urllib.request
from contextlib import closing, contextmanager
from urllib.parse import urlencode

import pytest

from hpc_rl.rundir.layout import RunDir
from tests.monitor.tools import ADMIN, call, opened_in_chromium, program
from tests.runs.trial import CARTPOLE, Trial, language, merged

pytestmark = pytest.mark.slow

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    job = merged(CARTPOLE, {"checkpoint": {"every": 2}, "cluster": {"env": {"PRIVATE": "hush-9"}}})
    with closing(Trial(tmp_path_factory.mktemp("root") / "a \"b\" 'c' %j $HOME", job)) as trial:
        trial.pace("hold-5")
        trial.cli("submit", "job.yaml", "cluster.executor=local")
        trial.until_step(5)
        yield trial
        trial.show_logs()


@pytest.fixture(scope="module")
def finished(held):
    held.kill_everything()
    held.cli("cancel", "run")
    assert held.cli("gc", ".", "--older-than=0", "--delete").stdout.count("step-00000002") == 1
    assert len(os.listdir(held.run / "checkpoints")) == 1 and not os.listdir(held.run / "weights")
    held.pace("hold-7")
    held.cli("resume", "run", "wandb.offline=true")
    held.until_step(7)
    held.kill_everything()
    held.pace(None)
    assert "trainer job" in call(ADMIN / "resume-runs", held.folder.parent).stdout
    held.cli("wait", "run")
    held.assert_completed(12)
    return held


@contextmanager
def serving(process, pattern):
    """The address that a server says that it has."""
    with process:
        try:
            found = (re.search(pattern, line) for line in process.stderr)
            yield next(filter(None, found))[1]
        finally:
            process.kill()


def test_prometheus_scrapes_a_live_run_and_answers_the_dashboard(held, tmp_path):
    exporter = held.start("exporter", ".", "--port=0", stderr=subprocess.PIPE)
    with serving(exporter, r"http://(\S+)/metrics") as target:
        scrape = {"job_name": "a", "scrape_interval": "1s"}
        scrape["static_configs"] = [{"targets": [target]}]
        config = {"scrape_configs": [scrape], "rule_files": [str(ADMIN / "alerts.yaml")]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command = [program("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"]
        server = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        with serving(server, r'"Listening on" address=(\S+)') as address:
            assert any("Server is ready" in line for line in server.stderr)

            def ask(query):
                url = f"http://{address}/api/v1/query?{urlencode({'query': query})}"
                with DIRECT.open(url) as answer:
                    return json.load(answer)["data"]["result"]

            (step,) = held.until(lambda: ask("hpc_rl_run_step and hpc_rl_run_replicas == 1"))
            assert (step["metric"]["run"], step["value"][1]) == (str(held.run), "5")
            board = (ADMIN / "grafana.json").read_text()
            for panel in json.loads(board.replace("$user", ".*").replace("$__range", "1h"))[
                "panels"
            ]:
                query = panel["targets"][0]["expr"]
                # Only a run with GPUs has a share of them.
                held.until(lambda query=query: ask(query.replace("> 0", ">= 0")), limit=20)
            for name in re.findall(r"hpc_rl_\w+", (ADMIN / "alerts.yaml").read_text()):
                assert ask(name), name


def test_top_draws_a_live_run_until_q_and_gc_leaves_it_alone(held):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 100))
    held.environment["TERM"] = "xterm"
    top, screen = held.start("top", "run", stdin=theirs, stdout=theirs), bytearray()

    def drawn():
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 2**16))
        return screen.decode(errors="replace")

    held.until(lambda: "Saved a checkpoint of step 4" in drawn())
    assert "step 5 of 12" in drawn() and re.search(r"replica 0 +\d+ +RUNNING", drawn())
    os.write(ours, b"q")
    held.until(lambda: drawn() and top.poll() is not None)
    assert top.returncode == 0 and termios.tcgetattr(theirs)[3] & termios.ECHO
    os.close(ours)
    os.close(theirs)
    assert not held.cli("gc", ".", "--older-than=0", "--delete").stdout


def test_the_report_opens_in_chromium_and_shows_both_deaths(finished, tmp_path):
    finished.cli("report", "run", "-o", page := tmp_path / "report.html")
    document = opened_in_chromium(page)
    assert sum(each.get("class") == "death" for each in document.elements) == 2
    for words in ("Restarts2", "Staleness", "restarting", "eval/reward"):
        assert words in document.text
    rollouts = document.text.partition("Rollouts, early and late")[2]
    assert re.search(r"Training\s+Step \d+\s.*Step 12\s.*environment steps", rollouts, re.DOTALL)


def test_tensorboard_has_each_step_once(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(finished.run / "tensorboard")).Reload()
    losses = [(line["step"], pytest.approx(line["loss"])) for line in finished.lines("metrics")]
    assert [(each.step, each.value) for each in board.Scalars("train/loss")] == losses
    assert [each.step for each in board.Scalars("eval/reward")] == [0, 12]


def test_wandb_has_each_step_once_and_no_secret(finished):
    def logged():
        (file,) = finished.run.glob("wandb/offline-run-*/*.wandb")
        data = file.read_bytes()
        assert b"CartPole-v1" in data and b"hush-9" not in data
        return file, [int(step) for step in re.findall(rb"train/step\x82\x01.(\d+)", data, re.S)]

    file, steps = logged()
    assert steps == list(range(1, 13))
    place = finished.cli("wandb", "run", "--offline").stdout
    again, steps = logged()
    assert steps == list(range(1, 13)) and again != file and place == f"{again.parent}\n"


def test_status_names_a_filter_that_rejects_everything(tmp_path, tiny_llama):
    job = merged(language(tiny_llama), {"rollout": {"reward": "gsm8k", "filter": "mixed_rewards"}})
    job["rollout"]["sampling"] = {"max_new_tokens": 1, "top_p": 1e-6}
    with closing(Trial(tmp_path, job)) as trial:
        trial.cli("submit", "job.yaml", "cluster.executor=local")
        names = RunDir(trial.run).heartbeat
        trial.until(lambda: (presence := names.resolve()) and presence.warnings)
        found = trial.status()
        assert "filter mixed_rewards rejected" in "".join([found["reason"], *found["warnings"]])
