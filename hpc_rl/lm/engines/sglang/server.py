"""Starting an SGLang server: its command line, environment, ports, key, log and other nodes."""

import asyncio
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.resources import files
from typing import IO, Any

import aiohttp
from msgspec.structs import replace

from hpc_rl.errors import RunError
from hpc_rl.host.addresses import interface_of
from hpc_rl.host.children import Child
from hpc_rl.host.ports import NoFreePort, reserved_port
from hpc_rl.lm.engines.engine import ServedModel
from hpc_rl.lm.engines.sglang import PORTS_PER_SERVER
from hpc_rl.lm.engines.sglang.client import SGLangClient, SGLangError
from hpc_rl.lm.engines.sglang.launcher import OPTIONS_VARIABLE
from hpc_rl.rollout.actor import ActorBroken
from hpc_rl.rollout.replica.node_group import (
    FollowerLauncher,
    Followers,
    NodeGroup,
    StartEngine,
)
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.rollout import RolloutSettings

_PORT_IN_USE = re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE)
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)
_POLL_S = 0.2
_TAIL_LINES = 40
# How long a server that dropped a connection gets to exit and finish its log.
_EXIT_WAIT_S = 3

HOST = "127.0.0.1"

_DEFAULTS = {
    "log-level-http": "warning",
    "enable-metrics": True,
    "incremental-streaming-output": True,
}
_CPU_DEFAULTS = {
    "device": "cpu",
    "attention-backend": "torch_native",
    "max-total-tokens": 16384,
    "disable-overlap-schedule": True,
    "sleep-on-idle": True,
    "lora-backend": "torch_native",
}
# Options that a job may not set, each with what decides it.
_RESERVED_OPTIONS = {
    **dict.fromkeys(["model", "model-path"], "the job's model decides it"),
    **dict.fromkeys(["tp", "tp-size", "tensor-parallel-size"], "rollout.backend decides it"),
    **dict.fromkeys(
        ["host", "port", "nccl-port", "api-key", "admin-api-key", "config", "weight-version"],
        "each replica chooses its own",
    ),
    **dict.fromkeys(["nnodes", "node-rank", "dist-init-addr"], "rollout.sbatch.nodes decides it"),
    "allow-auto-truncate": "prompts are never cut",
}


class PortTaken(Exception):
    """Another program bound one of the server's ports first."""


class SGLangServer(SGLangClient):
    """A server process that this replica starts, and the client that talks to it."""

    def __init__(self, model: ServedModel, rollout: RolloutSettings, ports: range) -> None:
        self._model = model
        self._rollout = rollout
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._port_in_use = False
        self._other_nodes: asyncio.Task[None] | None = None
        with ExitStack() as held:
            try:
                self._port = held.enter_context(reserved_port(ports))
                self._rendezvous = held.enter_context(reserved_port(ports))
            except NoFreePort as error:
                raise ActorBroken(
                    f"{error} A server needs {PORTS_PER_SERVER}: widen cluster.ports."
                ) from None
            self._held = held.pop_all()
        super().__init__(f"http://{HOST}:{self._port}", secrets.token_hex(32))

    async def start(self, node_group: NodeGroup | None) -> None:
        """Raises PortTaken. Then start a new server: the other program may have seen this key."""
        # The server reports this as its first weight version, which no other program could.
        proof, followers = secrets.token_hex(16), None
        if node_group:
            followers = await node_group.gather(self._rendezvous, self._rollout.server_args)
        with tempfile.NamedTemporaryFile("w", prefix="hpc-rl-", suffix=".yaml") as private:
            json.dump({"api-key": self._key, "weight-version": proof}, private)
            private.flush()
            self._launch(private.name, followers)
            await self._wait_until_ready()
        with suppress(SGLangError, ValueError, TypeError, KeyError, TimeoutError):
            async with asyncio.timeout(60):
                if json.loads(await self.call("model_info"))["weight_version"] == proof:
                    return
        raise PortTaken

    async def broken(self, what: str) -> ActorBroken:
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_WAIT_S):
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

    def _launch(self, private_file: str, followers: Followers | None) -> None:
        launch = {"port": self._port, "nccl-port": self._rendezvous, "config": private_file}
        if followers:
            launch |= _multi_node_options(followers.start, node=0)
            self._other_nodes = asyncio.create_task(self._stop_with(followers))
        address = followers.start.host if followers else HOST
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = self._held.enter_context(
            _process(self._model, self._rollout, launch, address, **streams)
        )
        self._log_reader = threading.Thread(
            target=self._forward_log, args=[self._process.stdout], daemon=True
        )
        self._log_reader.start()

    async def _stop_with(self, followers: Followers) -> None:
        """Stop the server when another node's part ends, or it would wait for a long timeout."""
        self._remember_line(await followers.run())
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
                self._remember_line(line := self._redacted(raw.decode(errors="replace")))
                # If our own log is full, the server must still not block on its pipe.
                with suppress(OSError, ValueError):
                    print(line, end="", file=sys.stderr, flush=True)

    def _remember_line(self, text: str) -> None:
        self._tail.append(text[-2500:])
        self._port_in_use |= bool(_PORT_IN_USE.search(text))


