"""A tenant that waits takes a slot from one that has too many, on a clock that the test moves."""

import asyncio
from dataclasses import replace

import pytest

from cluster.control.peer_sync import PeerTable
from cluster.protocol.engine import Capability, TokenBatch
from router.fleet import pausing
from router.fleet.failover import MAX_RETRIES
from tests.router.api.conftest import joined, small_tokenizer, until
from tests.scripted import ScriptedEngine
from tests.telemetry.conftest import lines  # noqa: F401

KEYS = "keys: [{key: none, tenant: red}, {key: blue, tenant: blue}]"
LONG = 40


class SlottedEngine(ScriptedEngine):
    """Sequences take its slots in order. A long one stalls after a token, until `finish` is set."""

    def __init__(self, slots):
        super().__init__(vocabulary=small_tokenizer().fingerprint)
        self.finish = asyncio.Event()
        self._slots = asyncio.Semaphore(slots)

    async def _write(self, request, stream):
        async with self._slots:
            if request.max_tokens == LONG and not self.finish.is_set():
                token = self.script(request)[len(request.generated)]
                stream.put(TokenBatch((token,)))
                await self.finish.wait()
                request = replace(request, generated=(*request.generated, token))
            await super()._write(request, stream)


class Cluster:
    def __init__(self, routers, engine):
        self.routers, self.engine, self.now = routers, engine, 1.0
        self.admissions = [router.service.fleet.admissions["chat"] for router in routers]
        self.table = PeerTable()
        for admission in self.admissions:
            admission.pausing.clock = lambda: self.now

    def long(self, router=0, key="none", **fields):
        fields |= {"max_tokens": LONG, "stream_options": {"include_usage": True}}
        headers = {"authorization": f"Bearer {key}"}
        return asyncio.create_task(self.routers[router].stream(extra_headers=headers, **fields))

    def short(self, router=0):
        headers = {"authorization": "Bearer blue"}
        return asyncio.create_task(self.routers[router].chat(max_tokens=3, extra_headers=headers))

    async def has(self, running, waiting):
        def counts():
            states = [sequence.running for sequence in self.sequences]
            return states.count(True), states.count(False)

        await until(lambda: counts() == (running, waiting))

    def exchange(self):
        for number, router in enumerate(self.routers):
            router.service.peers.router = str(number)
            heartbeat = router.service.peers.heartbeat()
            router.service.peers.hear(heartbeat, self.table.exchange(heartbeat, now=0))

    def after(self, seconds):
        """Let the routers hear of each other, and act."""
        self.now += seconds
        for admission in self.admissions * 2:
            for _ in range(3):
                self.exchange()
            admission.pausing.review()

    async def is_full_again(self, slots):
        """Of long sequences, none of which is about to be paused."""

        def are_steady():
            self.exchange()
            running = [each for each in self.sequences if each.running]
            steady = [s for s in running if s.request.max_tokens == LONG and not s.interrupted_at]
            return len(running) == len(steady) == slots

        await until(are_steady)

    @property
    def sequences(self):
        return [each for admission in self.admissions for each in admission.pausing._sequences]

    @property
    def pauses(self):
        return sum(each.pauses + bool(each.interrupted_at) for each in self.sequences)


@pytest.fixture
async def cluster(serve, tmp_path, monkeypatch):
    engines = []
    (path := tmp_path / "keys.yaml").write_text(KEYS)

    async def start(slots=2, routers=1, lacking=(), review_every_s=3600):
        monkeypatch.setattr(pausing, "REVIEW_EVERY_S", review_every_s)
        engines.append(engine := SlottedEngine(slots))
        engine.card = replace(engine.card, capabilities=frozenset(Capability) - set(lacking))
        config = {"keys_file": str(path)}
        servers = [await serve(config, slots, engine) for _ in range(routers)]
        engine.script = lambda _: range(1000, 1000 + LONG)
        await until(lambda: all(server.service.fleet.admissions for server in servers))
        return Cluster(servers, engine)

    yield start
    for engine in engines:  # Or a failed test's server would wait for its streams.
        engine.finish.set()


