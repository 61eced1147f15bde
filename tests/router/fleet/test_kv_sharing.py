"""Where a router says that a prefix is: after a drain, a prefill, or a replica's report."""

import asyncio
from dataclasses import replace

import pytest

from cluster.errors import RequestError
from cluster.protocol.engine import Sampling, TokenBatch
from cluster.protocol.kv_cache import Tier
from cluster.protocol.prefix import PrefixKeys
from router.fleet import affinity, handover
from router.fleet.attempt import Started
from router.fleet.failover import MAX_RETRIES
from tests.router.fleet.conftest import OneModel, asking, ids_of
from tests.scripted import LocalPool, ScriptedEngine, counting
from worker import supervision

LONG = asking(prompt=range(1000))


class Engine(ScriptedEngine):
    def __init__(self, kv_format="format", cached=0, **settings):
        super().__init__(**settings)
        self.card, self._cached = replace(self.card, kv_format=kv_format), cached

    async def generate(self, request):
        cached = self._cached
        async for batch in super().generate(request):
            yield replace(batch, cached_tokens=cached)
            cached = 0


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


@pytest.fixture(autouse=True)
def quick_handovers(monkeypatch):
    monkeypatch.setattr(handover, "_TRY_EVERY_S", 0)


async def test_a_stream_follows_any_number_of_drains_and_names_its_last_replica():
    pool = LocalPool()
    engines = [pool.add("0", Engine(step_s=0.002))]
    model, request = OneModel(pool), asking(2000)
    answer = model.start(request)
    for number in range(1, MAX_RETRIES + 3):
        await until(lambda: engines[-1].steps > 2)
        engines.append(pool.add(str(number), Engine(step_s=0.002)))
        pool.remove(str(number - 1))
    await until(lambda: engines[-1].steps)
    engines[-1].step_s = 0
    assert ids_of(await answer) == counting(request)
    assert [engine.requests[0].kv_source for engine in engines] == [None, "0", "1", "2", "3"]
    assert sum(engine.steps for engine in engines) == 2000  # No token was lost on the way.
    assert model.admission.running == 0


async def test_a_stream_stays_on_a_draining_replica_until_another_has_a_slot():
    pool = LocalPool(slots=1)
    old = pool.add("old", Engine(step_s=0.002))
    model = OneModel(pool)
    answer = model.start(asking(2000))
    await until(lambda: old.steps)
    new = pool.add("new", Engine(step_s=0.002))
    other = model.start(asking(2000, prompt=(4,)))
    await until(lambda: new.steps)
    pool.remove("old")
    steps = old.steps
    await until(lambda: old.steps > steps + 20)
    assert len(new.requests) == 1
    other.cancel()
    await until(lambda: len(new.requests) == 2)
    answer.cancel()
    await asyncio.wait([answer, other])
    assert (old.running, model.admission.running) == (0, 0)


async def test_a_stream_that_cannot_go_on_exactly_finishes_where_it_is():
    pool = LocalPool()
    old = pool.add("old", Engine(step_s=0.002))
    answer = OneModel(pool).start(asking(50, sampling=Sampling(mirostat=2)))
    await until(lambda: old.steps)
    new = pool.add("new", Engine())
    pool.remove("old")
    assert (len(ids_of(await answer)), new.requests) == (50, [])


def apart(reader=None, slots=4):
    decode, prefill = LocalPool("decode"), LocalPool("prefill", slots=slots)
    writer = decode.add("writer", Engine(cached=999))
    if reader:
        prefill.add("reader", reader)
    model = OneModel(prefill, decode)
    model.admission.pools["prefill"].role = "prefill"
    return model, writer, prefill


async def test_a_long_prompt_is_read_in_the_prefill_pool_and_a_short_one_is_not():
    model, writer, _ = apart(reader := Engine(cached=128))
    events = await model.events(LONG)
    batches = [event for event in events if isinstance(event, TokenBatch)]
    assert [event.origin.pool for event in events if isinstance(event, Started)] == ["decode"]
    assert (ids_of(batches), batches[0].cached_tokens) == (counting(LONG), 128)
    await model.batches(asking(prompt=[5] * 511))
    await model.batches(replace(LONG, prompt=(6,) * 1000, prompt_logprobs=0))
    assert [(each.prompt, each.max_tokens) for each in reader.requests] == [(LONG.prompt[:-1], 1)]
    assert [each.kv_source for each in writer.requests] == ["reader", None, None]


