"""Stop a workflow that blocks the event loop, where no cancellation can reach it."""

import asyncio
import signal
from collections.abc import Awaitable
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar

Result = TypeVar("Result")

_interruptible = ContextVar("interruptible", default=False)


class Blocked(Exception):
    """Raised inside a user's call that has blocked the event loop for too long."""


async def interruptible(work: Awaitable[Result]) -> Result:
    """Mark a task, and those that it starts, as safe to raise `Blocked` in."""
    _interruptible.set(True)
    return await work


async def interrupt_blockers(limit: float) -> None:
    """Runs until it is cancelled, in the main thread. It keeps putting off an alarm."""

    def on_alarm(number: int, frame: FrameType | None) -> None:
        if _interruptible.get():
            raise Blocked(
                f"This call held up the whole replica for {limit:g} s. "
                "Await slow work, for example through asyncio.to_thread."
            )

    previous = signal.signal(signal.SIGALRM, on_alarm)
    try:
        while True:
            signal.setitimer(signal.ITIMER_REAL, limit, limit)
            await asyncio.sleep(limit / 8)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
