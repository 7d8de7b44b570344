"""HTTP calls to an SGLang server, including those that make it receive a weight broadcast."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp

from hpc_rl.rollout.actor import ActorBroken
from hpc_rl.weights.broadcast.group_spec import BroadcastFailed, GroupMember


class SGLangError(Exception):
    """An error reply from a server that is still alive."""


class SGLangClient:
    """An HTTP client of one SGLang server, whoever started it."""

    def __init__(self, url: str, key: str | None) -> None:
        self.url = url.rstrip("/")
        self._key = key
        # A connection for each call: the server may close an idle one just as it is reused.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            trust_env=False,
        )

    async def call(self, route: str, body: dict[str, Any] | None = None) -> bytes:
        async with self._response(route, body) as response:
            return await response.read()

    async def events(self, route: str, body: dict[str, Any]) -> AsyncGenerator[bytes, None]:
        """The data of each event of a streamed reply. They may be too long for `readline`."""
        async with self._response(route, body) as response:
            unfinished: list[bytes] = []
            async for block in response.content.iter_any():
                *ends, rest = block.split(b"\n")
                for end in ends:
                    line, unfinished = b"".join([*unfinished, end]), []
                    if (data := line.removeprefix(b"data: ")) == b"[DONE]":
                        return
                    if data:
                        yield data
                unfinished.append(rest)
        raise await self.broken("ended a stream early")

    async def broken(self, what: str) -> ActorBroken:
        return ActorBroken(f"The SGLang server at {self.url} {what}.")

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def _response(
        self, route: str, body: dict[str, Any] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._request("GET" if body is None else "POST", route, json=body) as reply:
                if reply.status != 200:
                    text = self._redacted(await reply.text(errors="replace"))
                    raise SGLangError(f"SGLang answered /{route} with {reply.status}: {text}")
                yield reply
        except aiohttp.ClientError as error:
            raise await self.broken(f"stopped answering ({error})") from None

    def _request(self, method: str, route: str, **options: Any) -> Any:
        url = f"{self.url}/{route}"
        return self._session.request(method, url, allow_redirects=False, **options)

    def _redacted(self, text: str) -> str:
        return text.replace(self._key, "[redacted]") if self._key else text


class BroadcastClient:
    """Drives an SGLang server through a weight broadcast. Its ranks join the group themselves."""

    def __init__(self, server: SGLangClient) -> None:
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
        except SGLangError as error:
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
        except SGLangError as error:
            # Leave first, so that its peers stop waiting for it.
            await self._leave(member)
            with suppress(SGLangError):
                await self._call(member, "end_weight_update", {})
            raise BroadcastFailed(str(error)) from None

    async def _leave(self, member: GroupMember) -> None:
        group, self._group = self._group, None
        if group:
            with suppress(SGLangError):
                await self._call(member, "destroy_weights_update_group", {"group_name": group})

    async def _call(self, member: GroupMember, route: str, body: dict[str, Any]) -> None:
        """The server's own timeout is many minutes. Over gloo, the sender's timeout frees it."""
        try:
            async with asyncio.timeout(2 * member.timeout):
                await self._server.call(route, body)
        except TimeoutError:
            raise await self._server.broken(f"is stuck in /{route}") from None
