"""What every engine promises. One SGLang server, with TP 2, serves the whole module."""

import asyncio
import json
import select
import shlex
import signal
import socket
import string
import sys
from contextlib import ExitStack, closing, redirect_stderr, suppress
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from hpc_rl.errors import RunError
from hpc_rl.lm.engines.engine import EnginePlacement, build_engine
from hpc_rl.lm.engines.generation import Recording, SampledTokens
from hpc_rl.lm.engines.sglang.client import SGLangError
from hpc_rl.lm.engines.torch.network import read_weights
from hpc_rl.lm.model.probe import distance, score_probe
from hpc_rl.lm.rollout.actor import LanguageActor
from hpc_rl.lm.sample import Sample
from hpc_rl.rollout.actor import ActorBroken
from hpc_rl.rundir.journal.records import LogprobProbe, Weights
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from hpc_rl.weights.broadcast.group_spec import BroadcastFailed, GroupSpec
from tests.lm.engines.models import (
    CONFIG_EOS,
    TOKENIZER_EOS,
    assert_sampled_from,
    assert_sampled_from_nucleus,
    reference_distributions,
    reference_logprobs,
    save_reciter,
)
from tests.lm.tiny_moe import save_tiny_moe
from tests.lm.waiting import is_gone, until
from tests.weights.test_broadcast import export_of, station_for

# On a busy machine the server takes minutes to start.
pytestmark = pytest.mark.timeout(900)

PROMPT = [1, 70, 71, 72, 73, 74]
CONTEXT = 1024
NUCLEUS = Sampling(temperature=0.7, top_p=0.8, max_new_tokens=80)
KEPT = Recording(kept_sets=True)
# One token a byte, but for the special one. "F" is CONFIG_EOS.
RECITAL = f"01<|im_start|>é{string.ascii_letters}{string.punctuation}23456789".replace("F", "")


@pytest.fixture(scope="module")
def torch_engine(run, weights):
    engine = build_engine(weights[0], RolloutSettings(), "float32")
    run(engine.start())
    yield engine
    run(engine.close())


@pytest.fixture(scope="module")
def sglang_host(sglang_python, tmp_path_factory):
    """A host with a proxy set for the whole site, and a stranger who takes ports."""
    folder = tmp_path_factory.mktemp("host")
    python, starts = folder / "python", folder / "starts"
    script = Path(__file__).with_name("crowded_host.py")
    # -P, or the test folder torch/ beside the script would hide the library.
    command = [sys.executable, "-P", script, starts, sglang_python]
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    python.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as proxy, pytest.MonkeyPatch.context() as patch:
        for name in ["http_proxy", "HTTP_PROXY", "all_proxy"]:
            patch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ["no_proxy", "NO_PROXY"]:
            patch.delenv(name, raising=False)
        yield SimpleNamespace(python=python, starts=starts, proxy=proxy, log=folder / "log")


@pytest.fixture(scope="module")
def sglang_engine(run, weights, sglang_host):
    rollout = RolloutSettings(
        backend="sglang:d1t2", python=str(sglang_host.python), server_args={"random_seed": 7}
    )
    engine = build_engine(weights[0], rollout, "float32")
    try:
        with sglang_host.log.open("w") as log, redirect_stderr(log):
            run(engine.start())
        yield engine
    finally:
        run(engine.close())


@pytest.fixture(params=["torch", pytest.param("sglang", marks=pytest.mark.sglang)])
def engine(request, run, weights):
    engine = request.getfixturevalue(f"{request.param}_engine")
    run(engine.load(weights[0], 0))
    return engine


@pytest.fixture(scope="module")
def reciters(tiny_llama, tmp_path_factory):
    """Folders by version."""
    return [
        save_reciter(tiny_llama, tmp_path_factory.mktemp("reciter"), RECITAL, certainty)
        for certainty in (0.5, 0.7)
    ]


@pytest.fixture
def cue(run, engine, reciters):
    """A sample to which the engine's greedy response is the RECITAL."""
    run(engine.load(reciters[0], 0))
    return Sample(tokens=engine.model.vocabulary.tokenizer.encode("89"))


async def generate(engine, prompts=(PROMPT,), **sampling):
    return await asyncio.gather(
        *(
            engine.generate(Sample(tokens=list(prompt)), Sampling(**sampling), seed)
            for seed, prompt in enumerate(prompts)
        )
    )


