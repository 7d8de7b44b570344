"""`served_model`, as rewards, tools and workflows use it, and the calls that it sends."""

import os
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import Struct

from hpc_rl.errors import ServedModelError, did_you_mean
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.rollout import Sampling

if TYPE_CHECKING:
    from hpc_rl.rollout.protocol.served import ServedConnection

T = TypeVar("T")
Chat = str | Sequence[dict[str, Any]]

# A `_Directory` as JSON. A variable reaches reward processes and a workflow's children too.
_VARIABLE = "HPC_RL_SERVED"


class ChatCall(Struct, tag=True):
    """Answered with the reply's text."""

    messages: Any
    sampling: Sampling
    template_options: dict[str, Any]


class ScoreCall(Struct, tag=True):
    """Answered with a reward model's outputs."""

    messages: Any


class LogprobsCall(Struct, tag=True):
    """Answered with the log-probability of each token from `start` on."""

    tokens: list[int]
    start: int


Call = ChatCall | ScoreCall | LogprobsCall


class NotStarted(ServedModelError):
    """A served model was called where no run has started it, as under `hpc-rl check`."""


class _Directory(Struct):
    run_dir: str
    names: list[str]
    silence_limit: float


class ServedModelClient:
    """One of the models under `serve`. While it is away, a call waits for it to come back.

    A call that it refuses, such as one that is too long for it, raises ServedModelError.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    async def chat(
        self,
        messages: Chat,
        *,
        chat_template_kwargs: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> str:
        """Its reply, after any reasoning. Keywords are those of `sampling`, at temperature 0."""
        try:
            settings = msgspec.convert({"temperature": 0.0} | sampling, Sampling)
        except msgspec.ValidationError as error:
            known = ", ".join(Sampling.__struct_fields__)
            raise ServedModelError(f"chat takes {known}. {error}") from None
        return await self._call(ChatCall(messages, settings, chat_template_kwargs or {}), str)

    async def score(self, messages: Chat) -> float | list[float]:
        """A reward model's logit for a whole chat or a plain text. A list if it has several."""
        outputs = await self._call(ScoreCall(messages), list[float])
        return outputs[0] if len(outputs) == 1 else outputs

    async def logprobs(self, tokens: Sequence[int], start: int = 1) -> list[float]:
        """The log-probability at temperature 1 of each token from position `start` on."""
        return await self._call(LogprobsCall(list(map(int, tokens)), start), list[float])

    async def _call(self, call: Call, answer: type[T]) -> T:
        data = await connection_to(self.name).call(msgspec.msgpack.encode(call))
        return msgspec.msgpack.decode(data, type=answer)


def served_model(name: str) -> ServedModelClient:
    """The model with this name under the job's `serve`. Nothing is looked up until a call."""
    return ServedModelClient(name)


def use_served_models(job: Job) -> None:
    """Let this process, and those that it starts, call the running job's served models."""
    directory = _Directory(job.run_dir, list(job.serve), job.cluster.silence_limit)
    os.environ[_VARIABLE] = msgspec.json.encode(directory).decode()


def connection_to(name: str) -> "ServedConnection":
    if _VARIABLE not in os.environ:
        raise NotStarted(f'The served model "{name}" can only be called from a run\'s replica.')
    return _connection(os.environ[_VARIABLE], name)


@cache
def _connection(encoded: str, name: str) -> "ServedConnection":
    # aiohttp is slow to import, and most reward processes never need it.
    from hpc_rl.rollout.protocol.served import ServedConnection
    from hpc_rl.rundir.layout import RunDir

    directory = msgspec.json.decode(encoded, type=_Directory)
    if name not in directory.names:
        hint = did_you_mean(name, directory.names)
        raise ServedModelError(f'The job has no "{name}" under serve.{hint}')
    return ServedConnection(RunDir(directory.run_dir), name, directory.silence_limit)
