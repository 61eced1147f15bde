"""Many large requests at once, and bodies that are far larger once parsed."""

import asyncio
import gc
import json
import tracemalloc
from contextlib import suppress

import pytest

from cluster.errors import BodyTooLargeError, RequestError
from router.api import memory
from router.api.body_size import estimated_size
from router.api.common.body import parse_body
from router.api.common.chat_request import ChatRequest
from tests.router.api.conftest import HELLO, until
from tests.scripted import counting

MIB = 1024 * 1024
CHAT = "/v1/chat/completions"
# Bodies have 8 MiB of this, of which large ones 6. The 16 MiB for any request hold two of LARGE.
LIMITS = {"max_request_memory_bytes": 32 * MIB}
LARGE = json.dumps({"messages": HELLO, "ignored": "x" * 1_000_000}).encode()


@pytest.fixture
async def stuck(serve):
    """Starts a server whose answers go on until their clients leave."""

    async def start(**limits):
        server = await serve({"limits": LIMITS | limits})
        server.engine.script, server.engine.step_s = counting, 0.02
        return server

    return start


def send_large(server, times):
    return [asyncio.create_task(server.http.post(CHAT, content=LARGE)) for _ in range(times)]


async def leave(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_large_requests_take_turns_and_small_ones_pass_them(stuck):
    server = await stuck()
    first = send_large(server, 2)
    await until(lambda: server.engine.running == 2)
    more = send_large(server, 9)
    await until(lambda: sum(task.done() for task in more) >= 3)
    for reply in (task.result() for task in more if task.done()):
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert "max_request_memory_bytes" in reply.text
    assert (await server.post(max_tokens=1)).status_code == 200
    assert (len(server.engine.requests), server.engine.running) == (3, 2)
    await leave(first)
    await until(lambda: len(server.engine.requests) == 5)
    await leave(more)
    await until(lambda: not server.engine.running)
    server.say("Hi")
    assert {r.status_code for r in await asyncio.gather(*send_large(server, 5))} == {200}


async def test_waiting_for_memory_has_an_end(stuck):
    server = await stuck(queue_timeout_s=0.2)
    first = send_large(server, 2)
    await until(lambda: server.engine.running == 2)
    assert (await server.http.post(CHAT, content=LARGE)).status_code == 429
    await leave(first)


async def test_a_request_larger_than_the_limit_runs_alone(serve):
    server = await serve({"limits": {"max_request_memory_bytes": MIB}})
    assert (await server.http.post(CHAT, content=LARGE)).status_code == 200


async def test_stalled_uploads_give_way(serve, monkeypatch):
    monkeypatch.setattr(memory, "SLOW_UPLOAD_S", 0)
    server = await serve({"limits": LIMITS})
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(LARGE)}\r\n\r\n"
    stalled = []
    for _ in range(8):
        stalled.append(await asyncio.open_connection("127.0.0.1", server.http.base_url.port))
        stalled[-1][1].write(head.encode() + LARGE[:-1])
        assert (await server.http.post(CHAT, content=LARGE)).status_code == 200
    assert b" 408 " in await stalled[0][0].readline()
    reader, writer = stalled[-1]
    writer.write(LARGE[-1:])
    assert b" 200 " in await reader.readline()
    for _, writer in stalled:
        writer.close()


async def test_background_responses_and_their_history_count(stuck):
    server = await stuck(queue_timeout_s=0.2)
    body = {"input": "Hi", "background": True, "ignored": "x" * 1_000_000}
    replies = [await server.http.post("/v1/responses", json=body) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    turns = [{"role": role, "content": "x " * 100_000} for role in ("user", "assistant")]
    body = {"input": turns + HELLO, "truncation": "auto", "max_output_tokens": 16}
    await server.client.responses.cancel(replies[0].json()["id"])
    long = (await server.http.post("/v1/responses", json=body)).json()
    again = send_large(server, 1)
    await until(lambda: server.engine.running == 2)
    body |= {"input": "Hi", "previous_response_id": long["id"]}
    assert (await server.http.post("/v1/responses", json=body)).status_code == 429
    await leave(again)
    await server.client.responses.cancel(replies[1].json()["id"])
    assert (await server.http.post("/v1/responses", json=body)).status_code == 200
    await server.service.close()


async def test_a_refused_request_is_freed_without_a_collection(server):
    body = json.dumps({"messages": [{"role": "user", "content": "a b " * 250_000}]}).encode()
    await server.http.post(CHAT, content=body)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(6):
            assert (await server.http.post(CHAT, content=body)).status_code == 400
        ours = tracemalloc.Filter(True, "*/router/*"), tracemalloc.Filter(True, "*/json/*")
        held = sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 2 * len(body)


SHAPES = {
    "text": [{"role": "user", "content": "a,b\n" * 100_000}],
    "wide text": [{"role": "user", "content": "ab " * 100_000 + "🦙"}],
    "turns": [{"role": "user", "content": "Hi"}] * 5000,
    "parts": [{"role": "user", "content": [{"type": "text", "text": "Hi"}] * 5000}],
    "faulty objects": [{}] * 20_000,
    "faulty numbers": [1] * 50_000,
    "arrays": [[]] * 50_000,
}


@pytest.mark.parametrize("messages", SHAPES.values(), ids=SHAPES)
def test_parsing_takes_no_more_than_its_estimate(messages):
    body = json.dumps({"messages": messages}, ensure_ascii=False, separators=",:").encode()
    tracemalloc.start()
    with suppress(RequestError):
        parse_body(body, ChatRequest).task()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak + len(body) < estimated_size(body, 512 * MIB)


def test_too_many_values_are_refused_unparsed_but_not_their_like_in_text():
    values = [{}] * 100_000
    with pytest.raises(BodyTooLargeError, match="too many JSON values"):
        estimated_size(json.dumps(values).encode(), 16 * MIB)
    assert estimated_size(json.dumps(['\\"', json.dumps(values)]).encode(), 16 * MIB)
