"""Prefixes between two engines on the real llama.cpp."""

import asyncio
import pickle

import pytest

from cluster.errors import UnavailableError
from cluster.protocol.engine import Sampling
from tests.worker.llamacpp.answers import answer, request, words
from tests.worker.llamacpp.tiny import END_OF_MESSAGE
from worker.llamacpp.prefix_cache import peers
from worker.pace import Pace

PROMPT = words(1, 700)


class Link:
    """Takes one engine's questions to another, until it has carried so many."""

    def __init__(self, asking, asked, lasts=1000):
        self.lasts, self.questions, self._asked = lasts, 0, asked
        asking.cache.connect(self._ask)

    async def _ask(self, address, question):
        self.questions += 1
        if self.questions > self.lasts:
            raise UnavailableError("It is gone.")
        return pickle.loads(pickle.dumps(await self._asked.cache.answer(question)))


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma4", "gpt-oss", "mamba"])
async def test_an_interrupted_stream_goes_on_elsewhere_with_its_cache(start, checked, architecture):
    old, new = start(architecture), start(architecture)
    Link(new, old)
    generated, stream = (), old.generate(request(PROMPT, 320, sampling=Sampling(seed=3)))
    # On the loop's thread, so that the sequence cannot finish first.
    record, interrupted = old._loop.scheduler.record, []

    def interrupting(chunks):
        record(chunks)
        if chunks[0].end > len(PROMPT) + 20 and not interrupted:
            interrupted.append(asyncio.run(old.interrupt("test")))

    old._loop.scheduler.record = interrupting
    with pytest.raises(UnavailableError):  # noqa: PT012
        async for batch in stream:
            generated += batch.ids
    length = len(generated) + 8
    await checked(new, PROMPT, architecture, length, generated=generated, kv_source="old")
    assert new.load().cache.loaded_tokens["peer"] == len(PROMPT) + len(generated) - 1


async def test_the_turn_after_a_remote_prefill_finds_a_checkpoint(start, checked):
    prefill, decode = start("qwen35"), start("qwen35")
    Link(decode, prefill)
    prompt = (*PROMPT, END_OF_MESSAGE, 7, 8, 9)
    await answer(prefill, request(prompt[:-1], 1))
    assert (await checked(decode, prompt, "qwen35", kv_source="prefill")).cached_tokens == 703
    following = (*PROMPT, END_OF_MESSAGE, *words(2, 50))
    assert (await checked(decode, following, "qwen35")).cached_tokens == 700


@pytest.mark.parametrize(("architecture", "kept"), [("llama", 512), ("qwen35", 0)])
async def test_a_peer_that_dies_midway_costs_a_recomputation(start, checked, architecture, kept):
    old, new = start(architecture), start(architecture)
    Link(new, old, lasts=2)
    await answer(old, request(PROMPT))
    assert (await checked(new, PROMPT, architecture, kv_source="old")).cached_tokens == kept
    assert new.load().cache.faults["peer"]


async def test_a_frozen_peer_is_not_waited_for(start, checked, monkeypatch):
    monkeypatch.setattr(peers, "_MOST_PATIENCE_S", 0.05)
    engine = start()
    engine.cache.connect(lambda *_: asyncio.Event().wait())
    assert (await checked(engine, PROMPT, kv_source="frozen")).cached_tokens == 0
    assert engine.load().cache.faults["peer"] == 1


@pytest.mark.parametrize(
    ("settings", "salt"), [({"kv_cache_type": "q8_0"}, ""), ({}, "another tenant")]
)
async def test_a_peer_has_nothing_for_another_format_or_tenant(start, checked, settings, salt):
    old, new = start(**settings), start()
    Link(new, old)
    await answer(old, request(PROMPT, cache_salt=salt))
    assert (await checked(new, PROMPT, kv_source="old")).cached_tokens == 0
    assert not any(new.load().cache.faults.values())


@pytest.mark.parametrize(("computing_s", "fetches"), [(1e-12, False), (10.0, True)])
async def test_a_prefix_is_fetched_only_if_that_is_quicker(start, computing_s, fetches):
    old, new = start(kv_tokens=2048), start()
    Link(new, old)
    for prompt in PROMPT, words(2, 700):
        await answer(old, request(prompt))
    await answer(new, request(PROMPT, kv_source="old"))  # Which measures the link.
    new._loop.prefill_pace.record(computing_s * 1e12, 10**12)
    reply = await answer(new, request(words(2, 700), kv_source="old"))
    assert bool(reply.cached_tokens) == fetches


def test_a_slow_link_is_tried_again_later():
    pace = Pace(lasts_s=0)
    pace.record(100, 1)
    assert pace.seconds_per_token is None


async def test_a_new_replica_takes_the_hottest_prefixes_first(start, checked):
    old, new = start(kv_tokens=2048), start(memory_tier=400_000)  # It copies five blocks.
    Link(new, old)
    hot = words(3, 256)
    for prompt in hot + words(4, 70), hot + words(5, 70), PROMPT:
        await answer(old, request(prompt))
    await new.cache.warm(["old"])
    assert (await checked(new, hot + words(6, 70))).cached_tokens == 256
    assert (await checked(new, PROMPT)).cached_tokens == 64
