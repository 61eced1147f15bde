"""Admission by KV tokens: the arithmetic alone, and then routers before a simulated cache."""

import asyncio
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.protocol.engine import EngineInfo, Load, TokenBatch
from cluster.protocol.kv_cache import GROWTH_TOKENS
from cluster.protocol.prefix import BLOCK_TOKENS
from cluster.protocol.replica import KvReport, Origin, Replica, ReplicaOutput
from router.fleet import admission
from router.fleet.balancer import PoolBalancer
from router.fleet.kv_budget import REPORT_LASTS_S, KvBudget
from router.fleet.routing import Routing
from tests.router.fleet.conftest import OneModel, asking
from tests.router.fleet.test_admission import cancel, settle
from tests.scripted import LocalPool, ScriptedEngine
from worker.kv_meter import KvMeter

KV_TOKENS = 4096


def prompt(conversation, length, shared=0):
    return [0] * shared + [conversation + 1] * (length - shared)


class Holding(ScriptedEngine):
    """Gives each sequence one token, and keeps it running."""

    def __init__(self):
        super().__init__(context_length=100_000)
        self.card = replace(self.card, kv_tokens=KV_TOKENS)
        self.held = []

    async def generate(self, request):
        self.held.append(request.prompt)
        try:
            yield TokenBatch((1,))
            await asyncio.Event().wait()
        finally:
            self.held.remove(request.prompt)

    def load(self):
        cells = {cell for tokens in self.held for cell in enumerate(tokens)}
        return Load(0, len(cells) / KV_TOKENS)


def pool_of(count, name="pool"):
    pool = LocalPool(name, slots=16)
    return pool, *(pool.add(f"{name}-{number}", Holding()) for number in range(count))


async def started(fleet, *prompts, max_tokens=50_000):
    tasks = [fleet.start(asking(max_tokens, tokens)) for tokens in prompts]
    await settle()
    return tasks


async def test_a_full_cache_admits_no_more_and_asks_for_replicas():
    pool, engine = pool_of(1)
    fleet = OneModel(pool)
    tasks = await started(fleet, *(prompt(conversation, 1000) for conversation in range(6)))
    assert (len(engine.held), fleet.admission.waiting) == (3, 3)
    assert fleet.admission.demand()["pool"] == 2 * 16
    second = pool.add("second", Holding())
    await settle()
    assert (len(second.held), fleet.admission.demand()["pool"]) == (3, 6)
    await cancel(*tasks)


async def test_neither_a_shared_prefix_nor_an_open_max_tokens_is_counted_in_full():
    pool, engine = pool_of(1)
    tasks = await started(OneModel(pool), *(prompt(n, 2040, shared=2016) for n in range(12)))
    assert len(engine.held) == 12
    await cancel(*tasks)


async def test_an_idle_replica_takes_a_request_of_any_size():
    pool, engine = pool_of(1)
    tasks = await started(OneModel(pool), prompt(0, KV_TOKENS))
    assert len(engine.held) == 1
    await cancel(*tasks)


@pytest.mark.parametrize("by_prefix", [True, False])
async def test_requests_pass_over_a_replica_whose_cache_is_full(by_prefix):
    pool, *engines = pool_of(2)
    fleet = OneModel(pool, by_prefix=by_prefix)
    tasks = await started(fleet, prompt(99, 3900))
    tasks += await started(fleet, *(prompt(conversation, 100) for conversation in range(12)))
    assert sorted(len(engine.held) for engine in engines) == [1, 12]
    await cancel(*tasks)


async def test_a_pool_whose_caches_are_full_overflows_to_the_next():
    (gpu, _), (cpu, spare) = pool_of(1, "gpu"), pool_of(1, "cpu")
    tasks = await started(OneModel(gpu, cpu), prompt(0, 3000), prompt(1, 3000))
    assert len(spare.held) == 1
    await cancel(*tasks)