async def tokens_in_flight(engine):
    if hasattr(engine, "server"):
        loads = json.loads(await engine.server.call("v1/loads"))["loads"]
        return sum(load["num_used_tokens"] for load in loads if load["num_running_reqs"])
    running = engine._decoder._running.copy().values()
    return sum(len(request.tokens) for requests in running for request in requests)


async def holds_more_than(engine, tokens):
    return await tokens_in_flight(engine) > tokens


async def is_idle(engine):
    held = await tokens_in_flight(engine)
    assert held < 900
    return not held


async def start_long_generation(engine, max_new_tokens):
    task = asyncio.create_task(generate(engine, max_new_tokens=max_new_tokens))
    await until(lambda: holds_more_than(engine, len(PROMPT) + 1))
    return task


def test_logprobs_are_after_temperature_and_before_top_p(run, engine, weights):
    prompts = [PROMPT, PROMPT, PROMPT[:2], PROMPT * 5]
    samples = run(generate(engine, prompts, temperature=0.7, top_p=0.6, max_new_tokens=12))
    for prompt, sample in zip(prompts, samples, strict=True):
        assert sample.prompt_tokens == prompt
        assert (sample.loss_mask, sample.versions) == ([1] * 12, [0] * 12)
        assert sample.status == "truncated"
        assert_sampled_from(weights, sample, temperature=0.7)
        probabilities = reference_distributions(weights[0], sample, 0.7).exp()
        for row, token in zip(probabilities, sample.response_tokens, strict=True):
            assert row[row > row[token]].sum() < 0.6 + 1e-4


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"temperature": 0.5, "top_k": 1}])
def test_a_greedy_token_is_the_likeliest_and_is_reported_at_temperature_one(
    run, engine, weights, greedy
):
    [sample] = run(generate(engine, **greedy, max_new_tokens=8))
    assert sample.temperatures == [1] * 8
    assert sample.response_tokens == reference_distributions(weights[0], sample).argmax(1).tolist()
    assert_sampled_from(weights, sample)


def test_the_models_own_sampling_defaults_are_ignored(run, engine):
    samples = run(generate(engine, [PROMPT] * 16, max_new_tokens=1))
    assert len({sample.tokens[-1] for sample in samples}) > 2


@pytest.mark.parametrize("stop", [TOKENIZER_EOS, CONFIG_EOS])
@pytest.mark.parametrize("budget", [1, 5])
def test_a_stop_token_is_trained_on_but_not_shown(run, engine, weights, stop, budget):
    run(engine.load(weights[stop], stop))
    [sample] = run(generate(engine, max_new_tokens=budget))
    assert (sample.response_tokens, sample.response, sample.status) == ([stop], "", "completed")


def test_a_second_turn_goes_on_from_the_very_tokens(run, engine, weights):
    [sample] = run(generate(engine, max_new_tokens=3))
    first_turn = sample.tokens
    run(engine.load(weights[1], 1))
    run(engine.generate(sample, Sampling(max_new_tokens=2)))
    assert sample.tokens[:-2] == first_turn
    assert sample.versions == [0, 0, 0, 1, 1]
    assert sample.response == engine.model.vocabulary.tokenizer.decode(sample.tokens[-5:], True)
    assert_sampled_from(weights, sample)


def test_a_generation_goes_on_from_saved_tokens_under_newer_weights(run, engine, weights):
    sampling = replace(NUCLEUS, max_new_tokens=200)

    def begin(so_far):
        return engine.generate(Sample(tokens=list(PROMPT)), sampling, 0, KEPT, so_far=so_far)

    async def interrupted():
        generating = asyncio.create_task(begin(so_far := SampledTokens()))
        await until(lambda: len(so_far) > 0)
        generating.cancel()
        return so_far.saved()

    saved = run(interrupted())
    old = [token.id for token in SampledTokens(saved).tokens()]
    run(engine.load(weights[1], 1))
    sample = run(begin(SampledTokens(saved)))
    assert sample.response_tokens[: len(old)] == old and len(old) < 200
    assert sample.versions == [0] * len(old) + [1] * (200 - len(old))
    assert_sampled_from_nucleus(weights, sample, sampling)


