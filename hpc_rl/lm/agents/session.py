"""One rollout's use of the endpoint: how the requests of an agent become its samples."""

import asyncio
import copy
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.lm.agents.apis.request import ApiError, ChatRequest, Choice
from hpc_rl.lm.agents.conversation import Conversation, Listener, TokenSource
from hpc_rl.lm.model.chat_template import Message
from hpc_rl.lm.sample import NO_VERSION, Sample, Status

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
        # For /v1/responses: by a response's id, the chat that it ends.
        self.responses: dict[str, list[Message]] = {}
        self._engine = engine
        self._first = copy.deepcopy(first)
        self._conversations: list[Conversation] = []
        self._being_extended: set[Conversation] = set()
        self._turns: set[asyncio.Task[Choice]] = set()

    @property
    def environment(self) -> dict[str, str]:
        """The variables that lead a program's `openai` or `anthropic` client here."""
        return {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": self.api_key,
        }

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
                request.required_tools,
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
        version = min(set(sample.versions[-count:]) - {NO_VERSION}, default=NO_VERSION)
        return Choice(reply.message, finish, start, count, version, conversation.stop_string)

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