async def assert_whole(cluster, answers):
    cluster.engine.finish.set()
    streams = await asyncio.gather(*answers)
    undisturbed = await cluster.long()
    for chunks in streams:
        assert joined(chunks) == joined(undisturbed)
        assert chunks[-1].usage == undisturbed[-1].usage


async def test_three_tokens_get_past_four_long_requests_on_two_slots(cluster, lines):  # noqa: F811
    cluster = await cluster(review_every_s=0.01)
    answers = [cluster.long() for _ in range(4)]
    await cluster.has(running=2, waiting=2)
    short = cluster.short()
    await cluster.has(running=2, waiting=3)
    cluster.after(4.9)
    assert cluster.pauses == 0
    cluster.now += 0.2
    assert (await short).usage.completion_tokens == 3
    await cluster.is_full_again(slots=2)
    assert len(cluster.engine.requests[-1].generated) == 1  # It went before the two that wait.
    await assert_whole(cluster, answers)
    await until(lambda: len(lines()) == 6)
    assert sorted((line["pauses"], line["failovers"]) for line in lines())[-2:] == [(0, 0), (1, 0)]


async def test_pauses_spend_no_retry(cluster):
    cluster = await cluster(slots=1)
    answer = cluster.long()
    for _ in range(MAX_RETRIES + 2):
        await cluster.has(running=1, waiting=0)
        short = cluster.short()
        await cluster.has(running=1, waiting=1)
        cluster.after(5)
        await short
        await cluster.is_full_again(slots=1)
    assert cluster.pauses == MAX_RETRIES + 2
    await assert_whole(cluster, [answer])


async def test_two_tenants_on_one_slot_take_ever_longer_turns(cluster):
    cluster = await cluster(slots=1)
    answers = [cluster.long()]
    await cluster.has(running=1, waiting=0)
    answers.append(cluster.long(key="blue"))
    await cluster.has(running=1, waiting=1)
    for before, turn_s in enumerate([5, 10, 10, 20, 20, 40]):
        cluster.after(turn_s - 1)
        assert cluster.pauses == before
        cluster.after(1)
        assert cluster.pauses == before + 1
        await cluster.is_full_again(slots=1)
    await assert_whole(cluster, answers)


@pytest.mark.parametrize(
    "fields", [{"extra_body": {"mirostat": 2}}, {"seed": 7}, {"presence_penalty": 1}]
)
async def test_what_cannot_resume_exactly_is_passed_over(cluster, fields):
    cluster = await cluster(lacking=[Capability.EXACT_RESUME])
    answers = [cluster.long()]
    await cluster.has(running=1, waiting=0)
    cluster.after(1)
    answers.append(cluster.long(**fields))  # As the newer, it would be the first choice.
    await cluster.has(running=2, waiting=0)
    short = cluster.short()
    await cluster.has(running=2, waiting=1)
    cluster.after(5)
    await short
    await assert_whole(cluster, answers)
    resumed = [request.id for request in cluster.engine.requests if request.generated]
    assert resumed == [cluster.engine.requests[0].id]


@pytest.mark.parametrize("on_routers", [(0, 0, 0, 0), (0, 1, 0, 1), (0, 0, 1, 1)])
async def test_the_slot_may_be_another_routers(cluster, on_routers):
    """The four come before the routers hear of each other, so some wait in the engine's queue."""
    cluster, answers = await cluster(routers=2), []
    for count, router in enumerate(on_routers, 1):
        answers.append(cluster.long(router))
        await cluster.has(running=min(count, 2), waiting=max(count - 2, 0))
    cluster.after(0)
    short = cluster.short(router=1)
    await cluster.has(running=2, waiting=3)
    # One pause for each sequence that is ahead in the engine's queue, and one for itself.
    for _ in range(1 + sum(on_routers)):
        cluster.after(5)
        await cluster.is_full_again(slots=2)
    assert (await short).usage.completion_tokens == 3
    assert cluster.pauses == 1 + sum(on_routers)
    await assert_whole(cluster, answers)
