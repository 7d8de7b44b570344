"""An SGLang server's end of a broadcast. Its ranks join the group themselves."""

import asyncio
from contextlib import suppress
from typing import Any

from hpc_rl.lm.engines.sglang_connection import Connection, Refused
from hpc_rl.weights.meeting import Interrupted, Seat


class ServerSeat:
    def __init__(self, server: Connection) -> None:
        self._server = server
        self._group: str | None = None

    async def meet(self, seat: Seat) -> None:
        meeting = seat.meeting
        if self._group == meeting.name:
            return
        await self._leave(seat)
        place = {"master_address": seat.host, "master_port": seat.port, "rank_offset": seat.rank}
        group = {"group_name": meeting.name, "world_size": meeting.size, "backend": meeting.backend}
        try:
            await self._call(seat, "init_weights_update_group", place | group)
        except Refused as error:
            raise Interrupted(str(error)) from None
        self._group = meeting.name

    async def receive(self, seat: Seat, version: int) -> None:
        """The server must be paused. After Interrupted it may hold parts of two versions."""
        try:
            await self._call(seat, "begin_weight_update", {})
            for number, entries in enumerate(seat.buckets, 1):
                is_last = number == len(seat.buckets)
                bucket = {
                    "group_name": self._group,
                    "load_format": "flattened_bucket",
                    "names": [entry.name for entry in entries],
                    "dtypes": [entry.dtype for entry in entries],
                    "shapes": [entry.shape for entry in entries],
                    "weight_version": str(version) if is_last else None,
                    "flush_cache": is_last,
                }
                await self._call(seat, "update_weights_from_distributed", bucket)
            await self._call(seat, "end_weight_update", {})
        except Refused as error:
            # First, so that the peers that wait for this member need not.
            await self._leave(seat)
            with suppress(Refused):
                await self._call(seat, "end_weight_update", {})
            raise Interrupted(str(error)) from None

    async def _leave(self, seat: Seat) -> None:
        group, self._group = self._group, None
        if group:
            with suppress(Refused):
                await self._call(seat, "destroy_weights_update_group", {"group_name": group})

    async def _call(self, seat: Seat, route: str, body: dict[str, Any]) -> None:
        """The server's own limit is many minutes. Over gloo, the sender frees it by giving up."""
        try:
            async with asyncio.timeout(2 * seat.timeout):
                await self._server.call(route, body)
        except TimeoutError:
            raise await self._server.broken(f"is stuck in /{route}") from None
