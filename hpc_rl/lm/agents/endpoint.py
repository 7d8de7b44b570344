"""A replica's server for OpenAI's chat completions. A request's key tells its rollout."""

import asyncio
import json
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from aiohttp import web

from hpc_rl.lm.agents.openai_api import ApiError, ChatRequest, Completion, read_request
from hpc_rl.lm.agents.session import Session
from hpc_rl.lm.sample import Sample

if TYPE_CHECKING:
    from hpc_rl.lm.workflow_engine import WorkflowEngine

_HOST = "127.0.0.1"
_MOST_REQUEST_BYTES = 64 * 2**20

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Endpoint:
    """It listens from the first session on, so a job without agents opens no port."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._sessions: dict[str, Session] = {}
        self._starting = asyncio.Lock()
        self._runner: web.AppRunner | None = None
        self._base_url = ""
        _bypass_proxy()

    @asynccontextmanager
    async def session(self, engine: "WorkflowEngine", first: Sample) -> AsyncIterator[Session]:
        """Its key works until the block ends."""
        async with self._starting:
            if not self._base_url:
                await self._start()
        session = Session(self._base_url, engine, first)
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
        app = web.Application(middlewares=[self._admit], client_max_size=_MOST_REQUEST_BYTES)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_get("/v1/models", self._list_models)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )
        await self._runner.setup()
        listener = socket.create_server((_HOST, 0))
        await web.SockSite(self._runner, listener, backlog=socket.SOMAXCONN).start()
        self._base_url = f"http://{_HOST}:{listener.getsockname()[1]}/v1"

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._session_of(request)
            return await handler(request)
        except web.HTTPNotFound:
            error = ApiError(f"There is no {request.path}. Use /v1/chat/completions.", 404)
        except ApiError as refusal:
            error = refusal
        return web.json_response(
            error.body, status=error.status, headers={"x-should-retry": "false"}
        )

    def _session_of(self, request: web.Request) -> Session:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in self._sessions:
            raise ApiError("This key belongs to no running rollout.", 401, "invalid_api_key")
        return self._sessions[key]

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        asked = read_request(await request.read())
        session = self._session_of(request)
        if asked.stream:
            return await _stream(request, asked, session)
        choices = await session.complete(asked, listener=None)
        return web.json_response(Completion(asked).whole(choices))

    async def _list_models(self, _: web.Request) -> web.StreamResponse:
        model = {"id": self._model_name, "object": "model", "created": 0, "owned_by": "hpc-rl"}
        return web.json_response({"object": "list", "data": [model]})


async def _stream(request: web.Request, asked: ChatRequest, session: Session) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    completion, sending = Completion(asked), asyncio.Lock()

    async def send(event: dict[str, Any]) -> None:
        # The headers wait for the first event, so that a refusal still gets its status.
        async with sending:
            await response.prepare(request)
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

    async def send_text(index: int, text: str) -> None:
        await send(completion.text_chunk(index, text))

    # Only a whole reply tells which of its text is a tool call.
    listener = None if asked.tools and asked.most_calls != 0 else send_text
    with suppress(ConnectionError):
        try:
            choices = await session.complete(asked, listener)
        except ApiError as error:
            if not response.prepared:
                raise
            await send(error.body)
            return response
        for index, choice in enumerate(choices):
            await send(completion.last_chunk(index, choice))
        if asked.stream_usage:
            await send(completion.usage_chunk(choices))
        await response.write(b"data: [DONE]\n\n")
    return response


def _bypass_proxy() -> None:
    """An agent's client would send even a call to this host through the site's proxy."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if listed != "*" and _HOST not in listed.split(","):
        listed = f"{listed},{_HOST}".lstrip(",")
    os.environ.update(no_proxy=listed, NO_PROXY=listed)
