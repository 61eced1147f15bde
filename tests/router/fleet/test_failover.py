import asyncio
from dataclasses import replace

import pytest

from cluster.errors import EngineError, UnavailableError
from cluster.protocol.engine import Capability, Finish, Load, Logprobs, Sampling, TokenBatch
from tests.router.fleet.conftest import OneModel, asking, ids_of
from tests.scripted import LocalPool, ScriptedEngine, counting
from worker import supervision


def pool_of(*engines, **options):
    pool = LocalPool(**options)
    for number, engine in enumerate(engines):
        pool.add(f"{pool.name}-{number}", engine)
    return pool


def failing(**fault):
    engine = ScriptedEngine()
    vars(engine).update(fault)
    return engine


def first_then(first, second, **limits):
    """Two pools, so that it is certain which engine is asked first."""
    stall = {"stall_timeout_s": limits.get("stall_timeout_s", 60)}
    return OneModel(pool_of(first, name="a", **stall), pool_of(second, name="b", **stall), **limits)


@pytest.mark.parametrize("position", range(10))
async def test_a_stream_goes_on_from_its_last_token(position):
    spare = ScriptedEngine()
    fleet = first_then(failing(dies_after=position), spare)
    batches = await fleet.batches()
    assert ids_of(batches) == counting(asking())
    assert [batch.finish for batch in batches if batch.finish] == [Finish.LENGTH]
    assert len(spare.requests[0].generated) == position
    assert fleet.admission.running == 0


async def test_a_hung_engine_is_left_and_fails_its_health_check(monkeypatch):
    monkeypatch.setattr(supervision, "KEEP_ALIVE_S", 0.02)
    fleet = first_then(failing(hangs_after=4), ScriptedEngine(), stall_timeout_s=0.3)
    assert ids_of(await fleet.batches()) == counting(asking())
    with pytest.raises(UnavailableError, match="computed nothing"):
        await fleet.admission.pools["a"].pool.engines["a-0"].check_health()


async def test_a_replica_that_falls_silent_is_left(monkeypatch):
    monkeypatch.setattr(supervision, "KEEP_ALIVE_S", 3600)
    fleet = first_then(failing(hangs_after=4), ScriptedEngine(), stall_timeout_s=0.3)
    assert ids_of(await fleet.batches()) == counting(asking())


async def test_a_busy_engine_is_not_taken_for_a_hung_one(monkeypatch):
    monkeypatch.setattr(supervision, "KEEP_ALIVE_S", 0.02)
    busy, spare, steps = ScriptedEngine(step_s=1.5), ScriptedEngine(), iter(range(10**6))
    busy.load = lambda: Load(next(steps), 0.0)  # As in a long prefill: steps, but no tokens.
    await first_then(busy, spare, stall_timeout_s=0.7).batches(asking(1))
    assert not spare.requests


async def test_a_request_meets_three_replicas_at_most():
    engines = [failing(dies_after=1) for _ in range(5)]
    with pytest.raises(UnavailableError, match="not whole: 3 replicas failed"):
        await OneModel(pool_of(*engines)).batches()
    assert sum(engine.dead for engine in engines) == 3


async def test_a_fault_of_the_request_is_not_retried():
    def refuse(_):
        raise EngineError("The grammar has no way on.")

    spare = ScriptedEngine()
    with pytest.raises(EngineError, match="no way on"):
        await first_then(ScriptedEngine(refuse), spare).batches()
    assert not spare.requests


async def test_the_only_replica_is_waited_for():
    pool = pool_of(failing(dies_after=3))
    answer = OneModel(pool).start()
    await asyncio.sleep(0.05)
    assert not answer.done()
    pool.add("replacement", ScriptedEngine())
    assert ids_of(await answer) == counting(asking())


@pytest.mark.parametrize(
    "fields", [{"grammar": "start: /.+/"}, {"sampling": Sampling(presence_penalty=1)}]
)
async def test_what_cannot_be_resumed_exactly_starts_over_or_fails(fields):
    def inexact(dies_after):
        engine = failing(dies_after=dies_after)
        engine.card = replace(engine.card, capabilities=frozenset({Capability.GRAMMAR}))
        return engine

    request = asking(**fields)
    assert ids_of(await first_then(inexact(0), inexact(None)).batches(request)) == counting(request)
    with pytest.raises(UnavailableError, match="not whole"):
        await first_then(inexact(3), inexact(None)).batches(request)


async def test_an_answer_never_moves_to_other_weights():
    other = pool_of(ScriptedEngine(), name="b", weights_id="retrained")
    with pytest.raises(UnavailableError, match="No replica"):
        await OneModel(
            pool_of(failing(dies_after=3), name="a"), other, wake_timeout_s=0.1
        ).batches()


async def test_an_engine_with_another_vocabulary_is_refused():
    with pytest.raises(UnavailableError, match=r"vocabulary \(foreign\) differs"):
        await OneModel(pool_of(ScriptedEngine(vocabulary="foreign"))).batches()


async def test_the_salt_of_a_request_narrows_that_of_its_tenant():
    engine = ScriptedEngine()
    fleet = OneModel(pool_of(engine))
    pairs = [("a", ""), ("a", "b"), ("ab", ""), ("a:b", ""), ("a", "b:c"), ("a:b", "c"), ("c", "b")]
    for tenant, salt in pairs:
        await fleet.batches(asking(1, cache_salt=salt), tenant=tenant)
    salts = [request.cache_salt for request in engine.requests]
    assert salts[0] == "tenant a"
    assert len(set(salts)) == len(pairs)


@pytest.mark.parametrize(("prompt_scores", "scores"), [(4, 1), (1, 1), (2, 0), (2, 2)])
async def test_logprobs_that_do_not_match_their_tokens_are_an_error(prompt_scores, scores):
    class Miscounting(ScriptedEngine):
        async def generate(self, request):
            one = (Logprobs(-0.5),)
            yield TokenBatch((1,), one * scores, Finish.LENGTH, prompt_logprobs=one * prompt_scores)

    pool = LocalPool()
    pool.add("replica", Miscounting())
    with pytest.raises(EngineError, match="logprobs for"):
        await OneModel(pool).batches(asking(1, logprobs=0, prompt_logprobs=0))
