"""The environment `openenv`: a session with one of the OpenEnv servers that the replica starts."""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import aiohttp

from hpc_rl.errors import BadInput
from hpc_rl.host.children import Child
from hpc_rl.spec.sections.rollout import OpenEnvSettings

# The host's name means nothing over a Unix socket.
_URL = "http://openenv"
_RETRY_SECONDS = 0.05
# How long a step may go on after its rollout has been stopped.
_HUNG_SECONDS = 30
_FIND_PACKAGES = (
    "import importlib.util as u; exit(not all(map(u.find_spec, ['openenv', 'uvicorn'])))"
)


class OpenEnvError(Exception):
    """An error that a server has reported, or its death."""


class _Server:
    """OpenEnv has no authentication, so it listens on a Unix socket that only its owner reaches."""

    def __init__(self, settings: OpenEnvSettings) -> None:
        with ExitStack() as held, socket.socket(socket.AF_UNIX) as listener:
            # Not under TMPDIR, whose path may be too long for a socket.
            folder = held.enter_context(tempfile.TemporaryDirectory(prefix="hpc-rl-", dir="/tmp"))
            self.path = str(Path(folder, "openenv"))
            listener.bind(self.path)
            # Connections wait here while it starts, and fail if it dies.
            listener.listen(socket.SOMAXCONN)
            command = [settings.python or sys.executable, "-Pm", "uvicorn", settings.app]
            command += ["--fd", str(listener.fileno()), "--log-level", "warning"]
            # A generation may leave the session silent for long, and the replica busy.
            command += ["--ws-ping-interval", "1e9", "--app-dir", settings.folder or "."]
            self.process = Child(command, stdin=subprocess.DEVNULL, pass_fds=[listener.fileno()])
            held.callback(self.process.stop)
            self.close = held.pop_all().close


class OpenEnvServers:
    """A replica's servers. Another is started while all are full, up to the job's number."""

    def __init__(self, settings: OpenEnvSettings) -> None:
        self.settings = settings
        # Rollouts take turns to look for room.
        self.queue = asyncio.Lock()
        self._servers: list[_Server] = []

    def check(self) -> None:
        python = self.settings.python or sys.executable
        with suppress(OSError):
            if not subprocess.run([python, "-Pc", _FIND_PACKAGES]).returncode:
                return
        raise BadInput(
            f"{python} has no openenv. Install it with `pip install 'hpc-rl[openenv]'`, or set "
            "rollout.openenv.python to the interpreter of the environment's own venv."
        )

    def live(self) -> list[_Server]:
        for dead in [each for each in self._servers if each.process.poll() is not None]:
            self._servers.remove(dead)
            dead.close()
        return list(self._servers)

    def start_another(self) -> None:
        if len(self._servers) < self.settings.servers:
            self._servers.append(_Server(self.settings))

    def close(self) -> None:
        while self._servers:
            self._servers.pop().close()


class OpenEnvSession:
    """One episode on a server, as a text environment. Keywords go to the server's `reset`."""

    def __init__(self, servers: OpenEnvServers, /, **options: Any) -> None:
        self._servers = servers
        self._options = options
        self._http: aiohttp.ClientSession | None = None
        self._unanswered = False

    async def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        async with self._servers.queue:
            while not await self._connect():
                self._servers.start_another()
                await asyncio.sleep(_RETRY_SECONDS)
        sample = options["sample"]
        given = {"prompt": sample.prompt or None, "label": sample.label, **sample.metadata}
        row = {name: value for name, value in given.items() if value is not None}
        reply = await self._ask("reset", row | self._options | {"seed": seed})
        return self._text_of(_data_in(reply)["observation"]), {}

    async def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        reply = await self._ask("step", {self._action_key: action})
        errors = reply["data"].get("errors", []) if reply["type"] == "error" else []
        # The same kind of error comes for a bug in the environment, as in making an observation.
        if errors and all(
            each.get("loc", [])[:1] == [self._action_key] and each.get("input") == action
            for each in errors
        ):
            # The model wrote what the action's type doesn't take, such as a word for a number.
            reasons = (each.get("msg", "") for each in errors)
            return f"That is not a valid action. {' '.join(reasons)}".strip(), 0, False, False, {}
        data = _data_in(reply)
        return self._text_of(data["observation"]), data["reward"] or 0, data["done"], False, {}

    async def close(self) -> None:
        http, self._http = self._http, None
        if self._unanswered:
            try:
                await self._socket.receive(_HUNG_SECONDS)
            except TimeoutError:
                # A step that never ends would keep the session's place for good.
                self._server.process.stop()
        if http:
            await http.close()

    async def _connect(self) -> bool:
        """False if no server has room for another session."""
        for server in self._servers.live():
            self._server = server
            self._http = aiohttp.ClientSession(connector=aiohttp.UnixConnector(server.path))
            try:
                async with self._http.get(f"{_URL}/schema", raise_for_status=True) as response:
                    self._action_key = self._action_key_in((await response.json())["action"])
                self._socket = await self._http.ws_connect(f"{_URL}/ws", max_msg_size=0)
            except (aiohttp.ClientError, OSError) as error:
                raise OpenEnvError(
                    f"The server {self._servers.settings.app} does not answer ({error}). "
                    "Its own output, just before this, says why."
                ) from None
            reply = await self._ask("state")
            if reply["data"].get("code") != "CAPACITY_REACHED":
                if reply["data"].get("code") in ("FACTORY_ERROR", "SESSION_ERROR"):
                    _data_in(reply)
                return True
            await self.close()
        return False

    async def _ask(self, kind: str, data: dict[str, Any] | None = None) -> Any:
        message = {"type": kind} | ({} if data is None else {"data": data})
        # A full server says so and closes, perhaps before this is sent.
        with suppress(ConnectionError):
            await self._socket.send_str(json.dumps(message, default=str))
        self._unanswered = data is not None
        reply = await self._socket.receive()
        self._unanswered = False
        if reply.type is not aiohttp.WSMsgType.TEXT:
            raise OpenEnvError("The server closed the session.")
        return reply.json()

    def _action_key_in(self, schema: dict[str, Any]) -> str:
        fields = [name for name in schema.get("properties", {}) if name != "metadata"]
        named, needed = self._servers.settings.action_key, schema.get("required") or fields
        key = named or (needed[0] if len(needed) == 1 else None)
        if key not in fields or set(schema.get("required", [])) - {key}:
            raise OpenEnvError(
                "The model's reply must fill one field of the action, and the others need "
                f"defaults. Set rollout.openenv.action_key to one of: {', '.join(fields)}."
            )
        return str(key)

    def _text_of(self, observation: dict[str, Any]) -> str:
        key = self._servers.settings.observation_key
        if key and key not in observation:
            raise OpenEnvError(
                f"Set rollout.openenv.observation_key to one of: {', '.join(observation)}."
            )
        shown = {name: value for name, value in observation.items() if name != "metadata"}
        value = (
            observation[key] if key else next(iter(shown.values())) if len(shown) == 1 else shown
        )
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _data_in(reply: Any) -> Any:
    if reply["type"] == "error":
        raise OpenEnvError(
            f"{reply['data'].get('message')} {reply['data'].get('errors', '')}".strip()
        )
    return reply["data"]
