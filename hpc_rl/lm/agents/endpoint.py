"""A replica's server for agents' clients. A request's key identifies its rollout."""

import asyncio
import json
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web

from hpc_rl.lm.agents.apis.chat_completions import ChatExchange
from hpc_rl.lm.agents.apis.messages import MessagesExchange
from hpc_rl.lm.agents.apis.request import ApiError, Exchange, Json
from hpc_rl.lm.agents.apis.responses import ResponsesExchange
from hpc_rl.lm.agents.conversation import TokenSource
from hpc_rl.lm.agents.session import AgentSession
from hpc_rl.lm.sample import Sample

_HOST = "127.0.0.1"
_MAX_REQUEST_BYTES = 64 * 2**20

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_APIS: dict[str, Callable[[bytes, AgentSession], Exchange]] = {
    "/v1/chat/completions": lambda data, _: ChatExchange(data),
    "/v1/responses": lambda data, session: ResponsesExchange(data, session.responses),
    "/v1/messages": lambda data, _: MessagesExchange(data),
}


class Endpoint:
    """The HTTP server. It listens from the first session on, so other jobs open no port."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._sessions: dict[str, AgentSession] = {}
        self._starting = asyncio.Lock()
        self._runner: web.AppRunner | None = None
        self._base_url = ""
        _bypass_proxy()
        # OpenAI's Agents SDK would upload each rollout's trace, with any key that it finds.
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")

    @asynccontextmanager
    async def session(self, engine: TokenSource, first: Sample) -> AsyncIterator[AgentSession]:
        """A session whose key works until the block ends."""
        async with self._starting:
            if not self._base_url:
                await self._start()
        session = AgentSession(self._base_url, engine, first)
        self._sessions[session.api_key] = session
        try:
            yield session
        except Exception:
            if not session.failure:
                raise
        finally:
            del self._sessions[session.api_key]
            await session.close()
        if session.failure:
            raise session.failure

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()
            self._runner = None

    async def _start(self) -> None:
        app = web.Application(middlewares=[self._authenticate], client_max_size=_MAX_REQUEST_BYTES)
        for path in _APIS:
            app.router.add_post(path, partial(self._complete, path))
        # Anthropic's client adds /v1 to the base URL that it is given.
        app.router.add_post("/v1/v1/messages", partial(self._complete, "/v1/messages"))
        app.router.add_get("/v1/models", self._list_models)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )
        await self._runner.setup()
        listener = socket.create_server((_HOST, 0))
        await web.SockSite(self._runner, listener, backlog=socket.SOMAXCONN).start()
        self._base_url = f"http://{_HOST}:{listener.getsockname()[1]}/v1"

    @web.middleware
    async def _authenticate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._session_of(request)
            return await handler(request)
        except web.HTTPNotFound:
            error = ApiError(f"There is no {request.path}. Use {' or '.join(_APIS)}.", 404)
        except ApiError as refusal:
            error = refusal
        return web.json_response(
            error.body, status=error.status, headers={"x-should-retry": "false"}
        )

    def _session_of(self, request: web.Request) -> AgentSession:
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        key = request.headers.get("X-Api-Key") or bearer
        if key not in self._sessions:
            raise ApiError("This key belongs to no running rollout.", 401, "invalid_api_key")
        return self._sessions[key]

    async def _complete(self, api: str, request: web.Request) -> web.StreamResponse:
        data, session = await request.read(), self._session_of(request)
        exchange = _APIS[api](data, session)
        if exchange.request.stream:
            return await _stream(request, exchange, session)
        return web.json_response(exchange.whole(await session.complete(exchange.request, None)))

    async def _list_models(self, _: web.Request) -> web.StreamResponse:
        model = {"id": self._model_name, "object": "model", "created": 0, "owned_by": "hpc-rl"}
        return web.json_response({"object": "list", "data": [model]})


async def _stream(
    request: web.Request, exchange: Exchange, session: AgentSession
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    asked, sending = exchange.request, asyncio.Lock()

    async def send(*events: Json | str) -> None:
        # The headers wait for the first event, so that a refusal still gets its status.
        async with sending:
            await response.prepare(request)
            await response.write("".join(map(_event_text, events)).encode())

    async def send_text(index: int, text: str) -> None:
        await send(*exchange.text_events(index, text))

    # Only a whole reply tells which of its text is a tool call.
    listener = None if asked.tools and asked.max_calls != 0 else send_text
    with suppress(ConnectionError):
        try:
            await send(*exchange.last_events(await session.complete(asked, listener)))
        except ApiError as error:
            if not response.prepared:
                raise
            await send(error.body)
    return response


def _event_text(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def _bypass_proxy() -> None:
    """Add this host to no_proxy, or an agent's client would call it through the site's proxy."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if listed != "*" and _HOST not in listed.split(","):
        listed = f"{listed},{_HOST}".lstrip(",")
    os.environ.update(no_proxy=listed, NO_PROXY=listed)