def test_a_stop_string_may_begin_in_the_saved_tokens(run, engine, cue):
    so_far = SampledTokens()
    start = Sampling(temperature=0, max_new_tokens=7)
    text = run(engine.generate(Sample(tokens=list(cue.tokens)), start, so_far=so_far)).response
    assert text.endswith("ab")
    run(engine.generate(cue, Sampling(temperature=0, stop=("abc",)), so_far=so_far))
    assert (cue.response_length, cue.status) == (8, "completed")


def test_no_cached_prefix_survives_an_update(run, engine, weights):
    run(generate(engine, [PROMPT * 10], max_new_tokens=2))
    run(engine.load(weights[1], 1))
    [sample] = run(generate(engine, [PROMPT * 10], max_new_tokens=4))
    assert sample.versions == [1] * 4
    assert_sampled_from(weights, sample)


def test_a_running_generation_goes_on_with_the_new_weights(run, engine, weights):
    async def interrupted():
        generating = await start_long_generation(engine, 200)
        await engine.load(weights[1], 1)
        return await generating

    [sample] = run(interrupted())
    assert sample.response_length == 200
    assert sample.versions == sorted(sample.versions)
    assert set(sample.versions) == {0, 1}
    assert_sampled_from(weights, sample)


async def broadcast(engine, folder, scratch, name, buckets=None):
    """Returns the checksum of what was sent. The sender goes away after so many buckets."""
    with station_for(export_of(read_weights(folder)), scratch) as station:
        group_spec = GroupSpec(name, "gloo", 3 if hasattr(engine, "server") else 2)
        member = station.member(group_spec)
        station.sender.set_buckets(station.buckets[:buckets], keep_copies=False)

        def send():
            seal = station.send(group_spec)
            if buckets:
                station.sender.close()
            return seal

        sending = asyncio.create_task(asyncio.to_thread(send))
        await engine.join_group(member)
        await engine.receive(member, 1)
        return await sending


def test_a_running_generation_outlives_a_broken_broadcast_and_goes_on_with_the_next(
    run, engine, weights, tmp_path
):
    async def interrupted():
        generating = await start_long_generation(engine, 200)
        await engine.pause()
        with pytest.raises(BroadcastFailed):
            await broadcast(engine, weights[CONFIG_EOS], tmp_path, "broken", buckets=2)
        await engine.commit(1, await broadcast(engine, weights[1], tmp_path, "whole"))
        await engine.resume()
        return await generating

    [sample] = run(interrupted())
    assert set(sample.versions) == {0, 1}
    assert_sampled_from(weights, sample)


def test_the_probe_is_what_transformers_gives_and_tells_versions_apart(run, engine, weights):
    old, new = (score_probe(AutoModelForCausalLM.from_pretrained(weights[n])) for n in (0, 1))
    assert run(engine.probe()) == pytest.approx(old, abs=1e-4)
    run(engine.load(weights[1], 1))
    assert run(engine.probe()) == pytest.approx(new, abs=1e-4)
    assert distance(old, new) > 0.1


def test_a_paused_engine_answers_the_probe_and_stays_paused(run, engine, weights):
    async def probed_while_paused():
        await engine.pause()
        try:
            await engine.load(weights[1], 1)
            found = await asyncio.wait_for(engine.probe(), 60)
            new = asyncio.create_task(generate(engine, max_new_tokens=1))
            done, _ = await asyncio.wait([new], timeout=1)
        finally:
            await engine.resume()
        await new
        return found, done

    found, done_early = run(probed_while_paused())
    expected = score_probe(AutoModelForCausalLM.from_pretrained(weights[1]))
    assert found == pytest.approx(expected, abs=1e-4)
    assert not done_early


def test_a_tensor_under_an_unknown_name_is_never_passed_over(run, engine, weights, tmp_path):
    """The torch engine refuses it. SGLang reports success, and only the probe tells."""
    network = AutoModelForCausalLM.from_pretrained(weights[1])
    tensors = {k.replace("1.mlp.up_proj", "1.mlp.lift"): v for k, v in network.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    network.config.save_pretrained(tmp_path)
    published = Weights(1, "", "", probe=LogprobProbe(score_probe(network), "float32"))
    actor = SimpleNamespace(engine=engine, _job=Job(name="j", run_dir=""))
    with pytest.raises((RunError, ActorBroken), match=r"lack tensor|names it doesn't know"):
        run(engine.load(tmp_path, 1))
        run(LanguageActor.verify(actor, published))
    run(engine.load(weights[1], 1))
    run(LanguageActor.verify(actor, published))


def test_an_adapter_that_sglang_cannot_serve_is_merged(run, engine, weights, tmp_path):
    config = LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(weights[0]), config)
    adapted.save_pretrained(tmp_path / "adapter")
    before = run(engine.probe())
    run(engine.load_adapter(tmp_path, 1))
    assert run(engine.probe()) == pytest.approx(score_probe(adapted), abs=1e-4)
    assert distance(before, score_probe(adapted)) > 0.01


