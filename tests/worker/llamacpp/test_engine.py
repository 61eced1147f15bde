"""The engine on the real llama.cpp, with tiny random models."""

import asyncio
import logging
import threading

import pytest

from cluster.errors import (
    ConfigError,
    ContextLengthError,
    EngineError,
    ModelError,
    RequestError,
    UnavailableError,
)
from cluster.protocol.engine import Finish, Sampling
from tests.worker.llamacpp.answers import answer, chosen, request, words
from tests.worker.llamacpp.tiny import CONTEXT, LAYERS, VOCABULARY, WIDTH, write_tiny
from worker.llamacpp.core.scheduler import Scheduler
from worker.llamacpp.engine import LlamaCppEngine
from worker.llamacpp.native.context import Context
from worker.llamacpp.native.shape import Shape, measure


@pytest.fixture
def steps(monkeypatch):
    """Lets the loop compute one step for each `release`."""
    gate = threading.Semaphore(0)
    decode = Context.decode

    def gated(context, *batch):
        assert gate.acquire(timeout=60)
        return decode(context, *batch)

    monkeypatch.setattr(Context, "decode", gated)
    return gate


@pytest.mark.parametrize("architecture", LAYERS)
async def test_reuse_eviction_and_preemption_change_no_answer(start, architecture, monkeypatch):
    preempted = []
    preempt = Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: preempted.append(preempt(self)))
    crowded = start(architecture, kv_tokens=256, step_tokens=24)
    fresh = start(architecture, max_sequences=1)

    async def converse(seed):
        prompt, cached = words(0, 30) + words(seed, 10), 0
        for turn in range(4):
            sampling = Sampling(seed=seed)
            reply = await answer(crowded, request(prompt, 40, sampling=sampling, logprobs=0))
            assert (len(reply.ids), reply.finish) == (40, Finish.LENGTH)
            # Scoring a prompt takes nothing from the cache.
            scored = await answer(fresh, request(prompt + reply.ids, 1, prompt_logprobs=0))
            expected = chosen(scored.prompt_logprobs)[-40:]
            assert chosen(reply.logprobs) == pytest.approx(expected, abs=0.02)
            cached += reply.cached_tokens
            # Go on from the whole reply, or from a point that a window has left behind.
            prompt += reply.ids[: 5 if turn % 2 else 40] + words(seed + turn, 3)
        return cached

    await asyncio.gather(*map(converse, range(1, 7)))
    assert preempted
    assert await converse(9) > 0


async def test_identical_prompts_share_their_cells(start):
    engine = start(kv_tokens=256)
    replies = await asyncio.gather(*(answer(engine, request(words(1, 200))) for _ in range(4)))
    assert [reply.cached_tokens for reply in replies] == [0, 199, 199, 199]
    assert len({reply.ids for reply in replies}) == 1


async def test_a_resumed_request_goes_on_as_it_would_have(start):
    sampling = Sampling(seed=5, top_p=0.9, frequency_penalty=2, repetition_penalty=1.5)
    whole = await answer(start(), request(words(1, 20), 60, sampling=sampling))
    for sent in (1, 30, 59, 60):
        again = request(words(1, 20), 60, sampling=sampling, generated=whole.ids[:sent])
        rest = await answer(start(), again)
        assert (rest.ids, rest.finish) == (whole.ids[sent:], Finish.LENGTH)


async def test_a_stream_resumed_after_its_stop_id_only_finishes(start):
    reply = await answer(start(), request([1], stop_ids=frozenset({7}), generated=(3, 7)))
    assert (reply.ids, reply.finish) == ((), Finish.STOP)


async def test_a_slow_reader_gets_everything_in_one_batch(start):
    engine = start(max_sequences=1)
    stream = engine.generate(request([1], 200, logprobs=1))
    batches = [await anext(stream)]
    await answer(engine, request([2], 1))  # Runs only when the first has finished.
    batches += [batch async for batch in stream]
    assert len(batches) <= 2
    assert sum(len(batch.ids) for batch in batches) == 200
    assert sum(len(batch.logprobs) for batch in batches) == 200


async def test_closing_a_stream_frees_its_place_by_the_next_step(start, steps):
    engine = start(max_sequences=1)
    stream = engine.generate(request([1], 200))
    steps.release()
    await anext(stream)
    await stream.aclose()
    steps.release(2)  # The step that may be under way, and one more.
    assert len((await answer(engine, request([2], 1))).ids) == 1


async def test_closing_the_engine_ends_running_and_waiting_streams(start, steps):
    engine = start(max_sequences=1)
    replies = [asyncio.create_task(answer(engine, request([1], 200))) for _ in range(2)]
    closed = asyncio.create_task(engine.close())
    await asyncio.sleep(0)
    steps.release()
    await closed
    for reply in [*replies, answer(engine, request([1], grammar='start: "a"'))]:
        with pytest.raises(UnavailableError):
            await reply


