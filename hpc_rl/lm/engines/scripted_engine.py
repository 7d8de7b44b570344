"""An engine with no weights, which says what it is told to. `hpc-rl check` runs workflows on it."""

import itertools
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from hpc_rl.lm.engines.engine import Engine
from hpc_rl.lm.engines.model import ServedModel
from hpc_rl.lm.generation import Chunk, Generation, Token

# A workflow may go on until it hears what a script never says.
MAX_REPLIES = 100


class ScriptEnded(Exception):
    """The workflow asked for more than MAX_REPLIES."""


class ScriptedEngine(Engine):
    """Whatever the prompt, it gives the script's replies in turn, and then repeats the last."""

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._replies: Iterator[str] = iter(())

    def script(self, replies: Sequence[str]) -> None:
        repeated = itertools.chain(replies, itertools.repeat(replies[-1]))
        self._replies = itertools.islice(repeated, MAX_REPLIES)

    async def start(self) -> None:
        """There is nothing to load."""

    async def close(self) -> None:
        """There is nothing to free."""

    def _has_no_weights(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A scripted engine has no weights.")

    load = join_group = receive = commit = probe = sleep = set_version = pause = resume = (
        _has_no_weights
    )

    async def _continue(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        reply = next(self._replies, None)
        if reply is None:
            raise ScriptEnded
        vocabulary, finder = self.model.vocabulary, self._stop_finder(generation)
        # A prompt may have opened the reasoning, which a model closes before it answers.
        if style := vocabulary.open_reasoning(generation.tokens):
            reply = f"Let me see.{style.filler}{style.closer}{reply.removeprefix(style.closer)}"
        said = vocabulary.tokenizer.encode(reply, add_special_tokens=False)
        tokens, stopped = [], False
        for token in [*said, *sorted(vocabulary.stop_ids)[:1]][
            : generation.sampling.max_new_tokens
        ]:
            kept = np.array([token], np.int32) if generation.replay.kept_sets else None
            tokens.append(Token(token, 0.0, 0, kept))
            if stopped := finder.add(token):
                break
        shape = (len(generation.tokens) + len(tokens) - 1, *self.model.routing_shape)
        experts = np.zeros(shape, np.int32) if generation.replay.routing else None
        yield Chunk(tokens, experts, at_stop_string=stopped)
