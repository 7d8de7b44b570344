"""The first process inside a sandbox. It runs one program at a time, and holds it to the limits.

The host sends this file's text to the sandbox's Python, so it may import only the standard library,
and of that only what loads quickly. An image may have an older Python than hpc-rl needs.

As process 1 it can't be signalled from inside, and all the others die with it. It exits when the
host closes its standard input, which even SIGKILL does. `process.py` has the other end.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes as long to import as all the rest.
import ctypes
import marshal
import os
import resource
import select
import sys
import time

_TICK_SECONDS = 0.02
# A longer gap between two looks means that the job was suspended.
_LONGEST_TICK = 0.25
# In multiples of the time limit: the most that a busy node can stretch it.
_MAX_STRETCH = 30
# Slurm sends these to every process of a job, and so to the program.
_JOB_SIGNALS = {_signal.SIGINT, _signal.SIGTERM, _signal.SIGUSR1, _signal.SIGUSR2}
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_PAGE = resource.getpagesize()
_IS_ISOLATED = os.getpid() == 1


class _Program:
    """One running program, and what it has used so far."""

    def __init__(self, limits: "dict[str, float]", pid: int) -> None:
        self.status: int | None = None
        self._limits = limits
        self._pid = pid
        self._began = self._looked_at = time.monotonic()
        self._earlier_cpu = sum(os.times()[2:4])
        self._asleep = 0.0

    def reap(self) -> None:
        """Orphans come to this process too."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if pid == self._pid:
                self.status = -(status & 127) or status >> 8

    def limit_passed(self) -> str:
        """Its time is its CPU time plus the time that it slept, so a busy node costs it none."""
        now = time.monotonic()
        if now - self._looked_at < _TICK_SECONDS:
            return ""
        threads = memory = ticks = 0
        is_awake = False
        for pid in _processes():
            fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
            if fields:
                ticks += sum(map(int, fields[11:15]))
                threads += int(fields[17])
                memory += _private_bytes(pid)
                is_awake = is_awake or _is_awake(pid)
        self._asleep += 0 if is_awake else min(now - self._looked_at, _LONGEST_TICK)
        self._looked_at = now
        cpu = ticks / os.sysconf("SC_CLK_TCK") + sum(os.times()[2:4]) - self._earlier_cpu
        seconds = max(cpu + self._asleep, (now - self._began) / _MAX_STRETCH)
        used = {"time": seconds, "memory": memory, "processes": threads}
        passed = [name for name, amount in used.items() if amount > self._limits[name]]
        return passed[0] if passed else "disk" if _disk_used() >= self._limits["disk"] else ""


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:  # The process has ended.
        return ""