def test_an_engine_that_has_slept_serves_the_next_weights(run, engine, weights):
    run(engine.sleep()), run(engine.sleep())
    for _ in range(2):
        run(engine.load(weights[1], 1))
    assert_sampled_from(weights, run(generate(engine, max_new_tokens=3))[0])


def test_set_version_relabels_later_tokens_and_keeps_the_weights(run, engine, weights):
    async def relabelled():
        generating = await start_long_generation(engine, 60)
        await engine.set_version(10)
        return await generating

    [sample] = run(relabelled())
    assert sample.versions == sorted(sample.versions)
    assert set(sample.versions) == {0, 10}
    assert_sampled_from({0: weights[0], 10: weights[0]}, sample)


def test_running_and_new_generations_wait_out_a_pause_even_across_an_update(run, engine, weights):
    async def paused():
        running = await start_long_generation(engine, 60)
        await engine.pause()
        new = asyncio.create_task(generate(engine, max_new_tokens=1))
        await engine.load(weights[1], 1)
        done, _ = await asyncio.wait([running, new], timeout=1)
        await engine.resume()
        return done, await running + await new

    done_early, (running, new) = run(paused())
    assert not done_early
    assert (set(running.versions), new.versions) == ({0, 1}, [1])
    assert_sampled_from(weights, running)


def test_kept_tokens_are_recorded_across_turns_and_an_update(run, engine, weights):
    async def two_turns():
        sample = Sample(tokens=PROMPT)
        await engine.generate(sample, replace(NUCLEUS, max_new_tokens=3), 0, KEPT)
        sample.append_response_tokens([80, 81], trainable=False)
        generating = asyncio.create_task(engine.generate(sample, NUCLEUS, 1, KEPT))
        await until(lambda: holds_more_than(engine, len(sample.tokens) + 1))
        await engine.load(weights[1], 1)
        return await generating

    sample = run(two_turns())
    assert set(sample.versions[5:]) == {0, 1}
    assert_sampled_from_nucleus(weights, sample, NUCLEUS)


def test_top_k_top_p_and_min_p_all_look_at_the_same_probabilities(run, engine, weights):
    """They run together, so no request's limits reach another."""
    asked = [
        {"top_k": 5},
        {"min_p": 0.3},
        {"top_k": 20, "top_p": 0.3},
        {"top_k": 12, "top_p": 0.4, "min_p": 0.2},
        {"top_k": 2000, "min_p": 0.1},
    ]
    samplings = [Sampling(temperature=0.7, max_new_tokens=10, **limits) for limits in asked]

    async def together():
        return await asyncio.gather(
            *(engine.generate(Sample(tokens=PROMPT), each, 0, KEPT) for each in samplings)
        )

    for sampling, sample in zip(samplings, run(together()), strict=True):
        rows = reference_distributions(weights[0], sample, 0.7).exp()
        for at, (row, token) in enumerate(zip(rows, sample.response_tokens, strict=True)):
            expected = [
                n
                for n, chance in enumerate(row)
                if (row > chance).sum() < (sampling.top_k or len(row))
                and row[row > chance].sum() <= sampling.top_p
                and chance >= sampling.min_p * row.max()
            ]
            kept = sample.kept_ids[sample.kept_offsets[at] : sample.kept_offsets[at + 1]]
            assert sorted(kept.tolist()) == expected
            assert abs(sample.logprobs[at] - (row[token] / row[kept].sum()).log()) < 2e-4


