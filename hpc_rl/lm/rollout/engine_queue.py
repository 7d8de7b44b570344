"""How long each task has waited for room in the engine. `rollout.timeout` leaves that out."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from hpc_rl.lm.engines.engine import Engine
from hpc_rl.rollout.actor import ActorBroken

POLL_S = 1.0


@dataclass(eq=False)
class Ticket:
    """A task's place in the engine's queue, and its time there."""

    # The higher one goes first.
    priority: int = 0
    queued_seconds: float = 0.0


class EngineQueue:
    """Engines tell only how many generations wait. Those are taken to be the last in line."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # One entry for each open generation, oldest first.
        self._open: dict[object, Ticket] = {}
        self._watching: asyncio.Task[None] | None = None

    @contextmanager
    def generating(self, ticket: Ticket) -> Iterator[None]:
        self._open[key := object()] = ticket
        self._watching = self._watching or asyncio.create_task(self._watch())
        try:
            yield
        finally:
            del self._open[key]

    def close(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def _watch(self) -> None:
        progress = None
        # The generations themselves report a broken engine.
        with suppress(ActorBroken):
            while self._open:
                await asyncio.sleep(POLL_S)
                backlog = await self._engine.backlog()
                # An engine that hangs excuses nobody.
                if backlog.waiting and backlog.progress != progress:
                    line = sorted(self._open.values(), key=lambda ticket: -ticket.priority)
                    for ticket in set(line[-backlog.waiting :]):
                        ticket.queued_seconds += POLL_S
                progress = backlog.progress
        self._watching = None
