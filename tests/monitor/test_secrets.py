"""A free-form setting reaches no other user and no outside service, whatever it is called."""

import io
import os
import tempfile
from contextlib import closing, redirect_stdout, suppress
from functools import partial
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect
from typer import Exit

from hpc_rl.cli import admin
from hpc_rl.cli import status as reading
from hpc_rl.cli.export import report
from hpc_rl.host.owner import as_owner
from hpc_rl.monitor.wandb_upload import upload
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Ending, ExitReason
from hpc_rl.spec.job import Job, WandbSettings
from hpc_rl.spec.parsing.sbatch import OPTIONS
from hpc_rl.spec.sections.base import kind_of
from tests.conftest import missing
from tests.rundir.builders import make_state
from tests.runs.trial import CARTPOLE, Trial, merged

MARKER = "hush-7f3a"
STRANGER = 61002
# Texts that say what is trained and where. Every other text of the schema gets the marker.
PUBLIC = {
    *("name", "backend", "stop", "targets", "modules", "scratch", "project", "entity"),
    *("config", "split", "train_split", "eval_split", "prompt_key", "answer_key"),
    *("system", "template", "drop_options", "gpu_type", "interface", "ports", "teacher"),
}
SHAPE_AND_PLACE = (
    *("nodes", "ntasks", "gpus", "gres", "cpus-per", "mem", "sockets-per-node", "time"),
    *("exclusive", "exclude", "nodelist", "clusters", "partition", "qos", "account", "job-name"),
)
# Prints its secrets, and puts them into an error: once in a rollout, then in the trainer.
LEAKY = f'''
import os
import gymnasium

IN_THE_CODE = "{MARKER}"


class Leaky(gymnasium.Wrapper):
    def __init__(self, token):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.token = token

    def step(self, action):
        if "SUBMITIT_LOCAL_JOB_ID" in os.environ:
            if not os.path.exists("failed-once"):
                open("failed-once", "w").close()
                raise ValueError(f"bad token {{self.token}}")
        return super().step(action)


class Fails:
    def on_step_end(self, step):
        if step == 4:
            raise KeyError(os.environ["ANY_NAME"])
'''


def marked(shape, name=""):
    """A value of this type that has the marker wherever one may write anything. None if nowhere."""
    match shape:
        case inspect.Metadata() if kind_of(shape) == "sbatch":
            return {each: MARKER for each in OPTIONS if not each.startswith(SHAPE_AND_PLACE)}
        case inspect.Metadata():
            return None if kind_of(shape) else marked(shape.type, name)
        case inspect.StructType(fields=fields):
            found = {field.name: marked(field.type, field.name) for field in fields}
            needed = {field.name: "x" for field in fields if field.required}
            own = {key: value for key, value in found.items() if value}
            return own and needed | own
        case inspect.UnionType(types=options):
            return next(filter(None, (marked(option, name) for option in options)), None)
        case inspect.DictType(value_type=inner):
            value = marked(inner, name)
            return value and {MARKER if value == MARKER else "one": value}
        case inspect.ListType(item_type=inner):
            return (value := marked(inner, name)) and [value]
        case inspect.StrType() | inspect.AnyType() if name not in PUBLIC:
            return MARKER
    return None


@pytest.fixture
def public(monkeypatch):
    """A folder that other users can reach, with one in it that is the stranger's."""
    if os.geteuid() != 0:
        missing("acting for other users needs root")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        (home := Path(folder, "stranger")).mkdir()
        os.chown(home, STRANGER, STRANGER)
        yield Path(folder)


def all_commands(run, out):
    commands = [
        *(partial(command, run) for command in (reading.status, reading.logs, reading.audit)),
        partial(reading.top, run, once=True),
        partial(report, [run], out / "report.html"),
        partial(admin.runs, [run], why=True),
        partial(admin.exporter, [run], textfile=out / "runs.prom"),
    ]
    shown = []
    for command in commands:
        with redirect_stdout(io.StringIO()) as text:
            try:
                command()
            except Exit as end:
                assert end.exit_code == 0, text.getvalue()
        shown.append(text.getvalue())
    return [*shown, (out / "report.html").read_text(), (out / "runs.prom").read_text()]


def files_with_the_marker(run):
    found = []
    for folder, _, names in os.walk(run):
        for path in (Path(folder, name) for name in names):
            with suppress(PermissionError, FileNotFoundError):
                found += [str(path)] * (MARKER.encode() in path.read_bytes())
    return found


def assert_kept_secret(run, public):
    """Returns what `status` and `logs` show to the owner, and to a stranger."""
    home = public / "stranger"
    # First as the owner, which also imports what the stranger may be unable to.
    owners = all_commands(run, public)
    assert files_with_the_marker(run)
    assert not any(MARKER in sent for sent in owners[-2:])
    upload(RunDir(run), WandbSettings(offline=True), goes_on=lambda: False)
    assert list(run.glob("wandb/*/*.wandb")) and not files_with_the_marker(run / "wandb")
    assert as_owner(home, partial(files_with_the_marker, run), list[str], 60) == []
    strangers = as_owner(home, partial(all_commands, run, home), list[str], 60)
    assert not any(MARKER in shown for shown in strangers)
    assert "unreadable" not in strangers[5]
    return owners[:2], strangers[:2]


def test_a_marker_in_every_free_form_setting_stays_the_owners(public):
    settings = marked(inspect.type_info(Job))
    assert settings["rollout"]["reward"]["one"]["kwargs"] == {MARKER: MARKER}
    assert settings["cluster"]["container"]["args"] == [MARKER]
    settings["run_dir"], settings["cluster"]["executor"] = str(public / "run"), "local"
    job = msgspec.convert(settings, Job)
    (run := RunDir(job.run_dir)).make_folders()
    run.state.create(msgspec.structs.replace(make_state(), job=job))
    run.write_exit_reason("7", ExitReason("crash", f"TypeError: {job}"))
    run.end(Ending("failed", f"TypeError: {job}"))
    (owners, _), (strangers, _) = assert_kept_secret(run.path, public)
    assert MARKER in owners and "TypeError" in strangers
    assert RunDir(run.path).state.read().job == job


@pytest.mark.slow
def test_a_real_run_that_prints_and_raises_its_secrets_shows_them_only_to_its_owner(public):
    job = {
        "env": {"id": "leaky.py:Leaky", "kwargs": {"token": MARKER}},
        "rollout": {"retries": 0},
        "trainer": {"max_crashes": 1},
        "checkpoint": {"every": 2, "export_every": 2},
        "callbacks": ["leaky.py:Fails"],
        "cluster": {"env": {"ANY_NAME": MARKER}, "setup": [f"echo {MARKER}"]},
    }
    with closing(Trial(public / "trial", merged(CARTPOLE, job))) as trial:
        (trial.folder / "leaky.py").write_text(LEAKY)
        assert f"KeyError: '{MARKER}'" in trial.cli("run", "job.yaml", status=1).stderr
        assert any(MARKER in event.get("error", "") for event in trial.lines("events"))
        owners, (status, logs) = assert_kept_secret(trial.run, public)
    assert all(MARKER in shown for shown in owners)
    assert "step 4" in status and "KeyError" in status
    assert "The trainer started as job" in logs and "ValueError" in logs
