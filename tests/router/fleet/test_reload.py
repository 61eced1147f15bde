"""A model's live load, as the configuration changes under it."""

import asyncio
import gc
import weakref

import pytest

from cluster.config.schema import Config
from cluster.errors import RequestError, UnavailableError
from router.fleet.fleet import Fleet
from router.tenants.keys import Key
from router.tenants.rates import Rates
from tests.router.fleet.conftest import OneModel, asking, ids_of
from tests.router.fleet.test_admission import cancel, settle, stuck
from tests.scripted import LocalPool, ScriptedEngine, counting


class Reloaded(OneModel):
    def __init__(self, **pool):
        self.pools, self.by_prefix, self.fleet = {}, True, Fleet(self.connect)
        self.reload({"name": "a", **pool})
        self.admission = self.fleet.open("chat", "scripted")

    def connect(self, model, pool):
        self.pools[pool.label] = LocalPool(pool.label, model.weights_id, slots=4)
        return self.pools[pool.label]

    def reload(self, *pools, name="chat", source="acme/chat", **model):
        models = [{"name": name, "source": source, "pools": pools, **model}]
        self.fleet.configure(Config.model_validate({"models": models}))


@pytest.mark.parametrize("edit", [{}, {"aliases": ["other"]}, {"context_length": 2048}])
async def test_an_edit_keeps_the_demand_and_the_slots(edit):
    model = Reloaded()
    engine = model.pools["a"].add("a-0", stuck())
    tasks = [model.start() for _ in range(24)]
    await settle()
    model.reload({"name": "a", "replicas": {"min": 1, "max": 8}}, **edit)
    model.admission = model.fleet.open("chat", "scripted")
    tasks += [model.start() for _ in range(4)]
    await settle()
    assert model.fleet.demand() == {("chat", "a"): 28}
    assert (engine.running, model.admission.waiting) == (4, 24)
    await cancel(*tasks)
    assert not model.fleet.demand()


async def test_waiting_requests_take_a_new_pool_in_their_order():
    model = Reloaded()
    model.pools["a"].add("a-0", stuck())
    running = [model.start() for _ in range(4)]
    waiting = [model.start(asking(1, [number])) for number in range(10)]
    insisting = model.start(pool="a")
    await settle()
    model.reload({"name": "b"})
    engine = model.pools["b"].add("b-0", ScriptedEngine())
    await asyncio.gather(*waiting)
    assert [request.prompt for request in engine.requests] == [(n,) for n in range(10)]
    with pytest.raises(RequestError, match="no pool 'a'"):
        await insisting
    assert (model.admission.running, model.admission.running_on("b")) == (4, 0)
    await cancel(*running)
    assert model.admission.running == 0


async def test_an_answer_moves_from_a_removed_pool_to_its_successor():
    model = Reloaded()
    old = model.pools["a"].add("a-0", ScriptedEngine(step_s=0.001))
    answer = model.start(asking(200))
    await settle()
    model.reload({"name": "b"})
    new = model.pools["b"].add("b-0", ScriptedEngine())
    old.dead = True
    assert ids_of(await answer) == counting(asking(200))
    assert len(new.requests) == 1


@pytest.mark.parametrize("change", [{"name": "other"}, {"source": "acme/retrained"}])
async def test_a_removed_model_refuses_what_waits_and_leaves_nothing(change):
    model = Reloaded()
    waiting = model.start()
    await settle()
    model.reload({"name": "a"}, **change)
    with pytest.raises(UnavailableError, match="reload has replaced"):
        await waiting
    assert (model.fleet.admissions, model.fleet.demand()) == ({}, {})
    left = weakref.ref(model.pools.pop("a"))
    del model.admission, waiting
    await settle()
    gc.collect()
    assert left() is None


async def test_tenants_that_have_gone_leave_no_share_and_no_bucket():
    model, now = Reloaded(), [0.0]
    model.pools["a"].add("a-0", ScriptedEngine())
    rates = Rates(lambda: now[0])
    for number in range(50):
        await model.batches(tenant=f"gone-{number}")
        rates.admit(Key(key=f"gone-{number}", tenant="gone", requests_per_minute=10))
    for _ in range(3):
        await model.batches(tenant="stays")
    now[0] = 60
    model.fleet.forget_idle_tenants()
    rates.take_report()
    assert (list(model.admission._queue._served), rates._buckets) == (["stays"], {})
