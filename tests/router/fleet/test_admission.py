import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.errors import OverloadedError, UnavailableError
from router.fleet.balancer import share_of
from router.fleet.fair_queue import FairQueue, Lane
from tests.router.fleet.conftest import OneModel, asking
from tests.scripted import LocalPool, ScriptedEngine


def pool_with(engine, **options):
    pool = LocalPool(**options)
    pool.add(f"{pool.name}-0", engine)
    return pool


def stuck():
    engine = ScriptedEngine()
    engine.hangs_after = 0
    return engine


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_the_cpu_pool_answers_until_the_gpu_pool_is_awake():
    gpu, cpu = LocalPool("gpu"), pool_with(ScriptedEngine(), name="cpu")
    fleet = OneModel(gpu, cpu)
    assert await fleet.pool() == "cpu"
    assert (gpu.wakes, cpu.wakes) == (1, 0)
    gpu.add("gpu-0", ScriptedEngine())
    assert await fleet.pool() == "gpu"
    assert await fleet.pool(pool="cpu") == "cpu"


async def test_a_full_pool_overflows_and_counts_the_overflow_as_its_demand():
    fleet = OneModel(
        pool_with(stuck(), name="gpu", slots=2), pool_with(stuck(), name="cpu", slots=2)
    )
    tasks = [fleet.start() for _ in range(5)]
    await settle()
    assert (fleet.admission.running, fleet.admission.waiting) == (4, 1)
    assert fleet.admission.demand() == {"gpu": 5, "cpu": 3}
    await cancel(*tasks)
    assert not +fleet.admission.demand()


async def test_a_request_that_insists_on_a_sleeping_pool_blocks_no_other():
    fleet = OneModel(LocalPool("gpu"), pool_with(ScriptedEngine(), name="cpu"), wake_timeout_s=0.3)
    insisting = fleet.start(pool="gpu")
    await settle()
    assert await fleet.batches()
    with pytest.raises(UnavailableError, match=r"ready in 0\.3 s"):
        await insisting


async def test_a_model_that_has_never_run_is_woken_to_learn_its_context():
    pool = LocalPool()
    info = asyncio.create_task(OneModel(pool).engine().ready())
    await settle()
    assert pool.wakes
    pool.add("first", ScriptedEngine(context_length=777))
    assert (await info).context_length == 777


async def test_a_pool_that_gave_up_refuses_at_once():
    pool = LocalPool()
    pool.failure = "Too little memory."
    with pytest.raises(UnavailableError, match="Too little memory"):
        await OneModel(pool).batches()


@pytest.mark.parametrize("turns", range(12))
async def test_a_request_that_leaves_just_as_its_turn_comes_holds_nothing(turns):
    engine = ScriptedEngine(step_s=3600)
    fleet = OneModel(pool_with(engine, slots=1))
    first, second = fleet.start(), fleet.start()
    await settle()
    first.cancel()
    for _ in range(turns):
        await asyncio.sleep(0)
    second.cancel()
    await settle()
    assert (second.done(), fleet.admission.running, engine.running) == (True, 0, 0)


async def test_the_queue_has_a_deadline():
    fleet = OneModel(pool_with(stuck(), slots=1), queue_timeout_s=0.1)
    running = fleet.start()
    await settle()
    with pytest.raises(OverloadedError, match="no free slot"):
        await fleet.batches()
    await cancel(running)


async def test_the_choices_of_an_answer_that_has_begun_are_never_refused():
    fleet = OneModel(
        pool_with(ScriptedEngine(step_s=0.04), slots=1), max_queue=0, queue_timeout_s=0.1
    )
    engine = fleet.engine()

    async def choice():
        return [batch async for batch in engine.run(asking())]

    assert all(await asyncio.gather(choice(), choice(), choice()))


