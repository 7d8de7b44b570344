"""A token of a long stream costs the event loop no more than one of a short stream."""

import copy
import dataclasses
import json
import tracemalloc
from contextlib import asynccontextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from hpc_rl.lm.engines.engine import build_engine
from hpc_rl.lm.engines.generation import Recording
from hpc_rl.lm.engines.sglang.client import SGLangClient
from hpc_rl.lm.engines.text_stream import StopFinder, TextStream
from hpc_rl.lm.sample import Sample
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling

KEPT = Recording(kept_sets=True)


class Repeater(SGLangClient):
    """In place of an SGLang server. It streams one token over and over, as SGLang writes events."""

    def __init__(self, token, before_each=lambda: None):
        self._token, self._before_each = token, before_each

    @asynccontextmanager
    async def _response(self, route, body):
        blocks = self._blocks(body["sampling_params"]["max_new_tokens"])
        yield SimpleNamespace(content=SimpleNamespace(iter_any=lambda: blocks))

    async def _blocks(self, length):
        for count in range(1, length + 1):
            self._before_each()
            meta = {
                "finish_reason": {"type": "length"} if count == length else None,
                "completion_tokens": count,
                "output_token_logprobs": [[-1.0, self._token, None]],
                "output_token_sampling_mask": [[self._token, 5, 6]],
                "weight_version": "0",
                "weight_versions": [{"version": "0", "start": 0, "end": count}],
            }
            event = f"data: {json.dumps({'meta_info': meta})}\n\n".encode()
            # Blocks end anywhere.
            yield event[: count % len(event)]
            yield event[count % len(event) :]
        yield b"data: [DONE]\n\n"

    async def call(self, route, body=None):
        return b""


@pytest.fixture(scope="module")
def engine(weights):
    rollout = RolloutSettings(backend="sglang", server_args={"context_length": 10_000})
    return build_engine(weights[0], rollout, "float32")


async def read_stream(engine, sample, sampling, recording):
    async for _ in engine.stream(sample, sampling, 0, recording):
        pass


async def generate(engine, sample, sampling, recording):
    await engine.generate(sample, sampling, 0, recording)


@pytest.mark.parametrize(
    ("how", "token"),
    [(read_stream, "a"), (generate, "a"), (read_stream, "<|im_start|>"), (read_stream, "ä")],
    ids=["stream", "stop", "no text", "never a whole character"],
)
def test_late_tokens_allocate_no_more_than_early_ones(run, engine, how, token):
    """Whatever is copied or decoded again for each token shows as memory that is briefly used."""
    costs = []

    def note_cost():
        now, most = tracemalloc.get_traced_memory()
        costs.append(most - now)
        tracemalloc.reset_peak()

    engine.server = Repeater(
        engine.model.vocabulary.tokenizer.convert_tokens_to_ids(token), note_cost
    )
    sample, sampling = Sample(tokens=[70]), Sampling(stop=["never"], max_new_tokens=8000)
    tracemalloc.start()
    try:
        run(how(engine, sample, sampling, KEPT))
    finally:
        tracemalloc.stop()
    assert (sample.response_length, len(sample.kept_ids)) == (8000, 24_000)
    assert np.median(costs[-1000:]) < 1.2 * np.median(costs[:1000])


@pytest.mark.parametrize("duplicate", [copy.copy, dataclasses.replace])
def test_a_copy_that_is_made_during_a_stream_goes_its_own_way(run, engine, duplicate):
    async def forked(sample):
        async for _ in engine.stream(sample, Sampling(max_new_tokens=4), 0, KEPT):
            if sample.response_length == 2:
                fork = duplicate(sample)
        return fork

    [a], prompt = engine.model.vocabulary.tokenizer.encode("a"), [70]
    engine.server = Repeater(a)
    sample = Sample()
    sample.tokens = prompt
    fork = run(forked(sample))
    engine.server = Repeater(a + 1)
    run(read_stream(engine, fork, Sampling(max_new_tokens=1), KEPT))
    assert (prompt, sample.response, fork.response) == ([70], "aaaa", "aab")
    assert (sample.tokens, fork.tokens) == ([70, a, a, a, a], [70, a, a, a + 1])
    assert sample.kept_ids.tolist() == [a, 5, 6] * 4
    assert fork.kept_ids.tolist() == [a, 5, 6, a, 5, 6, a + 1, 5, 6]


def test_tokens_with_and_without_kept_sets_share_a_sample(run, engine):
    engine.server, sample = Repeater(70), Sample(tokens=[70])
    for recording in (Recording(), KEPT, Recording()):
        run(read_stream(engine, sample, Sampling(max_new_tokens=2), recording))
    assert sample.kept_offsets.tolist() == [0, 0, 0, 3, 6, 6, 6]


def test_a_stop_string_is_found_in_a_token_that_ends_in_half_a_character():
    pieces = [b"</an", b"swer>\xe4\xb8", b"\xad"]
    text = TextStream(lambda tokens: b"".join(pieces[n] for n in tokens).decode(errors="replace"))
    finder = StopFinder(["</answer>"], text)
    assert [finder.add(0), finder.add(1)] == [False, True]