def test_limits_hold_when_kept_tokens_are_not_recorded(run, engine, weights):
    [few] = run(generate(engine, top_k=2, max_new_tokens=10))
    [likely] = run(generate(engine, min_p=0.7, max_new_tokens=10))
    for row, token in zip(
        reference_distributions(weights[0], few), few.response_tokens, strict=True
    ):
        assert token in row.topk(2).indices
    best = reference_distributions(weights[0], likely).max(1).values
    assert (best.new_tensor(likely.logprobs) - best).exp().min() > 0.7 - 1e-3
    assert_sampled_from(weights, few)


async def read_stream(engine, sample, sampling):
    text = "".join([piece async for piece in engine.stream(sample, sampling)])
    assert text == sample.response


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("stop", "response", "length"),
    [
        (["0"], "0", 1),
        (["xyz", "ijk", "k"], "01éabcdefghijk", 16),
        (["<|im_start|>"], "01<|im_start|>", 3),
        # It spans a special token that the text doesn't show, and a character of two tokens.
        (["1é"], "01é", 5),
        # Its beginning is in the prompt.
        (["90", "b"], "01éab", 7),
        # It ends with the last token that the budget allows.
        (["no"], "01éabcdefghijklmno", 20),
    ],
)
def test_generation_ends_with_the_token_that_completes_a_stop_string(
    run, engine, reciters, cue, streams, stop, response, length
):
    sampling = Sampling(temperature=0, stop=stop, max_new_tokens=20)
    run(read_stream(engine, cue, sampling) if streams else engine.generate(cue, sampling))
    assert (cue.response, cue.status, cue.loss_mask) == (response, "completed", [1] * length)
    assert_sampled_from(reciters, cue)


def test_only_its_own_text_stops_a_call_and_earlier_stop_strings_stay(run, engine, cue):
    greedy = Sampling(temperature=0, max_new_tokens=4)
    run(engine.generate(cue, replace(greedy, stop=["<|im_start|>"])))
    run(engine.generate(cue, replace(greedy, stop=["01", ">é"])))
    assert (cue.response, cue.status) == ("01<|im_start|>éab", "truncated")


def test_an_end_of_sequence_token_stays_hidden_even_as_a_stop_string(run, engine, weights):
    run(engine.load(weights[TOKENIZER_EOS], TOKENIZER_EOS))
    [sample] = run(generate(engine, stop=["<|im_end|>"]))
    assert (sample.response_length, sample.response, sample.status) == (1, "", "completed")


def test_a_stop_string_may_span_an_update_and_frees_the_request(run, engine, reciters, cue):
    async def interrupted():
        sampling = Sampling(temperature=0, stop=[RECITAL], max_new_tokens=1000)
        generating = asyncio.create_task(engine.generate(cue, sampling))
        await until(lambda: holds_more_than(engine, len(cue.tokens) + 1))
        await engine.pause()
        await engine.load(reciters[1], 1)
        await engine.resume()
        await generating
        await until(lambda: is_idle(engine))

    run(interrupted())
    assert (cue.response, cue.status, set(cue.versions)) == (RECITAL, "completed", {0, 1})
    assert_sampled_from(reciters, cue)


def test_a_greedy_token_is_its_own_kept_set(run, engine):
    greedy = Sampling(temperature=0, max_new_tokens=3)
    sample = run(engine.generate(Sample(tokens=PROMPT), greedy, 0, KEPT))
    assert sample.kept_ids.tolist() == sample.response_tokens
    assert sample.logprobs == pytest.approx([0] * 3, abs=1e-5)


def test_a_stream_yields_the_response_as_it_grows_and_follows_an_update(run, engine, weights):
    async def streamed(sample):
        pieces = []
        async for piece in engine.stream(sample, NUCLEUS, 0, KEPT):
            if not pieces:
                assert (sample.status, sample.response) == ("pending", piece)
                await engine.load(weights[1], 1)
            pieces.append(piece)
        return pieces

    pieces = run(streamed(sample := Sample(tokens=PROMPT)))
    assert len(pieces) > 10
    assert "".join(pieces) == engine.model.vocabulary.tokenizer.decode(sample.response_tokens, True)
    assert (sample.status, sample.response) == ("truncated", "".join(pieces))
    assert (sample.response_length, set(sample.versions)) == (NUCLEUS.max_new_tokens, {0, 1})
    assert_sampled_from_nucleus(weights, sample, NUCLEUS)


