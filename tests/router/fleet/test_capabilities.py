import asyncio

import pytest

from cluster.errors import RequestError
from cluster.protocol.engine import Adapter, Capability, Sampling
from cluster.protocol.inspection import Inspection
from cluster.protocol.media import Media, Placed
from router.fleet.affinity import Affinity
from router.fleet.routing import Routing
from tests.router.fleet.conftest import OneModel, asking
from tests.scripted import LocalPool, ScriptedEngine

REPLICAS = [f"replica-{number}" for number in range(8)]
SPECIAL = {
    "mirostat": {"sampling": Sampling(mirostat=2)},
    "typical_p": {"sampling": Sampling(typical_p=0.5)},
    "attention": {"inspection": Inspection(frozenset({"attention"}))},
    "image": {"media": (Placed(Media("video", "a"), 0, 1),)},
}


def pool(name, *capabilities):
    made = LocalPool(name)
    made.add(name, ScriptedEngine(capabilities=frozenset(capabilities)))
    return made


@pytest.mark.parametrize("need", SPECIAL)
async def test_a_request_goes_where_its_needs_are_met_or_is_told_which_is_not(need):
    fleet = OneModel(pool("gpu"), pool("cpu", *Capability))
    assert await fleet.pool() == "gpu"
    assert await fleet.pool(asking(**SPECIAL[need])) == "cpu"
    with pytest.raises(RequestError, match=need):
        await fleet.batches(asking(**SPECIAL[need]), pool="gpu")


async def test_a_pool_that_wakes_unable_is_passed_over():
    gpu, cpu = LocalPool("gpu"), LocalPool("cpu")
    fleet, charged = OneModel(gpu, cpu), []
    fleet.admission.charge = lambda _, tokens: charged.append(tokens)
    answer = asyncio.create_task(fleet.pool(asking(**SPECIAL["mirostat"])))
    await asyncio.sleep(0.01)
    unable = gpu.add("gpu", ScriptedEngine(capabilities=frozenset()))
    await asyncio.sleep(0.01)
    cpu.add("cpu", ScriptedEngine())
    assert await answer == "cpu"
    assert not unable.requests
    assert sum(charged) == 3 + 10


def test_an_adapters_conversations_gather_on_one_replica_and_spill_to_one_more():
    def preferences(adapter, candidates):
        requests = (
            Routing.of(asking(prompt=[conversation] * 40, adapter=adapter), conversation)
            for conversation in range(50)
        )
        return {Affinity().place(request, candidates) for request in requests}

    (first,) = preferences(Adapter("acme/sql"), REPLICAS)
    assert len(preferences(Adapter("acme/sql"), [r for r in REPLICAS if r != first])) == 1
    assert len(preferences(None, REPLICAS)) == 8
    assert len({preferences(Adapter(f"acme/{n}"), REPLICAS).pop() for n in range(40)}) == 8


def test_a_prompt_follows_its_cache_only_with_the_same_image():
    def shown(digest, conversation):
        media = (Placed(Media("image", digest), 3, 4),)
        return Routing.of(asking(prompt=range(64), media=media), conversation)

    def places(digest):
        for conversation in range(1, 30):
            affinity = Affinity()
            affinity.place(shown("a", 0), REPLICAS[:1])
            yield affinity.place(shown(digest, conversation), REPLICAS)

    assert set(places("a")) == {REPLICAS[0]}
    assert len(set(places("b"))) > 4
