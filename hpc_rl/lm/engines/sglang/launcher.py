"""`python -m sglang.launch_server`, made to ignore the signals that Slurm sends to a whole job.

The replica decides when its server ends. This file's text runs in SGLang's interpreter, which need
not have hpc-rl.
"""

import json
import os
import runpy
import signal
import sys
from typing import Any

JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# More command-line arguments, as JSON.
OPTIONS_VARIABLE = "HPC_RL_SERVER_ARGS"


def main() -> None:
    install = signal.signal
    for number in JOB_SIGNALS:
        install(number, signal.SIG_IGN)

    # The server's children inherit that, but its first process would install handlers of its own.
    def install_for_others(number: Any, handler: Any) -> Any:
        return signal.SIG_IGN if number in JOB_SIGNALS else install(number, handler)

    signal.signal = install_for_others  # type: ignore[assignment]
    sys.argv += json.loads(os.environ.pop(OPTIONS_VARIABLE))
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