def test_leaving_a_stream_keeps_what_was_yielded_and_frees_the_request(run, engine, weights):
    async def left(sample):
        async for _ in engine.stream(sample, Sampling(max_new_tokens=1000)):
            if len(sample.response) >= 5:
                break
        await until(lambda: is_idle(engine))

    run(left(sample := Sample(tokens=PROMPT)))
    assert sample.response == engine.model.vocabulary.tokenizer.decode(sample.response_tokens, True)
    assert sample.response_length < 30
    assert_sampled_from(weights, sample)


def test_the_old_weights_serve_on_if_the_new_folder_has_gone(run, engine, weights, tmp_path):
    with pytest.raises(FileNotFoundError):
        run(engine.load(tmp_path / "gone", 1))
    [sample] = run(generate(engine, max_new_tokens=2))
    assert sample.versions == [0, 0]
    assert_sampled_from(weights, sample)


def test_cancelling_frees_the_request(run, engine):
    async def cancelled():
        generating = await start_long_generation(engine, 1000)
        generating.cancel()
        with suppress(asyncio.CancelledError):
            await generating
        await until(lambda: is_idle(engine))

    run(cancelled())


def test_the_context_shortens_the_response_and_never_the_prompt(run, engine):
    prompts = [[70] * (CONTEXT - 10), [71] * (CONTEXT - 7)]
    samples = run(generate(engine, prompts, max_new_tokens=500))
    assert [sample.prompt_tokens for sample in samples] == prompts
    assert [sample.response_length for sample in samples] == [4, 1]
    full = run(engine.generate(samples[0], Sampling()))
    assert (full.response_length, full.status) == (4, "truncated")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([70] * (CONTEXT - 6), "leaves no room"), ([], "is empty"), ([70, 10**6], "ids must be")],
)
def test_an_impossible_prompt_is_refused(run, engine, prompt, message):
    with pytest.raises(ValueError, match=message):
        run(generate(engine, [prompt]))


def test_given_tokens_are_scored_as_transformers_scores_them(run, engine, weights):
    # Longer than the torch engine's chunk.
    sample = Sample(tokens=[70 + n % 50 for n in range(600)], response_length=597)
    found = run(engine.logprobs(sample.tokens, 3))
    assert found == pytest.approx(reference_logprobs(weights[0], sample), abs=2e-3)
    with pytest.raises(ValueError, match="too many for the model's context"):
        run(engine.logprobs([70] * CONTEXT, 1))


