"""The command line and the environment of an SGLang server."""

import json
import os
import sys
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from hpc_rl.errors import RunError
from hpc_rl.host.addresses import interface_of
from hpc_rl.lm.engines.model import ServedModel
from hpc_rl.lm.engines.sglang_launcher import OPTIONS_VARIABLE
from hpc_rl.spec.backend import parse_backend
from hpc_rl.spec.rollout import Rollout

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


def server_options(rollout: Rollout) -> dict[str, Any]:
    options = rollout.server_options
    for name in options.keys() & _RESERVED_OPTIONS.keys():
        raise RunError(f"Take {name} out of rollout.server_args: {_RESERVED_OPTIONS[name]}.")
    return options


def server_command(model: ServedModel, rollout: Rollout, launch: Mapping[str, Any]) -> list[str]:
    """`launch` holds the options that differ from one start to the next.

    Any user can read a command line, so the job's own options go through the environment.
    """
    options = {
        **_DEFAULTS,
        **(_CPU_DEFAULTS if model.device == "cpu" else {}),
        "dtype": model.dtype,
        # With a tokenizer the server would also stop on tokens that the torch engine doesn't.
        "skip-tokenizer-init": True,
        "trust-remote-code": model.trust_remote_code,
        "enable-return-routed-experts": rollout.routing_replay,
        "model-path": model.folder,
        "tp-size": parse_backend(rollout.backend).tp,
        "host": HOST,
        **launch,
    }
    launcher = files(__package__).joinpath("launcher.py").read_text()
    own = server_options(rollout)
    words = _words({name: value for name, value in options.items() if name not in own})
    # -P: a user's file in the working directory must not replace one of SGLang's imports.
    return [rollout.python or sys.executable, "-P", "-c", launcher, *words]


def server_environment(model: ServedModel, rollout: Rollout, address: str) -> dict[str, str]:
    """`address` is where the server's other nodes, if it has any, reach this one."""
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
    own = {OPTIONS_VARIABLE: json.dumps(_words(server_options(rollout)))}
    # The server warms up by calling itself, which a proxy would see, key and all.
    return {**defaults, **os.environ, **own, "no_proxy": "*", "NO_PROXY": "*"}


def _words(options: Mapping[str, Any]) -> list[str]:
    return [word for name, value in options.items() for word in _words_for(name, value)]


def _words_for(name: str, value: Any) -> list[str]:
    match value:
        case None | False:
            return []
        case True:
            return [f"--{name}"]
        case list():
            return [f"--{name}", *map(str, value)]
        case dict():
            return [f"--{name}", json.dumps(value)]
    return [f"--{name}", str(value)]


def _core_shares(ranks: int) -> str:
    """Our cores dealt among the ranks, as in 0,1|2,3. With too few, ranks share."""
    cores = sorted(os.sched_getaffinity(0))
    size = max(1, len(cores) // ranks)
    shares = (cores[rank * size % len(cores) :][:size] for rank in range(ranks))
    return "|".join(",".join(map(str, share)) for share in shares)
