"""One rollout's use of the endpoint: its key, and the samples that its calls become."""

import asyncio
import copy
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from hpc_rl.errors import BadInput
from hpc_rl.lm.agents.conversation import Conversation, Listener
from hpc_rl.lm.agents.openai_api import ApiError, ChatRequest, Choice
from hpc_rl.lm.sample import Sample, Status

if TYPE_CHECKING:
    from hpc_rl.lm.workflow_engine import WorkflowEngine

# Gets the index of a choice, and a piece of its text.
ChoiceListener = Callable[[int, str], Awaitable[None]]


class Session:
    def __init__(self, base_url: str, engine: "WorkflowEngine", first: Sample) -> None:
        self.base_url = base_url
        self.api_key = secrets.token_hex(32)
        # Whether a call was refused for want of tokens.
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
        """Raises ApiError."""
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
        """Only the job's hold, so that all of a conversation is rendered alike."""
        template = self._engine.chat.template
        for name, value in options.items():
            if name in template.source and template.options.get(name) != value:
                raise ApiError(
                    f"{name}={value!r} would change the prompt, and can't be set for one call. "
                    "Set it in the job's data.chat_template_kwargs, or leave it out."
                )

    async def _turn(self, request: ChatRequest, listener: Listener | None) -> Choice:
        """It works on a copy, so that a call which comes to nothing can be made again."""
        earlier = self._continued_by(request)
        conversation = self._prepared(earlier, request)
        sample, start = conversation.sample, len(conversation.sample.tokens)
        most = self._engine.sampling.max_new_tokens
        if earlier:
            self._being_extended.add(earlier)
        try:
            reply = await conversation.reply(
                request.stop,
                listener,
                request.most_calls,
                max_new_tokens=min(request.max_tokens or most, most),
            )
        except (asyncio.CancelledError, ConnectionError):
            # The agent hung up, and may act on the part that it has heard.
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
        fitting = (each for each in free if each.leads_to(request.messages, request.tools))
        return max(fitting, key=lambda each: len(each.sample.messages), default=None)

    def _prepared(self, earlier: Conversation | None, request: ChatRequest) -> Conversation:
        if earlier:
            conversation = earlier.fork()
            fits = conversation.add(*request.messages[len(earlier.sample.messages) :])
        else:
            sample = copy.deepcopy(self._first)
            conversation = self._engine.conversation(sample, request.messages, request.tools)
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
