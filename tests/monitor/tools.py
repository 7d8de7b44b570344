"""Run directories in any state, and the real programs that read what monitoring writes."""

import os
import re
import shutil
import subprocess
import time
from html.parser import HTMLParser

from msgspec.structs import replace

from hpc_rl.fs.lines import encode
from hpc_rl.rundir.checkpoints import checkpoint_name, write_rank_manifest
from hpc_rl.rundir.heartbeat import Address, Heartbeat, HostProcess, Usage
from hpc_rl.rundir.journal.records import Checkpointed
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.rundir.state import TRAINER, Ending
from hpc_rl.spec.sections.cluster import ClusterSettings
from tests.conftest import CHECKOUT, missing
from tests.rundir.builders import commit, make_run
from tests.runs.trial import COMMAND

ADMIN = CHECKOUT / "templates/admin"
HOUR = 3600
LOCAL = ClusterSettings(executor="local")
ODD = "a \"b\" 'c' %j $HOME\nd"
HOSTILE = "</pre><script>document.title='hacked'</script><img src=x> \x1b]0;x\x07\x9b2J [red]"


def program(name):
    return shutil.which(name) or missing(f"no {name}: .ci/run lists the packages")


def call(*command, status=0, **environment):
    environment = os.environ | {"HPC_RL": str(COMMAND)} | environment
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def cli(*arguments, **options):
    return call(COMMAND, *arguments, **options)


def ended_run(path, ending="completed", reason="", **sections):
    run = make_run(path, **{"cluster": ClusterSettings(executor="local")} | sections)
    run.end(Ending(ending, reason))
    return run


def live_run(path, activity="training step 1", usage=None, warnings=(), **sections):
    """As one that runs on another host looks from here."""
    run = make_run(path, **{"cluster": ClusterSettings(executor="local")} | sections)
    run.state.update(lambda state: replace(state, jobs={"7": TRAINER}))
    where = {"address": Address(1, "7.0", [], 0), "trainer": HostProcess("n1", 1), "job_id": "7"}
    run.heartbeat.publish(
        1, 0, Heartbeat(**where, beat=0, activity=activity, warnings=list(warnings))
    )
    now = {"incarnation": 1, "time": time.time(), "progress_at": time.time()}
    run.usage.publish(1, 0, Usage(**now | (usage or {})))
    return run


def write_steps(run, times):
    lines = [{"step": n, "time": at, "reward": n / len(times)} for n, at in enumerate(times, 1)]
    run.metrics.write_bytes(encode(lines))


def is_inert(text):
    return not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", text)


class Document(HTMLParser):
    def reset(self):
        super().reset()
        self.elements, self.text = [], ""

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, **dict(attrs)})

    def handle_data(self, data):
        self.text += data


def opened_in_chromium(page):
    """Any message on the console fails, as a blocked load does."""
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr", "--dump-dom"]
    flags += [f"--user-data-dir={page}.profile", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    done = call(program("chromium"), *flags, page.as_uri())
    assert not re.findall(r".*CONSOLE.*", done.stderr)
    document = Document()
    document.feed(done.stdout)
    fetches = [each for each in document.elements if each.keys() & {"src", "href"}]
    assert fetches == [{"tag": "link", "rel": "icon", "href": "data:,"}]
    return document


def give_away(run):
    call("chown", "-hR", "61001:61001", run.path)


def saved(run, steps, days_ago=30):
    journal = Journal(run.journal)
    for step in steps:
        (folder := run.checkpoints / checkpoint_name(step, 1, 1)).mkdir()
        (folder / "weights").write_bytes(bytes(1000))
        write_rank_manifest(folder, [folder / "weights"], 0, 1)
        journal.append(Checkpointed(step, folder.name, 0))
    commit(journal)
    run.usage.publish(2, 0, Usage(time=time.time() - 30 * 24 * HOUR))
    for value in run.path.glob("state/values/*/*"):
        os.utime(value, (time.time() - days_ago * 24 * HOUR,) * 2)
    return run
