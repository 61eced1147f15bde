"""Caches between llama.cpp replicas on Ray. The tests share a server, and run in this order."""

import asyncio

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import SMALL_MODEL
from tests.models import small_gguf
from tests.serving import serving, wait_for

POOL = {"engine": "llamacpp", "threads": 1, "max_sequences": 4}
PREFILL = POOL | {"role": "prefill"}


def config(*pools):
    model = {"name": "chat", "source": SMALL_MODEL, "context_length": 8192, "pools": list(pools)}
    return {"models": [model | {"min_prefill_tokens": 256}]}


def document(number):
    text = " ".join(f"Item {n} of list {number} is {n * 7}." for n in range(40))
    return [{"role": "user", "content": f"{text} Count from 1 to 1000."}]


def counter(server, name, **labels):
    page = httpx.get(f"{server.url}/metrics", timeout=30).text
    samples = (each for family in text_string_to_metric_families(page) for each in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def loaded(server, source):
    return counter(server, "tokenyard_kv_loaded_tokens_total", source=source)


def usage(server, number):
    reply = server.client.chat.completions.create(
        model="chat", messages=document(number), max_tokens=4
    )
    return reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module")
def server():
    small_gguf()
    with serving(config(POOL, PREFILL)) as started:
        yield started


def test_a_long_prompt_is_read_once_in_the_prefill_pool(server):
    wait_for(lambda: server.pool("chat", "prefill")["ready"])
    tokens, cached = usage(server, 0)
    assert cached == 0  # It was computed for this request, though elsewhere.
    assert counter(server, "tokenyard_remote_prefills_total", outcome="done") == 1
    assert wait_for(lambda: loaded(server, "peer")) == tokens - 1
    wait_for(lambda: (server.pool("chat", "llamacpp")["cached_tokens"] or {}).get("engine"))
    assert usage(server, 0) == (tokens, tokens - 1)
    assert counter(server, "tokenyard_remote_prefills_total") == 1


def test_a_client_does_not_notice_that_the_prefill_pool_has_died(server):
    (reader,) = (replica for replica in server.replicas() if replica["pool"] == "prefill")
    psutil.Process(reader["pid"]).kill()
    assert usage(server, 1)[0] > 256
    assert counter(server, "tokenyard_remote_prefills_total", outcome="done") == 1


async def test_a_restart_takes_streams_and_hot_prefixes_along(server):
    await asyncio.to_thread(server.apply, config(POOL))
    (old,) = server.replicas()
    async with server.async_client() as client:
        stream = await client.chat.completions.create(
            model="chat", messages=document(2), stream=True, extra_body={"ignore_eos": True}
        )
        chunks = []

        async def read():
            async for chunk in stream:
                chunks.append(chunk)

        def restart():
            wait_for(lambda: chunks)
            before = loaded(server, "peer")
            server.apply(config(POOL | {"max_sequences": 3}))
            wait_for(lambda: not psutil.pid_exists(old["pid"]))
            wait_for(lambda: loaded(server, "peer") > before)
            count = len(chunks)
            wait_for(lambda: len(chunks) > count)

        reading = asyncio.create_task(read())
        await asyncio.to_thread(restart)
        assert not reading.done()
        reading.cancel()
        await stream.close()
    counts = [counter(server, f"tokenyard_{name}_total") for name in ("handovers", "failovers")]
    assert counts == [1, 0]
    tokens, cached = usage(server, 0)
    assert cached > tokens - 64