def follower_launcher(
    model: ServedModel, rollout: RolloutSettings, ports: range, node: int
) -> FollowerLauncher:
    """Runs the server's part on another node. That serves only health checks, so it has no key."""

    @contextmanager
    def work(start: StartEngine, address: str) -> Iterator[Child]:
        settings = replace(rollout, server_args=start.options)
        with reserved_port(ports) as port:
            launch = {"port": port, **_multi_node_options(start, node)}
            with _process(model, settings, launch, address) as process:
                yield process

    return work


def _multi_node_options(start: StartEngine, node: int) -> dict[str, Any]:
    host = f"[{start.host}]" if ":" in start.host else start.host
    return {"nnodes": start.nodes, "node-rank": node, "dist-init-addr": f"{host}:{start.port}"}


@contextmanager
def _process(
    model: ServedModel,
    rollout: RolloutSettings,
    launch: dict[str, Any],
    address: str,
    **streams: int,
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


def server_options(rollout: RolloutSettings) -> dict[str, Any]:
    """The job's `server_args`. Raises RunError for one that a job may not set."""
    options = rollout.server_options
    for name in options.keys() & _RESERVED_OPTIONS.keys():
        raise RunError(f"Take {name} out of rollout.server_args: {_RESERVED_OPTIONS[name]}.")
    return options


def server_command(
    model: ServedModel, rollout: RolloutSettings, launch: Mapping[str, Any]
) -> list[str]:
    """The command line. `launch` holds the options that differ from one start to the next.

    Any user can read a command line, so the job's own options go through the environment.
    """
    options = {
        **_DEFAULTS,
        **(_CPU_DEFAULTS if model.device == "cpu" else {}),
        "dtype": model.dtype,
        # On a CPU it may have repacked that layer, and would then compute nonsense.
        "enable-fp32-lm-head": model.device == "cuda",
        # With a tokenizer the server would also stop on tokens that the torch engine doesn't.
        "skip-tokenizer-init": True,
        "is-embedding": model.is_classifier,
        "trust-remote-code": model.trust_remote_code,
        "enable-return-routed-experts": rollout.routing_replay,
        "model-path": model.folder,
        "tp-size": parse_backend(rollout.backend).tp,
        "host": HOST,
        **launch,
    }
    launcher = files(__package__).joinpath("launcher.py").read_text()
    own = server_options(rollout)
    arguments = _arguments({name: value for name, value in options.items() if name not in own})
    # -P: a user's file in the working directory must not replace one of SGLang's imports.
    return [rollout.python or sys.executable, "-P", "-c", launcher, *arguments]


def server_environment(
    model: ServedModel, rollout: RolloutSettings, address: str
) -> dict[str, str]:
    """The environment. `address` is where the server's other nodes, if any, reach this one."""
    # Without an address, SGLang finds its own by opening a socket towards the internet.
    defaults = {
        "SGLANG_HOST_IP": address,
        "GLOO_SOCKET_IFNAME": interface_of(address),
        "PYTHONUNBUFFERED": "1",
    }
    if model.device == "cpu":
        defaults["SGLANG_CPU_OMP_THREADS_BIND"] = _core_shares(parse_backend(rollout.backend).tp)
        # With TP it would spend minutes compiling a few trivial functions.
        if not server_options(rollout).get("enable-torch-compile"):
            defaults["TORCH_COMPILE_DISABLE"] = "1"
    own = {OPTIONS_VARIABLE: json.dumps(_arguments(server_options(rollout)))}
    # On a GPU it compiles kernels as it starts, with the `ninja` that is beside its interpreter.
    if folder := os.path.dirname(rollout.python or sys.executable):
        own["PATH"] = os.pathsep.join([folder, *os.get_exec_path()])
    # The server warms up by calling itself, which a proxy would see, key and all.
    return {**defaults, **os.environ, **own, "no_proxy": "*", "NO_PROXY": "*"}


def _arguments(options: Mapping[str, Any]) -> list[str]:
    arguments = []
    for name, value in options.items():
        if isinstance(value, list):
            arguments += [f"--{name}", *map(str, value)]
        elif value is True:
            arguments.append(f"--{name}")
        elif value is not None and value is not False:
            arguments += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return arguments


def _core_shares(ranks: int) -> str:
    """Our cores divided among the ranks, as in 0,1|2,3. With too few cores, ranks share them."""
    cores = sorted(os.sched_getaffinity(0))
    size = max(1, len(cores) // ranks)
    shares = (cores[rank * size % len(cores) :][:size] for rank in range(ranks))
    return "|".join(",".join(map(str, share)) for share in shares)
