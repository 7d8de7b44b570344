"""What a program in the sandbox can see and use, and how it ends."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from hpc_rl import Sandbox, SandboxError
from hpc_rl.errors import BadInput
from hpc_rl.sandbox.process import try_sandbox
from hpc_rl.spec.sections.sandbox import SandboxSettings

pytestmark = pytest.mark.usefixtures("bubblewrap")


def run(program, stdin="", **settings):
    async def main():
        async with Sandbox(**settings) as box:
            return await box.run(["python3", "main.py"], {"main.py": program}, stdin)

    return asyncio.run(main())


def marked(mark):
    return [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or [])]


def until(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def test_program_gets_its_files_and_input_and_the_folder_is_kept_between_calls():
    async def main():
        async with Sandbox() as box, Sandbox() as other:
            files = {"a/b.txt": "é", "c": b"\xff"}
            first = await box.run(
                ["sh", "-c", "cat a/b.txt - c >d; echo no >&2; exit 3"], files, "!"
            )
            return first, await box.run(["cat", "d"]), await other.run(["ls"])

    assert asyncio.run(main()) == (
        (3, "", "no\n", None),
        (0, "é!\ufffd", "", None),
        (0, "", "", None),
    )


def test_program_may_read_and_write_more_than_a_pipe_holds():
    text = "0123456789\n" * 50_000
    assert run("import sys\nfor line in sys.stdin: print(line, end='')", text).stdout == text


def test_program_has_the_installed_packages_and_can_use_a_pool_of_processes():
    program = "import multiprocessing as m, numpy\nwith m.Pool(2) as p: print(p.map(abs, [-2]))"
    assert run(program)[:3] == (0, "[2]\n", "")


def test_program_sees_only_the_folders_and_variables_that_it_is_given(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", "secret")
    for name in ("given", "planted"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    program = f"""
import glob, os
print(glob.glob("{tmp_path}/*/*"), os.access("{tmp_path}/given/file", os.W_OK), os.environ["A"])
print("PLANTED" in os.environ, os.path.exists("{__file__}"), os.path.exists("/etc/passwd"))
print([os.access(path, os.W_OK) for path in ("/", "/dev", "/usr/lib", os.__file__)])
"""
    assert run(program, mounts=[tmp_path / "given"], env={"A": "b"}).stdout.splitlines() == [
        f"['{tmp_path}/given/file'] False b",
        "False False False",
        "[False, False, False, False]",
    ]


# Each stops by itself not far past its limit.
PAST_LIMITS = {
    "time": "import time\nwhile time.process_time() < 3: pass",
    "time asleep": "import time\ntime.sleep(3)",
    "memory in all": (
        "import os, time\nos.fork(); os.fork()\nheld = b'x' * 40 * 2**20\ntime.sleep(0.4)"
    ),
    "output": "print('x' * 200_000)",
    "disk": "for name in 'abc':\n    open(name, 'wb').write(b'x' * 2**20)",
    "disk in empty files": "for name in range(1000):\n    open(str(name), 'w')",
}
LIMITS = {"time": 0.5, "memory": "100M", "output": "100K", "disk": "2M", "processes": 8}


@pytest.mark.parametrize("case", PAST_LIMITS)
def test_program_that_passes_a_limit_is_killed_and_the_limit_is_named(case):
    result = run(PAST_LIMITS[case], **LIMITS)
    assert (result.returncode, result.limit) == (-signal.SIGKILL, case.split()[0])
    assert result.timed_out == case.startswith("time") and len(result.stdout) <= 100 * 2**10


def test_program_cannot_have_more_processes_or_one_larger_block_of_memory():
    assert "MemoryError" in run("b'x' * 150 * 2**20", **LIMITS).stderr
    many = (
        "import subprocess as s\n[p.wait() for p in [s.Popen(['sleep', '2']) for _ in range(12)]]"
    )
    result = run(many, processes=8)
    # The kernel refuses the fork, unless the tests run as root.
    assert result.limit == "processes" or "BlockingIOError" in result.stderr


def test_time_for_which_a_program_is_suspended_or_waits_for_a_cpu_does_not_count():
    async def main():
        async with Sandbox(time=1) as box:
            program = "import time\nwhile time.process_time() < 0.3: pass"
            running = asyncio.create_task(box.run(["python3", "-c", program, "suspended-mark"]))
            [found] = await asyncio.to_thread(until, lambda: marked("suspended-mark"))
            both = [found.parent(), found]
            for each in both:
                each.suspend()
            await asyncio.sleep(1.2)
            for each in reversed(both):
                each.resume()
            return await running

    assert asyncio.run(main()).returncode == 0


def test_program_cannot_harm_the_sandbox():
    program = """
