"""Text far past the context, on every route: how much of it the tokenizer is given."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from router.tokenizer.windows import WINDOW
from tests.router.api.conftest import HELLO, until
from tests.scripted import anyone

CSV = "".join(f"{n},Oslo,{n % 97}.5,rain\n" for n in range(100_000))
PASTED = [{"role": "user", "content": CSV}]


def count_reading(tokenizer, monkeypatch):
    """A list that gets the number of characters in each call to the tokenizer's library."""
    read, encode = [], tokenizer._encode

    def counting(texts):
        read.append(sum(map(len, texts)))
        return encode(texts)

    monkeypatch.setattr(tokenizer, "_encode", counting)
    return read


@pytest.fixture
async def read(server, monkeypatch):
    served = await server.service.models.open(anyone(), None)
    return count_reading(served.model.tokenizer, monkeypatch)


ROWS = [{"role": ("user", "assistant")[n % 2], "content": f"{n} " * 80} for n in range(5001)]
REFUSED = {
    "chat": ("/v1/chat/completions", {"messages": PASTED}),
    "uncached": ("/v1/chat/completions", {"messages": PASTED, "cache_prompt": False}),
    "many turns": ("/v1/chat/completions", {"messages": ROWS}),
    "completion": ("/v1/completions", {"prompt": CSV}),
    "many prompts": ("/v1/completions", {"prompt": ["Hi", *[CSV[:20_000]] * 127]}),
    "response": ("/v1/responses", {"input": CSV}),
    "background": ("/v1/responses", {"input": CSV, "background": True}),
    "message": ("/v1/messages", {"messages": PASTED, "max_tokens": 1}),
    "generate": ("/generate", {"inputs": CSV}),
    "too little cut": ("/generate", {"inputs": CSV, "parameters": {"truncate": 10**6}}),
    "inspection": ("/v1/inspect", {"prompt": CSV}),
}


@pytest.mark.parametrize(("path", "body"), REFUSED.values(), ids=REFUSED)
async def test_it_is_refused_after_one_window(server, read, path, body):
    reply = await server.http.post(path, json=body)
    assert reply.status_code in (400, 422)
    assert "maximum context length is 2048" in reply.text
    assert sum(read) < 2 * WINDOW


@pytest.mark.parametrize(
    ("path", "body"), [("/tokenize", {"inputs": CSV}), ("/v1/render", {"messages": PASTED})]
)
async def test_a_list_of_tokens_has_a_limit(server, read, path, body):
    assert "more than the 262144 tokens" in (await server.http.post(path, json=body)).text
    assert sum(read) < len(CSV) / 4


async def test_truncation_drops_it_or_refuses_it_unread(server, read):
    answer = {"role": "assistant", "content": "Yes?"}
    reply = await server.post(messages=[*PASTED, answer, *HELLO], truncation="auto")
    assert reply.json()["dropped_messages"] == 2
    reply = await server.post(messages=[*HELLO, answer, *PASTED], truncation="auto")
    assert reply.json()["error"]["code"] == "context_length_exceeded"
    assert sum(read) < 8 * WINDOW


async def test_only_its_end_is_read_to_keep_its_end(server, read):
    await server.http.post("/generate", json={"inputs": CSV, "parameters": {"truncate": 100}})
    assert sum(read) < 2 * WINDOW
    assert list(server.request.prompt) == server.tokenizer.encode(CSV[-1000:])[-100:]


async def test_it_is_counted_a_window_at_a_time(server, read):
    async def count(text):
        body = {"messages": [{"role": "user", "content": text}]}
        reply = await server.http.post("/v1/messages/count_tokens", json=body)
        return reply.json()["input_tokens"]

    row = "12,Oslo,3.5,rain\n"
    one, two, many = [await count(row * times) for times in (1, 2, 10_001)]
    assert many == one + 10_000 * (two - one)
    assert max(read) < 2 * WINDOW


async def test_a_cut_text_keeps_its_first_token(server, monkeypatch):
    served = await server.service.models.open(anyone(), None)
    end = served.model.tokenizer.encode(CSV[-100:])[-9:]
    monkeypatch.setattr(served.model.tokenizer, "leading_ids", [1])
    await server.http.post("/generate", json={"inputs": CSV, "parameters": {"truncate": 10}})
    assert list(server.request.prompt) == [1, *end]


async def test_vast_texts_leave_threads_for_small_ones(server, monkeypatch):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
    tokenizer = (await server.service.models.open(anyone(), None)).model.tokenizer
    encode, stuck, go_on = tokenizer._encode, [], threading.Event()

    def slow_on_csv(texts):
        if "Oslo" in texts[-1]:
            stuck.append(True)
            go_on.wait()
        return encode(texts)

    monkeypatch.setattr(tokenizer, "_encode", slow_on_csv)
    vast = asyncio.gather(*(server.post(messages=PASTED) for _ in range(2)))
    try:
        await until(lambda: len(stuck) == 2)
        assert (await server.post()).status_code == 200
    finally:
        go_on.set()
    assert [reply.status_code for reply in await vast] == [400, 400]