@pytest.mark.sglang
class TestSGLangServer:
    """In this order, and last: the final test kills the shared server."""

    @pytest.fixture
    def processes(self, run, sglang_engine, weights):
        run(sglang_engine.load(weights[0], 0))
        first = psutil.Process(sglang_engine.server._process.pid)
        return [first, *first.children(recursive=True)]

    def test_a_stop_string_that_is_read_during_an_update_ends_the_generation(
        self, run, sglang_engine, reciters
    ):
        engine, sampling = sglang_engine, Sampling(temperature=0, stop=["ab"], max_new_tokens=900)

        async def read_late(sample):
            await engine.load(reciters[0], 0)
            async for piece in engine.stream(sample, sampling):
                if piece == "0":
                    await until(lambda: holds_more_than(engine, 15))
                    await engine.pause()
                    await engine.load(reciters[1], 1)
            await engine.resume()

        run(read_late(sample := Sample(tokens=engine.model.vocabulary.tokenizer.encode("9"))))
        assert (sample.response, sample.status, sample.versions) == ("01éab", "completed", [0] * 7)

    def test_a_draw_that_it_aborts_is_repeated_alone(
        self, run, sglang_engine, weights, monkeypatch
    ):
        """Only a GPU's kernels disagree about the kept tokens, so its answer is made up here."""
        call = sglang_engine.server.call
        aborts = [
            "The sampling backend selected a token outside its captured sampling support."
        ] * 2

        async def aborting(route, body=None):
            if route == "generate" and aborts:
                raise SGLangError(aborts.pop())
            return await call(route, body)

        run(sglang_engine.load(weights[0], 0))
        monkeypatch.setattr(sglang_engine.server, "call", aborting)
        [sample] = run(generate(sglang_engine, max_new_tokens=3))
        assert not aborts and sample.response_length == 3

    def test_it_took_other_ports_when_a_stranger_was_first(self, sglang_engine, sglang_host):
        assert sglang_host.starts.read_text() == "..."

    def test_nothing_went_through_the_proxy(self, processes, sglang_host):
        assert select.select([sglang_host.proxy], [], [], 0)[0] == []

    def test_the_jobs_options_reach_it(self, run, sglang_engine):
        info = json.loads(run(sglang_engine.server.call("server_info")))
        assert (info["tp_size"], info["random_seed"], info["host"]) == (2, 7, "127.0.0.1")

    def test_the_jobs_options_are_on_no_command_line(self, processes):
        assert processes and not any("--random-seed" in each.cmdline() for each in processes)

    def test_it_needs_a_key_that_is_shown_nowhere(self, sglang_engine, sglang_host, processes):
        with socket.create_connection(("127.0.0.1", sglang_engine.server._port)) as connection:
            connection.sendall(b"GET /server_info HTTP/1.0\r\n\r\n")
            assert b" 401 " in connection.recv(100)
        log = sglang_host.log.read_text()
        assert "[redacted]" in log
        shown = [log, *(str((each.cmdline(), each.environ())) for each in processes)]
        assert not any(sglang_engine.server._key in text for text in shown)

    def test_it_serves_metrics_at_its_address(self, sglang_engine):
        with closing(HTTPConnection(sglang_engine.address)) as connection:
            connection.request("GET", "/metrics")
            assert b"sglang:generation_tokens_total" in connection.getresponse().read()

    @pytest.fixture
    def join(self, run, sglang_engine, weights, monkeypatch):
        """Starts another engine that is given the shared server."""
        monkeypatch.setenv("SGLANG_API_KEY", sglang_engine.server._key)
        servers = ["http://unused.invalid", f"http://{sglang_engine.address}/"]
        with ExitStack() as stack:

            def join(folder=weights[0], **settings):
                rollout = RolloutSettings(backend="sglang:d2", servers=servers, **settings)
                engine = build_engine(folder, rollout, "float32", placement=EnginePlacement(1))
                stack.callback(lambda: run(engine.close()))
                run(engine.start())
                return engine

            yield join

    def test_it_can_be_given_to_an_engine_and_outlives_it(self, run, sglang_engine, weights, join):
        run(sglang_engine.load(weights[1], 1))
        guest = join()
        assert guest.address == sglang_engine.address
        [sample] = run(generate(guest, max_new_tokens=2))
        run(guest.pause())
        run(guest.close())
        run(sglang_engine.generate(sample, Sampling(max_new_tokens=2)))
        assert sample.versions == [1] * 4
        assert_sampled_from(weights, sample)

    def test_an_engine_that_it_does_not_suit_is_refused(self, join, tmp_path, monkeypatch):
        with pytest.raises(RunError, match=r"can't do rollout.routing_replay.*--enable-return"):
            join(routing_replay=True)
        with pytest.raises(RunError, match="serves a llama model, but the job's is a qwen3_moe"):
            join(save_tiny_moe(tmp_path))
        monkeypatch.delenv("SGLANG_API_KEY")
        with pytest.raises(RunError, match=r"(?s)401.*set SGLANG_API_KEY"):
            join()

    def test_it_outlasts_the_signals_that_slurm_sends_to_a_job(self, run, sglang_engine, processes):
        for process in processes:
            process.send_signal(signal.SIGUSR2)
            process.send_signal(signal.SIGTERM)
        [sample] = run(generate(sglang_engine, max_new_tokens=20))
        assert sample.response_length == 20
        run(sglang_engine.server.call("ready"))

    def test_its_death_is_reported_and_leaves_nothing(self, run, sglang_engine, processes):
        async def killed():
            generating = await start_long_generation(sglang_engine, 1000)
            processes[0].kill()
            await generating

        with pytest.raises(ActorBroken, match=r"exited with status -9. Its log ends:\n."):
            run(killed())
        run(sglang_engine.close())
        run(until(lambda: all(is_gone(process.pid) for process in processes)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"python": "/no/such/python"}, "Can't run /no/such/python"),
        ({"server_args": {"tp_size": 4}}, "Take tp-size out of rollout.server_args"),
    ],
)
def test_sglang_settings_that_can_never_work_end_the_run(run, weights, settings, message):
    async def start():
        engine = build_engine(weights[0], RolloutSettings(backend="sglang", **settings), "auto")
        try:
            await engine.start()
        finally:
            await engine.close()

    with pytest.raises(RunError, match=message):
        run(start())