async def test_a_prefill_pool_that_dies_or_has_another_format_goes_unnoticed():
    dying = Engine()
    dying.dies_after = 0
    for reader in dying, Engine("another format"):
        model, writer, _ = apart(reader)
        assert ids_of(await model.batches(LONG)) == counting(LONG)
        assert writer.requests[0].kv_source is None
        assert len(reader.requests) == (reader is dying)


async def test_a_prefill_pool_that_sleeps_or_is_full_is_not_waited_for_and_sees_the_demand():
    model, writer, prefill = apart(slots=1)
    await model.batches(LONG)
    assert prefill.wakes
    reader = prefill.add("reader", Engine())
    reader.hangs_after, writer.hangs_after = 0, writer.steps
    answers = [model.start(asking(prompt=[number] * 600)) for number in range(3)]
    await until(lambda: len(writer.requests) == 3)
    assert model.admission.demand() == {"decode": 3, "prefill": 3}
    assert model.admission.running == 3
    for answer in answers:
        answer.cancel()
    await asyncio.wait(answers)
    assert not model.admission.demand()


async def test_no_call_waits_for_a_prefill_replica_that_has_gone(monkeypatch):
    monkeypatch.setattr(supervision, "KEEP_ALIVE_S", 60)
    model, writer, prefill = apart(reader := Engine())
    reader.hangs_after = 0
    answer = model.start(LONG)
    await until(lambda: reader.requests)
    prefill.remove("reader")
    await until(answer.done)
    assert ids_of(answer.result()) == counting(LONG)
    assert (writer.requests[0].kv_source, reader.running) == (None, 0)


async def test_a_client_cannot_ask_for_the_prefill_pool():
    with pytest.raises(RequestError, match=r"only reads prompts\. Ask for: decode"):
        apart(Engine())[0].engine(pool="prefill")


def reported(**holdings):
    """A pool of which each replica has reported so many blocks of `LONG`, in a tier."""
    pool = LocalPool()
    engines = {replica: pool.add(replica, Engine()) for replica in holdings}
    model, keys = OneModel(pool), PrefixKeys(replace(LONG, cache_salt="tenant default")).keys
    for replica, (blocks, tier) in holdings.items():
        report = model.admission.pools["pool"].cache_reports[replica]
        report.replace(dict.fromkeys(keys[1 : blocks + 1], tier))
    return model, engines


@pytest.mark.parametrize("best", "abc")
@pytest.mark.parametrize("others", [(9, Tier.ENGINE), (10, Tier.DISK)])
async def test_a_request_goes_to_the_longest_prefix_in_the_nearest_tier(best, others):
    model, engines = reported(**dict.fromkeys("abc", others) | {best: (10, Tier.MEMORY)})
    await model.batches(LONG)
    assert [each.kv_source for each in engines[best].requests] == [None]


async def test_a_report_overrules_what_the_router_remembers(monkeypatch):
    model, engines = reported(a=(10, Tier.ENGINE), b=(0, Tier.ENGINE))
    await model.batches(LONG)
    monkeypatch.setattr(affinity, "UNREPORTED_S", 0)
    reports = model.admission.pools["pool"].cache_reports
    reports["b"].replace(dict(reports["a"].blocks))
    reports["a"].replace({})
    await model.batches(LONG)
    assert [len(engine.requests) for engine in engines.values()] == [1, 1]


async def test_a_request_that_load_sends_elsewhere_names_the_replica_with_its_prefix():
    model, engines = reported(a=(10, Tier.ENGINE), b=(0, Tier.ENGINE))
    for engine in engines.values():
        engine.hangs_after = 0
    answers = [model.start(LONG) for _ in range(7)]
    await until(lambda: engines["b"].requests)
    assert engines["b"].requests[0].kv_source == "a"
    for answer in answers:
        answer.cancel()
    await asyncio.wait(answers)
