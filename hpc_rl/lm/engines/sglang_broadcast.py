"""An SGLang server's end of a broadcast. Its ranks join the group themselves."""

import asyncio
from contextlib import suppress
from typing import Any

from hpc_rl.lm.engines.sglang_connection import Connection, Refused
from hpc_rl.weights.broadcast.group_spec import BroadcastFailed, GroupMember


class ServerSeat:
    def __init__(self, server: Connection) -> None:
        self._server = server
        self._group: str | None = None

    async def join_group(self, member: GroupMember) -> None:
        group_spec = member.group_spec
        if self._group == group_spec.name:
            return
        await self._leave(member)
        place = {
            "master_address": member.host,
            "master_port": member.port,
            "rank_offset": member.rank,
        }
        group = {
            "group_name": group_spec.name,
            "world_size": group_spec.size,
            "backend": group_spec.backend,
        }
        try:
            await self._call(member, "init_weights_update_group", place | group)
        except Refused as error:
            raise BroadcastFailed(str(error)) from None
        self._group = group_spec.name

    async def receive(self, member: GroupMember, version: int) -> None:
        """The server must be paused. After Interrupted it may hold parts of two versions."""
        try:
            await self._call(member, "begin_weight_update", {})
            for number, entries in enumerate(member.buckets, 1):
                is_last = number == len(member.buckets)
                bucket = {
                    "group_name": self._group,
                    "load_format": "flattened_bucket",
                    "names": [entry.name for entry in entries],
                    "dtypes": [entry.dtype for entry in entries],
                    "shapes": [entry.shape for entry in entries],
                    "weight_version": str(version) if is_last else None,
                    "flush_cache": is_last,
                }
                await self._call(member, "update_weights_from_distributed", bucket)
            await self._call(member, "end_weight_update", {})
        except Refused as error:
            # First, so that the peers that wait for this member need not.
            await self._leave(member)
            with suppress(Refused):
                await self._call(member, "end_weight_update", {})
            raise BroadcastFailed(str(error)) from None

    async def _leave(self, member: GroupMember) -> None:
        group, self._group = self._group, None
        if group:
            with suppress(Refused):
                await self._call(member, "destroy_weights_update_group", {"group_name": group})

    async def _call(self, member: GroupMember, route: str, body: dict[str, Any]) -> None:
        """The server's own limit is many minutes. Over gloo, the sender frees it by giving up."""
        try:
            async with asyncio.timeout(2 * member.timeout):
                await self._server.call(route, body)
        except TimeoutError:
            raise await self._server.broken(f"is stuck in /{route}") from None