import os, signal
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL):
    os.kill(1, number)
os.mkdir("spoilt")
open("/proc/1/fd/1", "w")
"""

    async def main():
        async with Sandbox() as box:
            first = await box.run(["python3", "-c", program])
            return first, await box.run(["true"], {"spoilt": ""}), await box.run(["nothing"])

    first, second, third = asyncio.run(main())
    assert "PermissionError" in first.stderr
    assert (second.returncode, third.returncode) == (127, 127)
    assert "nothing can't be started" in third.stderr


DAEMON = "import os, time\nif not os.fork():\n    os.setsid()\n    time.sleep(60)\n"


@pytest.mark.parametrize("isolation", ["required", "none"])
def test_children_end_with_their_program_and_a_cancelled_call_leaves_nothing(isolation):
    mark = f"cancelled-{os.getpid()}"

    async def main():
        async with Sandbox(isolation=isolation) as box:
            folder = (await box.run(["python3", "-c", f"{DAEMON}print(os.getcwd())", mark])).stdout
            assert not marked(mark)
            running = asyncio.create_task(box.run(["python3", "-c", f"{DAEMON}os.wait()", mark]))
            await asyncio.to_thread(until, lambda: len(marked(mark)) == 2)
            running.cancel()
        return folder.strip()

    assert not os.path.exists(asyncio.run(main()))
    assert not marked(mark)


@pytest.mark.parametrize("isolation", ["required", "none"])
def test_nothing_outlives_a_killed_owner(isolation):
    mark = f"orphan-{os.getpid()}"
    owner = f"""
import asyncio, hpc_rl
async def main():
    async with hpc_rl.Sandbox(isolation={isolation!r}) as box:
        await box.run(["python3", "-c", {DAEMON + "os.wait()"!r}, {mark!r}])
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", owner]) as process:
        until(lambda: len(marked(mark)) == 2)
        started = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    until(lambda: not marked(mark))
    until(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in started))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_signal_to_the_whole_job_is_a_fault_and_not_a_failed_program(number):
    async def main():
        async with Sandbox() as box:
            running = asyncio.create_task(
                box.run(["python3", "-c", DAEMON + "os.wait()", "notice"])
            )
            await asyncio.to_thread(until, lambda: len(marked("notice")) == 2)
            program = min(marked("notice"), key=lambda each: each.pid)
            victims = [program.parent()] + [program] * (number == signal.SIGTERM)
            for each in reversed(victims):
                each.send_signal(number)
            await running

    with pytest.raises(SandboxError, match="has died"):
        asyncio.run(main())


def test_missing_or_broken_bubblewrap_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match=r"no bwrap here(.|\n)*sandbox.isolation: none"):
        try_sandbox(SandboxSettings())
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho bwrap: No permissions >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SandboxError, match=r"can't start: bwrap: No permissions\n.*namespaces"):
        try_sandbox(SandboxSettings())
    assert try_sandbox(SandboxSettings(isolation="none")) == "no isolation"


def test_wrong_use_is_explained():
    async def main(*arguments):
        async with Sandbox() as box:
            await box.run(*arguments)

    with pytest.raises(ValueError, match="A command is a list"):
        asyncio.run(main("ls -l"))
    with pytest.raises(ValueError, match="inside the sandbox's folder"):
        asyncio.run(main(["ls"], {"../a": ""}))
    with pytest.raises(BadInput, match=r"Did you mean .*memory"):
        Sandbox(memroy="1G")
