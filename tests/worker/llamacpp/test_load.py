"""The real llama.cpp when its cache, its cores or its luck run short."""

import asyncio
import threading

import pytest
from llama_cpp import llama_cpp as llama

from cluster.errors import EngineError, UnavailableError
from cluster.protocol.engine import Sampling
from cluster.protocol.inspection import Inspection
from tests.models import small_gguf
from tests.router.fleet.conftest import OneModel
from tests.scripted import LocalPool
from tests.worker.llamacpp.answers import answer, request
from tests.worker.llamacpp.test_engine import chosen, words
from worker.llamacpp import engine as engine_module
from worker.llamacpp.engine import LlamaCppEngine
from worker.llamacpp.inspection import Inspector
from worker.llamacpp.sampling.grammar import GrammarMask
from worker.llamacpp.thread_limit import limit_threads


@pytest.mark.parametrize("routers", [1, 2])
async def test_admission_by_kv_tokens_spares_preemptions(start, routers):
    async def preemptions(asked, direct):
        engine = start(context_length=1024, kv_tokens=1024, max_sequences=16, drafts=False)
        info = await engine.info()
        assert (info.max_sequences, info.kv_tokens) == (16, 1024)
        pool = LocalPool(slots=16)
        pool.add("replica", engine, info)
        fleets = [OneModel(pool, vocabulary=info.vocabulary) for _ in range(routers)]
        for fleet in fleets:
            fleet.admission.pools["pool"].other_demands = [len(asked) // routers] * (routers - 1)
        await asyncio.gather(
            *(
                answer(engine, each) if direct else fleets[number % routers].batches(each)
                for number, each in enumerate(asked)
            )
        )
        return engine.load().preemptions

    asked = [request(words(seed, 60 + 5 * seed), 100) for seed in range(24)]
    unmanaged, managed = await preemptions(asked, True), await preemptions(asked, False)
    assert unmanaged >= 8
    assert managed <= unmanaged / 2


async def test_a_prompt_is_scored_once_though_it_is_preempted(start):
    crowded = start(context_length=512, kv_tokens=512, step_tokens=4, drafts=False)
    scoring = request(words(2, 400), 1, prompt_logprobs=0)
    _, scored = await asyncio.gather(
        answer(crowded, request(words(1, 10), 480)), answer(crowded, scoring)
    )
    assert crowded.load().preemptions
    alone = await answer(start(context_length=512), scoring)
    assert chosen(scored.prompt_logprobs) == pytest.approx(chosen(alone.prompt_logprobs), abs=0.02)


async def test_waiting_sequences_and_drafts_are_counted(start):
    engine = start(max_sequences=1)
    # Held to one token, the model repeats itself, and the drafts come true.
    repeating = request([7] * 20, 200, sampling=Sampling(logit_bias={7: 100.0}))
    answers = asyncio.gather(*(answer(engine, repeating) for _ in range(3)))
    waiting = set()
    while not answers.done():
        waiting.add(engine.load().waiting)
        await asyncio.sleep(0)
    right = engine.load()
    assert max(waiting) >= 1
    assert right.waiting == 0
    # Each token came from a step of its own, or else from a draft.
    assert 0 < right.accepted_draft_tokens == right.draft_tokens == 3 * 200 - right.progress
    # Here the draft goes on counting, and the model does not.
    stuck = Sampling(logit_bias={20: 100.0})
    await answer(engine, request([*range(40), *range(20)], 50, sampling=stuck))
    load = engine.load()
    assert load.accepted_draft_tokens < load.draft_tokens


@pytest.mark.filterwarnings("ignore:llama_token_get_attr is deprecated")
async def test_a_slow_grammar_holds_up_no_other_nor_is_the_model_freed_under_it(monkeypatch):
    inside, go_on = threading.Event(), threading.Event()

    def compile_grammar(tokenizer, grammar, stop_ids):
        if "slow" in grammar:
            inside.set()
            assert go_on.wait(60)
        return GrammarMask(tokenizer, grammar, stop_ids)

    monkeypatch.setattr(engine_module, "GrammarMask", compile_grammar)
    engine = LlamaCppEngine(small_gguf(), context_length=256, max_sequences=4, threads=1)
    slow = asyncio.ensure_future(answer(engine, request([1], grammar="start: <[5]> // slow")))
    assert await asyncio.to_thread(inside.wait, 60), await slow
    try:
        async with asyncio.timeout(30):
            assert (await answer(engine, request([1], grammar="start: <[6]>"))).ids == (6,)
        closing = asyncio.ensure_future(engine.close())
        assert not (await asyncio.wait([closing], timeout=0.2))[0]
    finally:
        go_on.set()
    await closing
    with pytest.raises(UnavailableError):
        await slow


async def test_an_unexpected_error_in_an_inspection_ends_that_request_alone(start, monkeypatch):
    def broken(*_):
        yield None
        raise ValueError("a bad shape")

    monkeypatch.setattr(Inspector, "run", broken)
    engine = start()
    other = asyncio.ensure_future(answer(engine, request(words(1, 10), 200)))
    with pytest.raises(EngineError, match="a bad shape"):
        await answer(engine, request([1, 2], inspection=Inspection(frozenset({"attention"}))))
    assert len((await other).ids) == 200
    await engine.check_health()


async def test_a_running_engine_gives_up_threads_and_takes_them_back(start, monkeypatch):
    used, decode = [], llama.llama_decode

    def spy(context, batch):
        used.append((llama.llama_n_threads(context), llama.llama_n_threads_batch(context)))
        return decode(context, batch)

    engine = start(threads=2)
    monkeypatch.setattr(llama, "llama_decode", spy)
    for limit in 1, 8, None:
        limit_threads(limit)
        await answer(engine, request([1, 2], 1))
    assert used == [(1, 1), (2, 2), (2, 2)]