async def test_a_flood_that_fills_the_queue_refuses_itself():
    fleet = OneModel(pool_with(stuck(), slots=1), max_queue=5)
    flood = [fleet.start(tenant="flood") for _ in range(6)]
    await settle()
    light = fleet.start(tenant="light")
    await settle()
    assert [task.done() for task in (*flood, light)] == [False] * 5 + [True, False]
    assert isinstance(flood[-1].exception(), OverloadedError)
    await cancel(*flood, light)


async def started_order(*callers):
    """The tenants of twenty requests each, in the order in which one slot took them."""
    engine = ScriptedEngine()
    fleet = OneModel(pool_with(engine, slots=1))
    await asyncio.gather(*(fleet.start(**caller) for caller in callers for _ in range(20)))
    return [request.cache_salt.split()[1] for request in engine.requests]


async def test_a_tenant_behind_a_flood_gets_the_next_free_slot():
    engine = ScriptedEngine()
    fleet = OneModel(pool_with(engine, slots=1))
    flood = [fleet.start(tenant="flood") for _ in range(100)]
    await flood[10]
    for _ in range(5):
        before = len(engine.requests)
        await fleet.batches(tenant="light")
        assert "tenant light" in [r.cache_salt for r in engine.requests[before : before + 2]]
    await cancel(*flood)


async def test_weights_share_the_tokens():
    order = await started_order({"tenant": "heavy", "weight": 3}, {"tenant": "light"})
    assert 14 <= order[:20].count("heavy") <= 16


async def test_a_higher_priority_goes_first():
    order = await started_order({"tenant": "batch"}, {"tenant": "urgent", "priority": 1})
    assert order[1:21] == ["urgent"] * 20


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 100)), min_size=1, max_size=60))
def test_waiting_tenants_are_never_more_than_one_request_apart(arrivals):
    queue, served = FairQueue(), dict.fromkeys("abc", 0)
    for number, (tenant, _) in enumerate(arrivals):
        queue.push(Lane(tenant, 0, ("pool",)), number)
    popped = []
    while (number := queue.pop(["pool"])) is not None:
        tenant, cost = arrivals[number]
        assert all(served[tenant] <= served[lane.tenant] for lane, _ in queue.lanes())
        queue.charge(tenant, cost)
        served[tenant] += cost
        popped.append(number)
    assert sorted(popped, key=lambda n: arrivals[n][0]) == sorted(
        range(len(arrivals)), key=lambda n: arrivals[n][0]
    )


@given(st.integers(1, 200), st.lists(st.integers(0, 300), min_size=1, max_size=8))
def test_routers_together_use_all_slots_and_little_more(slots, demands):
    shares = [share_of(slots, demands[:i] + demands[i + 1 :]) for i in range(len(demands))]
    used = sum(map(min, demands, shares))
    assert min(slots, sum(demands)) <= used < slots + len(demands)
    assert min(shares) >= 1


@pytest.mark.parametrize(("slots", "queue"), [(2, 256), (300, 300)])
async def test_the_queue_follows_the_slots(slots, queue):
    fleet = OneModel(pool_with(stuck(), slots=slots))
    tasks = [fleet.start() for _ in range(slots + queue + 1)]
    await settle()
    assert [type(task.exception()) for task in tasks if task.done()] == [OverloadedError]
    await cancel(*tasks)


async def test_a_sequence_whose_replica_is_gone_waits_and_one_that_drains_runs():
    class Unreachable(LocalPool):
        async def run(self, request, replica, trace):
            await asyncio.Event().wait()  # As Serve's handle does, when there is no replica.
            yield

    lost, draining = Unreachable("lost"), pool_with(ScriptedEngine(), name="draining")
    lost.add("lost-0", ScriptedEngine())
    fleet = OneModel(lost, draining)
    tasks = [fleet.start(asking(2000), pool=pool) for pool in ("lost", "draining")]
    await settle()
    lost.remove("lost-0")
    draining.remove("draining-0")
    assert [fleet.admission.running_on(pool) for pool in ("lost", "draining")] == [0, 1]
    assert (fleet.admission.running, fleet.admission.waiting) == (1, 1)
    await cancel(*tasks)
