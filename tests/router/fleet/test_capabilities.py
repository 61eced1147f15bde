import asyncio

import pytest

from cluster.errors import RequestError
from cluster.protocol.engine import Adapter, Capability, Finish, Sampling, TokenBatch
from cluster.protocol.inspection import Inspection
from cluster.protocol.media import Media, Placed
from router.fleet.affinity import Affinity
from tests.router.fleet.conftest import Fleet, asking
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
    fleet = Fleet(pool("gpu"), pool("cpu", *Capability))
    assert (await fleet.batches())[0].origin.pool == "gpu"
    assert (await fleet.batches(asking(**SPECIAL[need])))[0].origin.pool == "cpu"
    with pytest.raises(RequestError, match=need):
        await fleet.batches(asking(**SPECIAL[need]), pool="gpu")


async def test_a_pool_that_wakes_unable_is_passed_over():
    gpu, cpu = LocalPool("gpu"), LocalPool("cpu")
    fleet, charged = Fleet(gpu, cpu), []
    fleet.admission.charge = lambda _, tokens: charged.append(tokens)
    answer = fleet.start(asking(**SPECIAL["mirostat"]))
    await asyncio.sleep(0.01)
    unable = gpu.add("gpu", ScriptedEngine(capabilities=frozenset()))
    await asyncio.sleep(0.01)
    cpu.add("cpu", ScriptedEngine())
    assert (await answer)[0].origin.pool == "cpu"
    assert not unable.requests
    assert sum(charged) == sum(fleet.spent) == 3 + 10


async def test_media_counts_against_a_keys_rate():
    class Seeing(ScriptedEngine):
        async def generate(self, request):
            yield TokenBatch((1,), finish=Finish.LENGTH, media_tokens=64)

    seeing = LocalPool()
    seeing.add("replica", Seeing())
    fleet = Fleet(seeing)
    await fleet.batches(asking(1, **SPECIAL["image"]))
    assert sum(fleet.spent) == 3 + 64 + 1


def test_an_adapters_conversations_gather_on_one_replica_and_spill_to_one_more():
    def homes(adapter, candidates):
        requests = (
            asking(prompt=[affinity_key] * 40, affinity_key=affinity_key, adapter=adapter)
            for affinity_key in range(50)
        )
        return {Affinity().place(request, candidates) for request in requests}

    (first,) = homes(Adapter("acme/sql"), REPLICAS)
    assert len(homes(Adapter("acme/sql"), [r for r in REPLICAS if r != first])) == 1
    assert len(homes(None, REPLICAS)) == 8
    assert len({homes(Adapter(f"acme/{n}"), REPLICAS).pop() for n in range(40)}) == 8


def test_a_prompt_follows_its_cache_only_with_the_same_image():
    def shown(digest, affinity_key):
        return asking(
            prompt=range(64),
            affinity_key=affinity_key,
            media=(Placed(Media("image", digest), 3, 4),),
        )

    def places(digest):
        for affinity_key in range(1, 30):
            affinity = Affinity()
            affinity.place(shown("a", 0), REPLICAS[:1])
            yield affinity.place(shown(digest, affinity_key), REPLICAS)

    assert set(places("a")) == {REPLICAS[0]}
    assert len(set(places("b"))) > 4
