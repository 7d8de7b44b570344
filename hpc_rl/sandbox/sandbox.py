"""`Sandbox`, as rewards, tools and workflows use it."""

import asyncio
import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, Self

from msgspec.structs import asdict

from hpc_rl.sandbox.process import ProgramResult, SandboxProcess, job_settings
from hpc_rl.spec.parsing.layers import Layer


class Sandbox:
    """A private folder in which to run programs, one at a time. Use it with `async with`.

    Keywords replace keys of the job's `sandbox` section, as in `Sandbox(memory="4G")`.
    A program that fails gives a result. Only a fault of the sandbox raises SandboxError.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = job_settings()
        self._process: SandboxProcess | None = None
        if settings:
            job = Layer({"name": "", "run_dir": "", "sandbox": asdict(self._settings)})
            given = [f"sandbox.{k}={json.dumps(v, default=str)}" for k, v in settings.items()]
            self._settings = (job | Layer.from_overrides(given)).to_job().sandbox

    async def __aenter__(self) -> Self:
        starting = _threads().submit(SandboxProcess, self._settings)
        try:
            self._process = await asyncio.wrap_future(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(_close_if_started)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        process, self._process = self._process, None
        if process:
            process.stop()
            await asyncio.to_thread(process.close)

    async def run(
        self,
        command: Sequence[str],
        files: Mapping[str, str | bytes] | None = None,
        stdin: str | bytes = "",
        timeout: float | None = None,
    ) -> ProgramResult:
        """Write `files` into the folder, and run the command there. Its children end with it.

        `timeout` replaces `sandbox.time`. Cancelling the call ends the whole sandbox.
        """
        if not (process := self._process):
            raise RuntimeError("A sandbox runs programs only inside its `async with` block.")
        try:
            return await asyncio.wrap_future(
                _threads().submit(process.run, command, files, stdin, timeout)
            )
        except asyncio.CancelledError:
            process.stop()
            raise


@cache
def _threads() -> ThreadPoolExecutor:
    """They bound how many programs run at once, and they last, as a sandbox's parent must."""
    return ThreadPoolExecutor(max(8, len(os.sched_getaffinity(0))), "hpc-rl sandbox")


def _close_if_started(starting: Future[SandboxProcess]) -> None:
    if not (starting.cancelled() or starting.exception()):
        starting.result().close()
