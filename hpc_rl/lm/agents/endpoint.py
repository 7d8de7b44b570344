"""A replica's server for OpenAI's chat completions. A request's key identifies its rollout."""

import asyncio
import copy
import json
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from aiohttp import web

from hpc_rl.errors import BadInput
from hpc_rl.lm.agents.conversation import Conversation, Listener, TokenSource
from hpc_rl.lm.agents.openai_api import ApiError, ChatRequest, Choice, Completion, read_request
from hpc_rl.lm.sample import Sample, Status

_HOST = "127.0.0.1"
_MAX_REQUEST_BYTES = 64 * 2**20

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
# Gets the index of a choice, and a piece of its text.
ChoiceListener = Callable[[int, str], Awaitable[None]]


class AgentSession:
    """One rollout's use of the endpoint: its key, and the samples that its calls become."""

    def __init__(self, base_url: str, engine: TokenSource, first: Sample) -> None:
        self.base_url = base_url
        self.api_key = secrets.token_hex(32)
        # Whether a call was refused because the budget or the context had run out.
        self.exhausted = False
        # What went wrong on our side. An agent might hide it, so the rollout raises it again.
        self.failure: Exception | None = None
        self._engine = engine
        self._first = copy.deepcopy(first)
        self._conversations: list[Conversation] = []
        self._being_extended: set[Conversation] = set()
        self._turns: set[asyncio.Task[Choice]] = set()

    @property
    def environment(self) -> dict[str, str]:
        """The variables that lead a program's `openai` client here."""
        return {"OPENAI_BASE_URL": self.base_url, "OPENAI_API_KEY": self.api_key}

    @property
    def samples(self) -> list[Sample]:
        """One for each conversation. The last has the latest reply."""
        return [conversation.sample for conversation in self._conversations]

    async def complete(self, request: ChatRequest, listener: ChoiceListener | None) -> list[Choice]:
        """Generate each of the request's choices. Raises ApiError."""
        self._check_template_options(request.template_options)
        turns = [
            asyncio.create_task(self._turn(request, partial(listener, index) if listener else None))
            for index in range(request.choices)
        ]
        self._turns.update(turns)
        try:
            return await asyncio.gather(*turns)
        except (ApiError, ConnectionError):
            raise
        except BadInput as error:
            raise ApiError(str(error)) from None
        except Exception as error:
            self.failure = self.failure or error
            raise ApiError(f"The engine failed: {error}", status=500) from None
        finally:
            for turn in turns:
                turn.cancel()

    async def close(self) -> None:
        for turn in self._turns:
            turn.cancel()
        await asyncio.gather(*self._turns, return_exceptions=True)

    def _check_template_options(self, options: dict[str, Any]) -> None:
        """Only the job's options are allowed, so that a whole conversation is rendered alike."""
        template = self._engine.chat.template
        for name, value in options.items():
            if name in template.source and template.options.get(name) != value:
                raise ApiError(
                    f"{name}={value!r} would change the prompt, and can't be set for one call. "
                    "Set it in the job's data.chat_template_kwargs, or leave it out."
                )

    async def _turn(self, request: ChatRequest, listener: Listener | None) -> Choice:
        """One reply. It works on a copy, so that a call that fails can be made again."""
        earlier = self._continued_by(request)
        conversation = self._prepared(earlier, request)
        sample, start = conversation.sample, len(conversation.sample.tokens)
        limit = self._engine.sampling.max_new_tokens
        if earlier:
            self._being_extended.add(earlier)
        try:
            reply = await conversation.reply(
                request.stop,
                listener,
                request.max_calls,
                max_new_tokens=min(request.max_tokens or limit, limit),
            )
        except (asyncio.CancelledError, ConnectionError):
            # The agent disconnected, but may act on the part that it has received.
            if listener and len(sample.tokens) > start:
                sample.status = Status.TRUNCATED
                sample.messages = [
                    *sample.messages,
                    {"role": "assistant", "content": sample.response},
                ]
                self._keep(conversation, earlier)
            raise
        finally:
            self._being_extended -= {earlier}
        self._keep(conversation, earlier)
        count = len(sample.tokens) - start
        reason = "tool_calls" if "tool_calls" in reply.message else "stop"
        finish = "length" if sample.status == Status.TRUNCATED else reason
        return Choice(reply.message, finish, start, count, min(sample.versions[-count:]))

    def _continued_by(self, request: ChatRequest) -> Conversation | None:
        free = (each for each in self._conversations if each not in self._being_extended)
        fitting = (each for each in free if each.is_prefix_of(request.messages, request.tools))
        return max(fitting, key=lambda each: len(each.sample.messages), default=None)

    def _prepared(self, earlier: Conversation | None, request: ChatRequest) -> Conversation:
        if earlier:
            conversation = earlier.fork()
            fits = conversation.add(*request.messages[len(earlier.sample.messages) :])
        else:
            sample = copy.deepcopy(self._first)
            conversation = Conversation(self._engine, sample, request.messages, request.tools)
            fits = self._engine.room_for(sample) >= 1
        if not fits:
            self.exhausted = True
            raise ApiError(
                "These messages leave no room for a reply, in the model's context or in "
                "rollout.max_rollout_tokens.",
                code="context_length_exceeded",
            )
        return conversation

    def _keep(self, conversation: Conversation, earlier: Conversation | None) -> None:
        others = (each for each in self._conversations if each is not earlier)
        self._conversations = [*others, conversation]


