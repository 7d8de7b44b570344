"""The host's end of one sandbox. Its calls block, and `Sandbox` makes them in threads."""

import marshal
import os
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple, NoReturn, cast, get_args

import msgspec

from hpc_rl.errors import SandboxError
from hpc_rl.sandbox.runtimes import runtime_for
from hpc_rl.spec.sections.sandbox import SandboxSettings

Limit = Literal["time", "memory", "processes", "output", "disk"]

# The job's settings, as JSON. A variable reaches reward processes and a workflow's children too.
_SETTINGS_VARIABLE = "HPC_RL_SANDBOX"
# The version of marshal's format that every Python 3 reads.
_MARSHAL_VERSION = 2
_EXIT_SECONDS = 10


class ProgramResult(NamedTuple):
    """How a program ended, and what it wrote."""

    # Negative for the signal that killed it, as in `subprocess`.
    returncode: int
    stdout: str
    stderr: str
    # The limit for which it was killed.
    limit: Limit | None = None

    @property
    def timed_out(self) -> bool:
        return self.limit == "time"


def use_settings(settings: SandboxSettings) -> None:
    """Make them the defaults of this process, and of those that it starts."""
    os.environ[_SETTINGS_VARIABLE] = msgspec.json.encode(settings).decode()


def job_settings() -> SandboxSettings:
    return msgspec.json.decode(os.environ.get(_SETTINGS_VARIABLE, "{}"), type=SandboxSettings)


class SandboxProcess:
    """A live sandbox. It dies with the thread that made it. Its methods raise SandboxError."""

    def __init__(self, settings: SandboxSettings) -> None:
        self.runtime = runtime = runtime_for(settings)
        self._settings = settings
        self._running = threading.RLock()
        self._last_words: str | None = None
        source = _init_program(is_our_python=not settings.image)
        bootstrap = (
            f"import marshal, sys; exec(marshal.loads(sys.stdin.buffer.read({len(source)})))"
        )
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        with theirs:
            self._process = subprocess.Popen(
                [*runtime.command, "-ISc", bootstrap, runtime.folder, settings.isolation],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                env=runtime.environment,
                cwd="/",
                start_new_session=True,
            )
        if self._exchange(source) != b"ready\n":
            self._fail("can't start", runtime.advice)

    def run(
        self,
        command: Sequence[str],
        files: Mapping[str, str | bytes] | None = None,
        stdin: str | bytes = "",
        timeout: float | None = None,
    ) -> ProgramResult:
        if isinstance(command, str) or not command:
            raise ValueError('A command is a list, such as ["python3", "main.py"].')
        if outside := [name for name in files or {} if not _is_inside(name)]:
            raise ValueError(
                f"The file {outside[0]!r} must have a path inside the sandbox's folder."
            )
        limits = {name: getattr(self._settings, name) for name in get_args(Limit)}
        limits["time"] = float(limits["time"] if timeout is None else timeout)
        contents = {str(name): _as_bytes(data) for name, data in (files or {}).items()}
        request = list(map(str, command)), contents, _as_bytes(stdin), limits
        body = marshal.dumps(request, _MARSHAL_VERSION)
        with self._running:
            head = self._exchange(len(body).to_bytes(8) + body).decode().split()
            if len(head) != 4:
                self._fail("has died")
            out, err = self._read(int(head[2])), self._read(int(head[3]))
        return ProgramResult(
            int(head[0]), out, err, None if head[1] == "-" else cast(Limit, head[1])
        )

    def stop(self) -> None:
        """Make it end, with all that it runs. It doesn't wait, and any thread may call it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Returns once all of it has gone."""
        self.stop()
        with self._running:
            if self._last_words is not None:
                return
            self._replies.close()
            self._socket.close()
            try:
                _, errors = self._process.communicate(timeout=_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
                errors = b""
            self._last_words = errors.decode(errors="replace").strip()[-2000:]

    def _exchange(self, request: bytes) -> bytes:
        """The first line of the reply. It is empty if the sandbox has ended."""
        try:
            self._socket.sendall(request)
            return self._replies.readline(200)
        except OSError:
            return b""

    def _read(self, size: int) -> str:
        if len(data := self._replies.read(size)) < size:
            self._fail("has died")
        return data.decode(errors="replace")

    def _fail(self, what: str, advice: str = "") -> NoReturn:
        self.close()
        said = self._last_words or f"It ended with status {self._process.returncode}."
        raise SandboxError(f"The sandbox ({self.runtime.name}) {what}: {said}\n{advice}".strip())


def try_sandbox(settings: SandboxSettings) -> str:
    """Run a program that does nothing. Returns the runtime's name, or raises SandboxError."""
    with closing(SandboxProcess(settings)) as box:
        result = box.run(["python3", "-c", "import json"])
    if result.returncode:
        why = f"it passes sandbox.{result.limit}" if result.limit else result.stderr.strip()
        raise SandboxError(
            f"Python does not run in the sandbox ({box.runtime.name}): {why}\nRaise the sandbox's "
            "limits, or add the folders that Python needs to sandbox.mounts."
        )
    return box.runtime.name


@cache
def _init_program(is_our_python: bool) -> bytes:
    """Compiling it takes a tenth of a sandbox's start, but only our own Python reads the result."""
    text = Path(__file__).with_name("init.py").read_text()
    if is_our_python:
        return marshal.dumps(compile(text, "init.py", "exec"))
    return marshal.dumps(text, _MARSHAL_VERSION)


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _as_bytes(data: str | bytes) -> bytes:
    return data.encode(errors="replace") if isinstance(data, str) else bytes(data)