def _threads(pid: int) -> "list[str]":
    try:
        return [f"/proc/{pid}/task/{each}" for each in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def _is_awake(pid: int) -> bool:
    """Whether it runs, or waits for a CPU or a disk."""
    states = (_read(f"{each}/stat").rpartition(") ")[2][:1] for each in _threads(pid))
    return any(state in ("R", "D") for state in states)


def _private_bytes(pid: int) -> int:
    """Its memory, less the libraries and files that it has mapped."""
    lines = _read(f"/proc/{pid}/status").splitlines()
    return sum(1024 * int(x.split()[1]) for x in lines if x.startswith(("RssAnon", "RssShmem")))


def _disk_used() -> int:
    """An empty file counts as a page, since it takes the node's memory too."""
    if not _IS_ISOLATED:
        return 0
    disks = {os.stat(path).st_dev: os.statvfs(path) for path in (".", "/dev/shm")}.values()
    return sum(
        (d.f_blocks - d.f_bfree) * d.f_frsize + (d.f_files - d.f_ffree) * _PAGE for d in disks
    )


def _processes() -> "list[int]":
    """All that programs have started."""
    if _IS_ISOLATED:
        return [int(name) for name in os.listdir("/proc") if name.isdecimal() and name != "1"]
    found = [os.getpid()]
    for pid in found:
        found += [int(n) for each in _threads(pid) for n in _read(f"{each}/children").split()]
    return found[1:]


def _kill_all() -> None:
    while True:
        for pid in [-1] if _IS_ISOLATED else _processes():
            try:  # noqa: SIM105  # contextlib is slow to import.
                os.kill(pid, _signal.SIGKILL)
            except ProcessLookupError:
                pass
        try:
            os.wait()
        except ChildProcessError:
            return


def _become(
    command: "list[str]", files: "dict[str, bytes]", limits: "dict[str, float]", pipes: "list[int]"
) -> None:
    """In the forked child. If a program has spoilt the folder, that fails here, and is no fault."""
    try:
        for number, pipe in enumerate(pipes):
            os.dup2(pipe, number)
        os.setsid()
        for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
            _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
        for name, data in files.items():
            os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
            with open(name, "wb") as file:
                file.write(data)
        kinds = {resource.RLIMIT_FSIZE: limits["disk"], resource.RLIMIT_CORE: 0}
        kinds[resource.RLIMIT_DATA] = limits["memory"]
        # Before Linux 5.14 this would count all the user's processes on the node.
        if _IS_ISOLATED and [int(n) for n in os.uname().release.split(".")[:2]] >= [5, 14]:
            kinds[resource.RLIMIT_NPROC] = limits["processes"] + 1
        for kind, wanted in kinds.items():
            hard = resource.getrlimit(kind)[1]
            value = int(wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
            resource.setrlimit(kind, (value, value))
        os.execvp(command[0], command)
    except BaseException as error:
        os.write(2, f"{command[0]} can't be started: {error}\n".encode(errors="replace"))
    os._exit(127)


def _run(
    command: "list[str]", files: "dict[str, bytes]", stdin: bytes, limits: "dict[str, float]"
) -> "tuple[int, str, bytes, bytes]":
    """Returns the exit status, the limit that it passed if any, and its two outputs."""
    (their_in, feed), (out, their_out), (err, their_err) = os.pipe(), os.pipe(), os.pipe()
    theirs = [their_in, their_out, their_err]
    pid = os.fork()
    if not pid:
        _become(command, files, limits, theirs)
    for pipe in theirs:
        os.close(pipe)
    os.set_blocking(feed, False)
    program, unsent, limit = _Program(limits, pid), memoryview(stdin), ""
    outputs = {out: bytearray(), err: bytearray()}
    reading, writing = [out, err], [feed]
    while program.status is None and not limit:
        # With both outputs closed, it is usually about to exit.
        wait = _TICK_SECONDS if reading else 0.0005
        readable, writable, _ = select.select([0, *reading], writing, [], wait)
        if 0 in readable:
            sys.exit()
        for pipe in readable:
            chunk = os.read(pipe, 2**16)
            outputs[pipe] += chunk
            if not chunk:
                reading.remove(pipe)
        if writable:
            try:
                unsent = unsent[os.write(feed, unsent[: 2**16]) :]
            except BrokenPipeError:
                unsent = unsent[:0]
            if not unsent:
                os.close(writing.pop())
        program.reap()
        is_long = sum(map(len, outputs.values())) > limits["output"]
        limit = "output" if is_long else program.limit_passed()
    _kill_all()
    for pipe, output in outputs.items():
        with open(pipe, "rb") as rest:
            output.extend(rest.read())
    for pipe in writing:
        os.close(pipe)
    most = int(limits["output"])
    limit = limit or ("output" if sum(map(len, outputs.values())) > most else "")
    limit = limit or ("disk" if _disk_used() >= limits["disk"] else "")
    status = -_signal.SIGKILL if limit or program.status is None else program.status
    _exit_if_job_was_signalled(status)
    return status, limit, bytes(outputs[out][:most]), bytes(outputs[err][:most])


def _exit_if_job_was_signalled(status: int) -> None:
    """A program that a preemption has killed must not count as one that failed."""
    wait = 0.5 if -status in _JOB_SIGNALS else 0
    while status:
        received = _signal.sigtimedwait(_JOB_SIGNALS, wait)
        if not received:
            return
        # A sender outside has no id in here.
        if not (_IS_ISOLATED and received.si_pid):
            sys.exit(f"The job got signal {received.si_signo} while the program ran.")


def _serve() -> None:
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    replies.write(b"ready\n")
    replies.flush()
    while True:
        size = int.from_bytes(requests.read(8), "big")
        if not size:
            return
        status, limit, out, err = _run(*marshal.loads(requests.read(size)))
        replies.write(f"{status} {limit or '-'} {len(out)} {len(err)}\n".encode() + out + err)
        replies.flush()


def _main() -> None:
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _JOB_SIGNALS)
    # If the job runs out of memory, the kernel is to kill a program rather than the replica.
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    prctl = ctypes.CDLL(None).prctl
    # Otherwise a program could trace this process, or write to its pipes through /proc.
    prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    folder, is_isolated = sys.argv[1], sys.argv[2] == "required"
    if is_isolated != _IS_ISOLATED:
        sys.exit("The sandbox has no process namespace of its own.")
    os.mkdir(folder, 0o700)
    os.chdir(folder)
    os.environ.update(HOME=folder, PWD=folder, TMPDIR=folder)
    try:
        _serve()
    finally:
        if not _IS_ISOLATED:
            import shutil

            _kill_all()
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main()
    # The host waits for it, and an orderly exit takes milliseconds.
    os._exit(0)