async def test_a_failed_step_ends_every_stream_and_the_health_check(start):
    engine = start(max_sequences=1)
    await engine.check_health()
    engine._parts.model.vocabulary_size += 1  # Lets through an id that llama_decode refuses.
    asked = [request([VOCABULARY]), request([1])]
    for error in await asyncio.gather(*(answer(engine, r) for r in asked), return_exceptions=True):
        assert isinstance(error, EngineError)
    with pytest.raises(EngineError, match="llama_decode returned -1"):
        await engine.check_health()
    with pytest.raises(EngineError):
        await answer(engine, request([1]))


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (request([]), RequestError),
        (request([VOCABULARY]), RequestError),
        (request([-1]), RequestError),
        (request([1], 0), RequestError),
        (request([1], generated=(VOCABULARY,)), RequestError),
        (request([1], stop_ids=frozenset({VOCABULARY})), RequestError),
        (request([1], logprobs=-1), RequestError),
        (request([1], sampling=Sampling(logit_bias={-1: 1})), RequestError),
        (request([1], sampling=Sampling(seed=-1)), RequestError),
        (request([1], sampling=Sampling(top_p=float("nan"))), RequestError),
        (request([1], sampling=Sampling(logit_bias={1: float("nan")})), EngineError),
        (request([1] * 250, 7), ContextLengthError),
    ],
)
async def test_a_bad_request_fails_alone(start, bad, error):
    engine = start()
    good = asyncio.create_task(answer(engine, request([1], 255)))
    await asyncio.sleep(0)
    with pytest.raises(error):
        await answer(engine, bad)
    assert len((await good).ids) == 255


@pytest.mark.parametrize("architecture", LAYERS)
@pytest.mark.parametrize(
    "settings",
    [
        {"max_sequences": 1, "step_tokens": 1, "context_length": 12},
        {"max_sequences": 256, "step_tokens": 4096, "context_length": 12, "kv_tokens": 12},
    ],
)
async def test_extreme_settings_work(start, architecture, settings):
    engine = start(architecture, **settings)
    replies = await asyncio.gather(*(answer(engine, request(words(n, 4))) for n in range(3)))
    assert [len(reply.ids) for reply in replies] == [8, 8, 8]


@pytest.mark.parametrize(
    "settings", [{"max_sequences": 257}, {"threads": 0}, {"step_tokens": 3}, {"kv_tokens": 0}]
)
async def test_a_setting_out_of_range_is_named(start, settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        start(**settings)


async def test_the_context_defaults_to_the_models_and_says_when_it_is_lowered(start, caplog):
    assert (await start(context_length=None).info()).context_length == CONTEXT
    assert not caplog.records
    assert (await start(context_length=None, kv_tokens=300).info()).context_length == 300
    assert "300 tokens instead of the model's 1024" in caplog.text


async def test_too_little_memory_is_refused(start, monkeypatch):
    monkeypatch.setattr("worker.llamacpp.loading.planning.available_memory", lambda: 2**30)
    with pytest.raises(ModelError, match="1,024 MiB is available: lower context_length"):
        start(kv_tokens=10**9)


@pytest.mark.parametrize(("architecture", "layers"), [("llama", 2), ("jamba", 1), ("mamba", 0)])
def test_only_attention_layers_cost_memory_for_each_token(tmp_path, architecture, layers):
    footprint = measure(write_tiny(tmp_path / "model.gguf", architecture), Shape(1, 1, 1))
    cache = layers * 2 * WIDTH * 2  # Keys and values, at two bytes a number.
    assert cache <= footprint.per_token <= cache * 2  # The attention mask grows too.
    assert footprint.weights > 4 * VOCABULARY * WIDTH


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a GGUF file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-5000]), "cut short or damaged"),
        (lambda path: write_tiny(path, "novel"), "unknown model architecture: 'novel'"),
    ],
)
def test_a_file_that_cannot_be_loaded_gives_the_reason_in_one_line(tmp_path, spoil, reason):
    path = write_tiny(tmp_path / "model.gguf", "llama")
    spoil(path)
    with pytest.raises(ModelError, match=reason) as raised:
        LlamaCppEngine(path, context_length=None, max_sequences=1, threads=1)
    assert "\n" not in str(raised.value)


async def test_the_native_log_goes_to_logging_alone(start, caplog, capfd):
    with caplog.at_level(logging.DEBUG, "worker.llamacpp.native"):
        await answer(start(), request([1]))
    assert "llama_kv_cache" in caplog.text
    assert capfd.readouterr().err == ""
