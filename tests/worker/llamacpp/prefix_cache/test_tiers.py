"""Prefixes in memory and on disk, on the real llama.cpp with tiny random models."""

import asyncio
import errno
import os

import pytest

from cluster.errors import ConfigError
from cluster.protocol.kv_cache import Tier
from cluster.protocol.prefix import PrefixKeys
from tests.worker.llamacpp.answers import answer, request, words
from tests.worker.llamacpp.tiny import END_OF_MESSAGE, LAYERS, WINDOW, write_tiny
from worker.llamacpp.loading.planning import Disk
from worker.llamacpp.native.shape import Shape, measure

STATEFUL = [name for name in LAYERS if name not in ("llama", "qwen2vl")]
PROMPT = words(1, 700)


def message(seed, count):
    return (*words(seed, count), END_OF_MESSAGE)


def files(folder):
    return sorted(folder.glob("*/*/*/*"), key=lambda path: int(path.name.split("-")[1]))


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path / "kv", 2**30)


@pytest.fixture
async def stored(start, disk):
    """The next turn of a conversation that an engine has left on the disk."""
    engine = start(disk=disk)
    reply = await answer(engine, request(PROMPT))
    await engine.close()
    return (*PROMPT, *reply.ids, 5)


@pytest.mark.parametrize("architecture", LAYERS)
async def test_a_conversation_outlives_eviction_and_a_restart(start, checked, disk, architecture):
    engine = start(architecture)
    prompt = PROMPT + (await checked(engine, PROMPT, architecture)).ids
    await answer(engine, request(words(2, 1000)))
    assert (await checked(engine, prompt, architecture)).cached_tokens == len(prompt) - 1
    assert engine.load().cache.loaded_tokens["memory"] >= 640

    before = start(architecture, disk=disk)
    await checked(before, PROMPT, architecture)
    await before.close()
    after = start(architecture, disk=disk, memory_tier=0)
    assert (await checked(after, prompt, architecture)).cached_tokens == len(prompt) - 1
    assert after.load().cache.loaded_tokens == {"memory": 0, "disk": len(prompt) - 1, "peer": 0}
    assert not any(after.load().cache.faults.values())


@pytest.mark.parametrize("architecture", STATEFUL)
async def test_a_state_is_reused_from_the_ends_of_messages(start, checked, architecture):
    engine, system, reasoning = start(architecture), message(1, 150), (END_OF_MESSAGE, 7, 8)

    async def cached(*prompt):
        return (await checked(engine, prompt, architecture, 40)).cached_tokens

    first = system + message(2, 60)
    assert await cached(*first, *reasoning) == 0
    assert await cached(*system, *message(3, 60), *reasoning) == 150  # Another conversation.
    assert await cached(*first, *reasoning) == 211  # The same turn again.
    second = first + message(4, 30) + message(5, 60)  # The answer is back without its reasoning.
    assert await cached(*second, *reasoning) == 211
    assert await cached(*second, *message(6, 30), *message(7, 20)) == 303


@pytest.mark.parametrize("architecture", ["gemma3", "gpt-oss"])
async def test_many_sequences_on_one_prefix_fit_in_their_windows(start, checked, architecture):
    engine, system = start(architecture, max_sequences=16), message(1, 150)
    prompts = [system + message(n, 12) for n in range(32)]
    replies = await asyncio.gather(*(checked(engine, p, architecture, 3 * WINDOW) for p in prompts))
    assert sum(reply.cached_tokens >= 150 for reply in replies) == 31


def test_sliding_window_layers_take_only_their_window(tmp_path):
    def grown(architecture):
        footprint = measure(write_tiny(tmp_path / architecture, architecture), Shape(1, 8, 1))
        return footprint.cache_bytes(200_000) - footprint.cache_bytes(100_000)

    assert grown("gemma2") < 0.6 * grown("llama")  # One of its two layers has a window.


async def test_the_memory_tier_stays_within_its_size_and_keeps_the_start(start, checked):
    engine = start(memory_tier=200_000)  # Five blocks.
    for prompt in PROMPT, words(2, 1000):
        await answer(engine, request(prompt, 1, keep_prefix=prompt is PROMPT))
    assert 150_000 < engine.load().cache.stored_bytes["memory"] <= 200_000
    assert (await checked(engine, PROMPT)).cached_tokens == 320


async def test_blocks_are_reported_under_the_routers_keys(start, disk):
    async def tiers(engine):
        blocks = await engine.cache.blocks()
        return [blocks.get(key) for key in PrefixKeys(request(PROMPT)).keys[1:]]

    engine = start(disk=disk)
    await answer(engine, request(PROMPT))
    assert await tiers(engine) == [Tier.ENGINE] * 10
    await answer(engine, request(words(2, 1000)))
    assert await tiers(engine) == [Tier.MEMORY] * 10
    await engine.close()
    assert await tiers(start(disk=disk)) == [Tier.DISK] * 10


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({}, {"cache_salt": "another tenant"}),
        ({"kv_cache_type": "q8_0"}, {}),
        ({"architecture": "qwen2vl"}, {}),
    ],
)
async def test_what_differs_finds_nothing(start, disk, stored, settings, fields):
    reply = await answer(start(disk=disk, **settings), request(stored, **fields))
    assert reply.cached_tokens == 0


async def test_a_prompt_that_is_not_to_be_cached_is_not_written(start, disk):
    engine = start(disk=disk)
    await answer(engine, request(PROMPT, keep_prefix=False))
    await engine.close()
    assert not files(disk.path)


async def test_files_are_their_owners_alone(disk, stored):
    assert {path.stat().st_mode & 0o077 for path in disk.path.rglob("*")} == {0}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "spoil",
    [
        flip_a_bit,
        lambda path: os.truncate(path, 1000),
        lambda path: os.truncate(path, 0),
        lambda path: path.write_bytes(files(path.parents[3])[0].read_bytes()),
        lambda path: path.write_bytes(b"TYKV\x02" + path.read_bytes()[5:]),
    ],
)
async def test_a_bad_file_costs_a_recomputation_and_is_replaced(
    start, checked, disk, stored, spoil
):
    spoil(files(disk.path)[4])
    engine = start(disk=disk)
    assert (await checked(engine, stored)).cached_tokens == 4 * 64
    assert engine.load().cache.faults["read"] == 1
    await engine.close()
    assert (await checked(start(disk=disk), stored)).cached_tokens >= 704


async def test_another_users_files_are_not_used(start, checked, disk, stored, monkeypatch):
    engine = start(disk=disk)
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert (await checked(engine, stored)).cached_tokens == 0
    assert engine.load().cache.faults["read"]


async def test_a_full_disk_costs_only_a_counter(start, checked, disk, monkeypatch):
    def full(descriptor, mode):
        os.close(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = start(disk=disk)
    monkeypatch.setattr(os, "fdopen", full)
    await checked(engine, PROMPT)
    await engine.close()
    assert engine.load().cache.faults["write"] == 12
    assert not files(disk.path)


async def test_a_folder_that_cannot_be_made_is_named(start, disk):
    disk.path.write_text("a file")
    with pytest.raises(ConfigError, match=r"Not a directory\. Set kv_cache\.path"):
        start(disk=disk)