class Endpoint:
    """The HTTP server. It listens from the first session on, so other jobs open no port."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._sessions: dict[str, AgentSession] = {}
        self._starting = asyncio.Lock()
        self._runner: web.AppRunner | None = None
        self._base_url = ""
        _bypass_proxy()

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
    async def _authenticate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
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

    def _session_of(self, request: web.Request) -> AgentSession:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in self._sessions:
            raise ApiError("This key belongs to no running rollout.", 401, "invalid_api_key")
        return self._sessions[key]

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        chat_request = read_request(await request.read())
        session = self._session_of(request)
        if chat_request.stream:
            return await _stream(request, chat_request, session)
        choices = await session.complete(chat_request, listener=None)
        return web.json_response(Completion(chat_request).whole(choices))

    async def _list_models(self, _: web.Request) -> web.StreamResponse:
        model = {"id": self._model_name, "object": "model", "created": 0, "owned_by": "hpc-rl"}
        return web.json_response({"object": "list", "data": [model]})


async def _stream(
    request: web.Request, chat_request: ChatRequest, session: AgentSession
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    completion, sending = Completion(chat_request), asyncio.Lock()

    async def send(event: dict[str, Any]) -> None:
        # The headers wait for the first event, so that a refusal still gets its status.
        async with sending:
            await response.prepare(request)
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

    async def send_text(index: int, text: str) -> None:
        await send(completion.text_chunk(index, text))

    # Only a whole reply tells which of its text is a tool call.
    listener = None if chat_request.tools and chat_request.max_calls != 0 else send_text
    with suppress(ConnectionError):
        try:
            choices = await session.complete(chat_request, listener)
        except ApiError as error:
            if not response.prepared:
                raise
            await send(error.body)
            return response
        for index, choice in enumerate(choices):
            await send(completion.last_chunk(index, choice))
        if chat_request.stream_usage:
            await send(completion.usage_chunk(choices))
        await response.write(b"data: [DONE]\n\n")
    return response


def _bypass_proxy() -> None:
    """Add this host to no_proxy, or an agent's client would call it through the site's proxy."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if listed != "*" and _HOST not in listed.split(","):
        listed = f"{listed},{_HOST}".lstrip(",")
    os.environ.update(no_proxy=listed, NO_PROXY=listed)