async def test_small_requests_do_not_overtake_a_large_one_until_it_leaves():
    pool, engine = pool_of(1)
    sizes = enumerate([2000, 3000, 100])
    first, large, small = await started(OneModel(pool), *(prompt(*each) for each in sizes))
    assert list(map(len, engine.held)) == [2000]
    await cancel(large)
    await settle()
    assert list(map(len, engine.held)) == [2000, 100]
    await cancel(first, small)


async def test_a_router_heeds_what_others_sent_but_waits_only_so_long(monkeypatch):
    pool, engine = pool_of(1)
    ours, theirs = OneModel(pool), OneModel(pool)
    tasks = await started(theirs, prompt(0, 3000))
    tasks += await started(ours, prompt(1, 100))
    tasks += await started(ours, prompt(2, 2000))
    assert ours.admission.waiting == 1
    monkeypatch.setattr(admission, "KV_PATIENCE_S", 0)
    ours.admission.dispatch()
    await settle()
    assert len(engine.held) == 3
    await cancel(*tasks)


def test_a_late_report_is_ignored_and_an_old_one_forgotten():
    budget, need = KvBudget(), Routing.of(asking(1, prompt(0, 99)))
    budget.hear(KvReport(2, 150), now=0)
    budget.hear(KvReport(1, 4000), now=1)
    assert budget.left_after(need, KV_TOKENS, routers=1, now=1) == 50
    assert budget.left_after(need, KV_TOKENS, routers=1, now=REPORT_LASTS_S) == KV_TOKENS - 100


def test_a_replica_keeps_room_for_growth_and_for_what_it_preempted():
    meter = KvMeter()
    with meter.tracking(asking(GROWTH_TOKENS + 10)) as advance:
        assert meter.report(1000, Load(0, 0.0, waiting=1)).free_tokens == 1000
        advance(1)
        assert meter.report(1000, Load(0, 0.5)).free_tokens == 500 - GROWTH_TOKENS
        advance(GROWTH_TOKENS)
        assert meter.report(1000, Load(0, 0.5)).free_tokens == 500 - 9
        assert meter.report(1000, Load(0, 0.5, waiting=1)).free_tokens == 0
    assert meter.report(1000, Load(0, 0.0)).free_tokens == 1000


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 2**32), st.integers(1, 3))
def test_a_cache_is_never_promised_twice_nor_left_idle(seed, replicas):
    """Requests come, start and end in any order. The replicas report after each step."""
    chance, info = random.Random(seed), EngineInfo("simulated", 8192, "", kv_tokens=KV_TOKENS)
    cards = [Replica(str(number), info, 1000, "") for number in range(replicas)]
    balancer, live, begun = PoolBalancer(SimpleNamespace(replicas=cards), "", ""), {}, set()

    def cells(requests):
        """A cache that shares whole blocks."""
        blocks = {key for each in requests for key in Routing.of(each).blocks}
        rest = sum(len(each.prompt) % BLOCK_TOKENS + each.max_tokens for each in requests)
        return len(blocks) * BLOCK_TOKENS + rest

    def on(replica, leases):
        return [live[lease] for lease in leases if lease.replica == replica]

    for step in range(80):
        if chance.random() < 0.6:
            length = chance.randint(1, 1500)
            shared = min(length, chance.choice([0, 640]))
            request = asking(chance.randint(1, GROWTH_TOKENS), prompt(step, length, shared))
            if lease := balancer.take(Routing.of(request)):
                live[lease] = request
                assert cells(on(lease.replica, live)) <= KV_TOKENS
            elif begun == live.keys():
                assert all(cells([*on(card.id, live), request]) > KV_TOKENS for card in cards)
        elif unstarted := [lease for lease in live if lease not in begun]:
            begun.add(unstarted[0])
        elif live:
            begun.remove(lease := chance.choice(list(live)))
            balancer.release(lease)
            del live[lease]
        for lease in begun:
            report = KvReport(step, KV_TOKENS - cells(on(lease.replica, begun)))
            balancer.hear(lease, ReplicaOutput(TokenBatch((1,)), Origin("", lease.replica), report))
