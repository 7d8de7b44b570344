"""Calls to an SGLang server, whoever started it."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from hpc_rl.rollout.actor import ActorBroken


class Refused(Exception):
    """The server lives, and answered with an error."""


class Connection:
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
        """The data of a streamed reply. aiohttp's own lines have a limit that these may pass."""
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
                    raise Refused(f"SGLang answered /{route} with {reply.status}: {text}")
                yield reply
        except aiohttp.ClientError as error:
            raise await self.broken(f"stopped answering ({error})") from None

    def _request(self, method: str, route: str, **options: Any) -> Any:
        url = f"{self.url}/{route}"
        return self._session.request(method, url, allow_redirects=False, **options)

    def _redacted(self, text: str) -> str:
        return text.replace(self._key, "[redacted]") if self._key else text
