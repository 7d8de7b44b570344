"""Finding and calling the functions that a job names."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from typing import Any

from hpc_rl.errors import BadInput, did_you_mean
from hpc_rl.spec.imports import load


def resolve_function(
    key: str, name: str, built_in: Mapping[str, Callable[..., Any]]
) -> Callable[..., Any]:
    """A built-in function by its bare name, or the user's by its import string."""
    if name in built_in:
        return built_in[name]
    if built_in and "." not in name and ":" not in name:
        raise BadInput(
            f'{key} "{name}" is not built in.{did_you_mean(name, built_in)} '
            f"Write {' or '.join(built_in)}, or name your own function as file.py:name."
        )
    function = load(name)
    if not callable(function):
        raise BadInput(f'{key} "{name}" is a {type(function).__name__}. Name a function.')
    return function


async def call_off_loop(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a sync or async function without blocking the event loop.

    A sync call gets a thread of its own: in a pool, calls that hang would starve the rest.
    """
    with closing(OwnThread()) as thread:
        return await thread.call(function, *arguments, **keywords)


class OwnThread:
    """One thread for a series of calls, since objects such as SQLite's keep to their thread."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments, **keywords)
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()
        work = partial(_settle, outcome, partial(function, *arguments, **keywords))
        self._calls.put(partial(contextvars.copy_context().run, work))
        if not self._thread.ident:
            self._thread.start()
        result = await asyncio.wrap_future(outcome)
        return await result if inspect.isawaitable(result) else result

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()


def _settle(outcome: Future[Any], call: Callable[[], Any]) -> None:
    try:
        outcome.set_result(call())
    except (SystemExit, StopIteration) as error:  # A future can't carry these.
        outcome.set_exception(RuntimeError(f"The function raised {error!r}."))
    except BaseException as error:
        outcome.set_exception(error)
