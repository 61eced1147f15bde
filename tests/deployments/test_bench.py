import asyncio
import json
import socket
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
import typer
from aiohttp import web
from typer.testing import CliRunner

from deployments.bench.client import Failure, Server, Stream
from deployments.bench.command import bench
from deployments.bench.figures import Round, Spread, summarize


@dataclass
class Peer:
    """A chat server that sends two tokens a chunk, and can spoil its sixth answer."""

    log: list
    fault: str | None = None
    key: str | None = None
    gather: int = 1  # It answers only when this many requests are open.
    url: str = ""
    bodies: list = field(default_factory=list)
    open: int = 0
    most_open: int = 0

    def __post_init__(self):
        self.barrier = asyncio.Barrier(self.gather)
        self.released = asyncio.Event()

    @web.middleware
    async def guard(self, request, handler):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.Response(status=401, text="No\nkey \x1b[31m")
        return await handler(request)

    async def models(self, _):
        ids = [] if self.fault == "no models" else ["first", "second"]
        return web.json_response({"data": [{"id": name} for name in ids]})

    async def chat(self, request):
        self.bodies.append(body := await request.json())
        self.log.append(self.url)
        fault = self.fault if len(self.bodies) == 6 else None
        if fault == "refusal":
            return web.Response(status=429, text="busy")
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        await self.barrier.wait()
        self.open -= 1
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b": keep-alive\n\n")
        for event in events(body["max_tokens"], fault):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        if fault == "silence":
            await self.released.wait()
        elif fault == "reset":
            request.transport.abort()
        else:
            await response.write(b"data: [DONE]\n\n")
        return response


def events(tokens, fault):
    start = [{"choices": [{"delta": {"role": "assistant", "content": ""}}]}]
    start += [{"choices": [{"delta": {"content": "a b"}}], "usage": None}] * (tokens // 2)
    finish = {"choices": [{"delta": {}, "finish_reason": "length"}]}
    usage = {"choices": [], "usage": {"completion_tokens": tokens - (fault == "short")}}
    endings = {
        "cut": [usage],
        "reset": [],
        "silence": [],
        "no usage": [finish],
        "error": [{"error": {"message": "engine died"}}, finish, usage],
        "garbage": [[1, 2], finish, usage],
    }
    return start + endings.get(fault, [finish, usage])


@pytest.fixture
async def start_peer():
    started, log = [], []

    async def start(**fields):
        peer = Peer(log, **fields)
        app = web.Application(middlewares=[peer.guard])
        app.add_routes(
            [web.get("/v1/models", peer.models), web.post("/v1/chat/completions", peer.chat)]
        )
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        peer.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        started.append((peer, runner))
        return peer

    yield start
    for peer, runner in started:
        peer.released.set()
        await runner.cleanup()


async def invoke(line):
    app = typer.Typer()
    app.command()(bench)
    return await asyncio.to_thread(CliRunner().invoke, app, line)


def prompts(peer):
    return [body["messages"][0]["content"] for body in peer.bodies]


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
async def test_it_sends_unique_prompts_of_fixed_length_to_the_first_model(start_peer, suffix):
    peer = await start_peer()
    result = await invoke(f"{peer.url}{suffix} -c 1 -c 3 --rounds 2 --output-tokens 10 --json")
    rows = json.loads(result.stdout)["results"]
    assert result.exit_code == 0
    assert [(row["concurrency"], row["requests"]) for row in rows] == [(1, 8), (3, 12)]
    assert len(set(prompts(peer))) == len(peer.bodies) == 3 + 8 + 12
    for body in peer.bodies[3:]:
        assert (body["model"], body["max_tokens"], body["temperature"]) == ("first", 10, 0)
        assert body["ignore_eos"]


async def test_it_keeps_exactly_the_asked_number_of_streams_open(start_peer):
    peer = await start_peer(gather=120)  # More than aiohttp's default pool.
    result = await invoke(f"{peer.url} -c 120 --rounds 1 --output-tokens 2")
    assert (result.exit_code, peer.most_open) == (0, 120)


async def test_servers_take_turns_on_the_same_prompts(start_peer):
    one, two = await start_peer(), await start_peer()
    result = await invoke(f"{one.url} {two.url} -c 1 --requests 1 --rounds 3")
    assert one.log[2:] == [one.url, two.url, two.url, one.url, one.url, two.url]
    assert prompts(one) == prompts(two)
    assert all(text in result.stdout for text in (two.url.removeprefix("http://"), "1.00", "0/3"))


async def test_model_seed_and_temperature_reach_the_server(start_peer):
    one, two = await start_peer(), await start_peer(key="secret")
    await invoke(f"{one.url} -c 1 --rounds 1")
    await invoke(f"{two.url} -c 1 --rounds 1 --seed 1 --temperature 0.7 --model m --api-key secret")
    assert {(body["model"], body["temperature"]) for body in two.bodies} == {("m", 0.7)}
    assert not set(prompts(one)) & set(prompts(two))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("refusal", "HTTP 429 busy"),
        ("cut", "without a finish reason"),
        ("reset", ""),
        ("silence", "Timeout"),
        ("no usage", "no usage"),
        ("short", "63 tokens in place of 64"),
        ("error", "engine died"),
        ("garbage", "not in OpenAI's format"),
    ],
)
async def test_one_bad_stream_withholds_the_figures(start_peer, fault, reason):
    good, bad = await start_peer(), await start_peer(fault=fault)
    patience = 2 if fault == "silence" else 60
    result = await invoke(f"{good.url} {bad.url} -c 2 --json --timeout {patience}")
    first, second = json.loads(result.stdout)["results"]
    assert result.exit_code == 1
    assert (first["failures"], first["ratio"]) == ({}, 1)
    assert list(second["failures"].values()) == [1]
    assert (second["figures"], second["ratio"]) == (None, None)
    (line,) = result.stderr.splitlines()
    assert bad.url in line
    assert reason in line


