"""Tells a stalled filesystem and a suspended job from a trainer that hangs."""

import asyncio
import time
from collections.abc import Callable

from hpc_rl.rundir.layout import RunDir

_TICK_SECONDS = 0.25
# A pause counts from this length, or from half of cluster.silence_limit if that is less.
_LONG_SECONDS = 10
# `status` shows a stall for this long.
_SHOWN_SECONDS = 600


class RunGone(Exception):
    """The run's folder has been deleted or moved."""


class StallDetector:
    """Asks the filesystem now and then whether the run is still there, and times the answer."""

    def __init__(
        self, run: RunDir, label: str, silence_limit: float, event: Callable[..., None]
    ) -> None:
        # The last moment at which the trainer was held up through no fault of its own.
        self.excused_at = 0.0
        self._run = run
        self._label = label
        self._long = min(_LONG_SECONDS, silence_limit / 2)
        self._event = event
        self._last: tuple[float, float] | None = None

    @property
    def warning(self) -> str:
        if not self._last or time.monotonic() - self._last[0] > _SHOWN_SECONDS:
            return ""
        seconds = self._last[1]
        return (
            f"The filesystem of {self._run.path} stalled for {seconds:.0f} s, and the run waited."
        )

    async def run(self, interval: float) -> None:
        """Runs until it is cancelled. Raises RunGone."""
        while True:
            asking = asyncio.ensure_future(asyncio.to_thread(self._run.is_gone, self._label))
            waited = 0.0
            while not asking.done():
                waited += await self._wait(asking, _TICK_SECONDS)
                if waited > self._long:
                    self.excused_at = time.monotonic()
            if asking.result():
                raise RunGone(f"{self._run.path} has been deleted or moved.")
            if waited > self._long:
                self._last = time.monotonic(), waited
                self._event("filesystem_stalled", seconds=round(waited))
            await self._wait(asyncio.Future(), interval)

    async def _wait(self, future: "asyncio.Future[bool]", limit: float) -> float:
        """Returns for how long, less any time for which this process did not run."""
        began = time.monotonic()
        await asyncio.wait([future], timeout=limit)
        seconds = time.monotonic() - began
        if seconds - limit <= self._long:
            return seconds
        self.excused_at = time.monotonic()
        self._event("trainer_suspended", seconds=round(seconds))
        return 0
