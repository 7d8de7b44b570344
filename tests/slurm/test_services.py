"""The sandbox and a served judge on real Slurm, for users with no privileges."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import CHECKOUT
from tests.lm.engines.models import save_reciter
from tests.runs.services.test_runs import THEIRS
from tests.runs.trial import language
from tests.slurm.cluster import TESTBED

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(900)]

MAIN = "from hpc_rl.cli.main import main; main()"
HUMANEVAL = """
import gzip, json
from hpc_rl import Sample
from hpc_rl.lm.rewards import code
for row in map(json.loads, gzip.open("HumanEval.jsonl.gz")):
    response = f"```python\\n{row['prompt']}{row['canonical_solution']}```"
    print(row["task_id"], code(Sample(response=response, label=row["test"], metadata=row)).outcome)
"""
# Each would pass its test if nothing stopped it, and none goes far past its limit.
PROGRAMS = {
    "right": "pass",
    "loop": "while time.process_time() < 4: pass",
    "memory": "held = b'x' * 300 * 2**20",
    "processes": "[p.wait() for p in [subprocess.Popen(['sleep', '0.5']) for _ in range(20)]]",
    "output": "print('x' * 300_000)",
    "disk": "[open(name, 'wb').write(b'x' * 2**21) for name in 'abc']",
    "exit": "os._exit(0)",
    "file": "open('{folder}/job.yaml')",
    "variable": "os.environ['PLANTED']",
    "server": "socket.create_connection(('127.0.0.1', 7777))",
}
LIMITS = {"time": 2, "memory": "200M", "processes": 10, "output": "100K", "disk": "4M"}
CALLING = """
import asyncio, json, sys
from hpc_rl.rollout.protocol import wire
from hpc_rl.rundir.heartbeat import Address
async def main(secret):
    try:
        async with wire.dial(Address(**json.loads(sys.argv[1])), "serve/judge", secret):
            print("in")
    except wire.Disconnected as error:
        print(error)
asyncio.run(main(open(sys.argv[2], "rb").read()))
"""


def command_of(cluster, user, folder):
    """Runs Python as that user, on the login host or through a command such as srun."""
    python = cluster.publish_python()

    def does(*arguments, through=()):
        inside = [*cluster.as_user(user), "env", f"--chdir={folder}", *python[:-1], *through]
        whole = [TESTBED, "exec", cluster.folder, "login", *inside, python[-1], *arguments]
        return subprocess.run(whole, capture_output=True, text=True)

    return does


def test_a_users_programs_score_by_what_they_do_and_the_run_goes_on(
    cluster, tiny_llama, bubblewrap
):
    model = shutil.copytree(tiny_llama, cluster.folder / "model")
    subprocess.run(["chmod", "-R", "a+rX", model], check=True)
    server = "/usr/bin/python3 -m http.server 7777 --bind 127.0.0.1 2>/dev/null &"
    trial = cluster.trial(
        language(model),
        rollout={"workflow": "theirs.py:recites", "reward": "code", "group_size": 1},
        trainer={"steps": 2, "batch_size": 5},
        sandbox=LIMITS,
        cluster={"setup": [server]},
    )
    start = "import os, socket, subprocess, time\ndef one(): return 1\n"
    rows = [
        {"prompt": name, "program": start + text.format(folder=trial.workdir)}
        | {"answer": "assert one() == 1"}
        for name, text in PROGRAMS.items()
    ]
    (trial.folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shutil.copy(THEIRS, trial.folder)
    os.chown(trial.folder, 61001, -1)
    does = command_of(cluster, "alice", trial.workdir)
    done = does("-c", MAIN, "run", "job.yaml")
    assert done.returncode == 0, done.stderr
    found = {each["prompt"]: each for each in trial.rollouts()}
    assert {name: each["reward"] for name, each in found.items()} == {
        name: name == "right" for name in PROGRAMS
    }
    outcomes = {name: each["reward_notes"]["outcome"] for name, each in found.items()}
    assert {name: text.split(":")[0] for name, text in outcomes.items()} == {
        "right": "passed",
        "loop": "time limit",
        "memory": "MemoryError",
        "processes": "BlockingIOError",
        "output": "output limit",
        "disk": outcomes["disk"] if outcomes["disk"] == "disk limit" else "OSError",
        "exit": "The program ended before its tests did.",
        "file": "FileNotFoundError",
        "variable": "KeyError",
        "server": "ConnectionRefusedError",
    }
    assert not trial.events("rollout_failed")


def test_humanevals_solutions_all_pass_on_a_compute_node(cluster, bubblewrap):
    default = CHECKOUT.parent / "shared/data/humaneval/HumanEval.jsonl.gz"
    if not (data := Path(os.environ.get("HPC_RL_TEST_HUMANEVAL", default))).is_file():
        pytest.skip("no HumanEval: set HPC_RL_TEST_HUMANEVAL to its HumanEval.jsonl.gz")
    trial = cluster.trial({})
    shutil.copy(data, trial.folder / "HumanEval.jsonl.gz")
    done = command_of(cluster, "alice", trial.workdir)("-c", HUMANEVAL, through=["srun"])
    assert done.stdout.splitlines() == [f"HumanEval/{n} passed" for n in range(164)], done.stderr


@pytest.mark.sglang
def test_a_run_survives_its_judges_preemption_and_nobody_else_can_call_the_judge(
    cluster, tiny_llama, sglang_python, tmp_path
):
    judge = {"model": str(save_reciter(tiny_llama, tmp_path, "\nyes", 9)), "backend": "sglang"}
    judge |= {"python": sglang_python, "sbatch": {"nodelist": "n3", "gpus-per-node": 0}}
    trial = cluster.trial(
        language(tiny_llama),
        serve={"judge": judge},
        rollout={"reward": "theirs.py:judged", "timeout": 15, "sbatch": {"nodelist": "n2"}},
        trainer={"steps": 6, "sbatch": {"nodelist": "n1"}},
    )
    shutil.copy(THEIRS, trial.folder)
    trial.pace("hold-2")
    trial.cli("submit", "job.yaml")
    trial.until(lambda: trial.step >= 2, limit=400)
    [served] = trial.until(lambda: trial.status()["served"])
    assert served["host"] == "n3" and "judge 0" in trial.cli("status", "run").stdout

    bob, address = command_of(cluster, "bob", "/"), json.dumps(served["address"])
    secret = trial.workdir / "run/state/secret"
    assert "PermissionError" in bob("-c", CALLING, address, secret).stderr
    assert "does not belong to this run" in bob("-c", CALLING, address, "/dev/null").stdout

    intruder = cluster.take("n3")
    trial.until(lambda: trial.events("served_left") or trial.events("served_lost"))
    trial.pace(None)
    trial.until(lambda: "The served model judge is queued" in trial.status()["reason"])
    assert trial.step < 6
    cluster.run("scancel", intruder)
    assert cluster.until_completed(trial, 6)["rejected"] == 0
    found = {(each["reward"] > 0, each["reward_notes"]["verdict"]) for each in trial.rollouts()}
    assert found == {(True, "ye")} and not trial.events("rollout_failed")
    assert len(trial.notes("asked")) == 6 * 2 * 2