@pytest.mark.parametrize(
    ("fields", "flags", "words"),
    [
        ({"key": "secret"}, "", "HTTP 401 No key [31m"),
        ({"key": "secret"}, "--model m", "completed no request: HTTP 401"),
        ({"fault": "no models"}, "", "lists no model"),
        ({}, "-c 8 --requests 4", "Raise --requests"),
    ],
)
async def test_a_run_that_cannot_start_says_why_in_one_line(start_peer, fields, flags, words):
    peer = await start_peer(**fields)
    result = await invoke(f"{peer.url} {flags}")
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (1, "")
    assert words in line


@pytest.mark.parametrize(("scheme", "words"), [("http://", "unreachable"), ("", "not a URL")])
async def test_an_unreachable_url_is_one_line(scheme, words):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = await invoke(f"{scheme}127.0.0.1:{deaf.getsockname()[1]}")
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert words in line


def test_figures_count_tokens_and_take_the_median_round():
    stream = Stream(tokens=11, arrivals=(0.1, 0.2, 0.6))
    slow = [Round(seconds, [stream, stream]) for seconds in (1, 22, 2)]
    fast = [Round(1, [stream, stream, Stream(11, (0.9, 1.0))])]
    first, second = summarize(2, [(Server("a", "m"), slow), (Server("b", "m"), fast)])
    assert (first.figures.tokens_per_second, first.figures.rounds) == (11, (22, 1, 11))
    assert first.figures.between_tokens_ms == Spread(50, 50)
    assert first.figures.between_chunks_ms.p99 == pytest.approx(400)
    assert second.figures.first_token_ms == Spread(100, 900)
    assert second.ratio == 3


def test_there_is_no_ratio_to_a_server_that_failed():
    failed, fine = [Round(1, [Failure("cut")])], [Round(1, [Stream(2, (0.1,))])]
    _, second = summarize(1, [(Server("a", "m"), failed), (Server("b", "m"), fine)])
    assert (second.figures.tokens_per_second, second.ratio) == (2, None)


def test_registering_the_command_loads_no_http_client():
    code = "import sys, deployments.bench.command; print('aiohttp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
