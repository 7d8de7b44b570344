"""One start of an SGLang server: its process, ports, key and log, and its other nodes."""

import asyncio
import json
import re
import secrets
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import aiohttp
from msgspec.structs import replace

from hpc_rl.errors import RunError
from hpc_rl.host.children import Child
from hpc_rl.host.ports import PORTS_A_SERVER, NoPort, reserved_port
from hpc_rl.lm.engines.model import ServedModel
from hpc_rl.lm.engines.sglang_command import HOST, server_command, server_environment
from hpc_rl.lm.engines.sglang_connection import Connection, Refused
from hpc_rl.rollout.actor import ActorBroken
from hpc_rl.rollout.replica.node_group import CREW, FollowerLauncher, Followers, StartEngine
from hpc_rl.rundir.inputs import Inputs
from hpc_rl.spec.job import Job
from hpc_rl.spec.rollout import Rollout

_PORT_IN_USE = re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE)
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)
_POLL_S = 0.2
_TAIL_LINES = 40
# How long a server that dropped a connection gets to exit and finish its log.
_LAST_WORDS_S = 3


class PortTaken(Exception):
    """A stranger bound one of the ports first."""


class Server(Connection):
    def __init__(self, model: ServedModel, rollout: Rollout) -> None:
        self._model = model
        self._rollout = rollout
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._port_in_use = False
        self._other_nodes: asyncio.Task[None] | None = None
        with ExitStack() as held:
            try:
                self._port = held.enter_context(reserved_port())
                self._rendezvous = held.enter_context(reserved_port())
            except NoPort as error:
                raise ActorBroken(
                    f"{error} A server needs {PORTS_A_SERVER}: widen cluster.ports."
                ) from None
            self._held = held.pop_all()
        super().__init__(f"http://{HOST}:{self._port}", secrets.token_hex(32))

    async def start(self) -> None:
        """Raises PortTaken. Start a new Server then, since the stranger may have seen this key."""
        # The server reports this as its first weight version, which no stranger could.
        proof, crew = secrets.token_hex(16), CREW.get()
        shift = await crew.gather(self._rendezvous, self._rollout.server_args) if crew else None
        with tempfile.NamedTemporaryFile("w", prefix="hpc-rl-", suffix=".yaml") as private:
            json.dump({"api-key": self._key, "weight-version": proof}, private)
            private.flush()
            self._launch(private.name, shift)
            await self._wait_until_ready()
        with suppress(Refused, ValueError, TypeError, KeyError, TimeoutError):
            async with asyncio.timeout(60):
                if json.loads(await self.call("model_info"))["weight_version"] == proof:
                    return
        raise PortTaken

    async def broken(self, what: str) -> ActorBroken:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORDS_S):
                while self._log_reader.is_alive() or self._process.poll() is None:
                    await asyncio.sleep(_POLL_S)
        if (status := self._process.poll()) is not None:
            what = f"exited with status {status}"
        return ActorBroken(f"The SGLang server {what}. Its log ends:\n{''.join(self._tail.copy())}")

    async def close(self) -> None:
        if self._other_nodes:
            self._other_nodes.cancel()
        await asyncio.to_thread(self._held.close)
        await super().close()

    def _launch(self, private_file: str, shift: Followers | None) -> None:
        launch = {"port": self._port, "nccl-port": self._rendezvous, "config": private_file}
        if shift:
            launch |= _spanning(shift.start, node=0)
            self._other_nodes = asyncio.create_task(self._end_with(shift))
        address = shift.start.host if shift else HOST
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = self._held.enter_context(
            _process(self._model, self._rollout, launch, address, **streams)
        )
        self._log_reader = threading.Thread(
            target=self._forward_log, args=[self._process.stdout], daemon=True
        )
        self._log_reader.start()

    async def _end_with(self, shift: Followers) -> None:
        """Left to itself, the server would wait for the lost node until a collective timed out."""
        self._keep(await shift.run())
        self._process.stop()

    async def _wait_until_ready(self) -> None:
        while self._process.poll() is None and not self._port_in_use:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with self._request("GET", "ready", timeout=_PROBE_TIMEOUT) as response:
                    if response.status == 200:
                        return
            await asyncio.sleep(_POLL_S)
        broken = await self.broken("did not start")
        if self._port_in_use:
            raise PortTaken
        if any("No module named 'sglang'" in line for line in self._tail.copy()):
            python = self._rollout.python or sys.executable
            raise RunError(
                f"{python} has no SGLang. Set rollout.python to an interpreter that has."
            )
        raise broken

    def _forward_log(self, output: IO[bytes]) -> None:
        with output:
            for raw in output:
                self._keep(line := self._redacted(raw.decode(errors="replace")))
                # If our own log is full, the server must still not block on its pipe.
                with suppress(OSError, ValueError):
                    print(line, end="", file=sys.stderr, flush=True)

    def _keep(self, text: str) -> None:
        self._tail.append(text[-2500:])
        self._port_in_use |= bool(_PORT_IN_USE.search(text))


def follower(job: Job, inputs: Inputs, node: int) -> FollowerLauncher:
    """The server's part on one of its other nodes. It has no routes but for health, so no key."""
    assert inputs.model
    model = ServedModel.read(Path(inputs.model), job.trainer.precision, job.trust_remote_code)

    @contextmanager
    def work(start: StartEngine, address: str) -> Iterator[Child]:
        rollout = replace(job.rollout, server_args=start.options)
        with reserved_port() as port:
            launch = {"port": port, **_spanning(start, node)}
            with _process(model, rollout, launch, address) as process:
                yield process

    return work


def _spanning(start: StartEngine, node: int) -> dict[str, Any]:
    host = f"[{start.host}]" if ":" in start.host else start.host
    return {"nnodes": start.nodes, "node-rank": node, "dist-init-addr": f"{host}:{start.port}"}


@contextmanager
def _process(
    model: ServedModel, rollout: Rollout, launch: dict[str, Any], address: str, **streams: int
) -> Iterator[Child]:
    command = server_command(model, rollout, launch)
    # A killed server would leave the files behind in which it keeps its metrics.
    with tempfile.TemporaryDirectory(prefix="hpc-rl-") as metrics:
        environment = server_environment(model, rollout, address)
        environment["PROMETHEUS_MULTIPROC_DIR"] = metrics
        try:
            process = Child(command, env=environment, stdin=subprocess.DEVNULL, **streams)
        except (FileNotFoundError, PermissionError) as error:
            raise RunError(
                f"Can't run {command[0]}: {error.strerror}. "
                "Set rollout.python to an interpreter that has SGLang."
            ) from None
        try:
            yield process
        finally:
            process.stop()
