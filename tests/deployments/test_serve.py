"""`tokenyard serve` with a real model and the official client, on each installed engine."""

import asyncio
import json
import os
import re
import signal
from contextlib import nullcontext
from importlib.util import find_spec

import httpx
import jsonschema
import openai
import psutil
import pytest

from tests.conftest import SMALL_MODEL
from tests.serving import alive, run, serving, wait_for

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
BOOKING = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "nights": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "nights"],
    "additionalProperties": False,
}
BOOK = {"type": "function", "function": {"name": "book_room", "parameters": BOOKING}}


def vllm_pool():
    import torch

    return {"gpus": int(bool(torch.version.cuda)), "engine_args": {"block_size": 32}}


@pytest.fixture(scope="module", params=["llamacpp", "vllm"])
def server(request):
    engine = request.param
    if not find_spec("llama_cpp" if engine == "llamacpp" else "vllm"):
        pytest.skip(f"{engine} is not installed")
    pool = {"engine": engine, "threads": 1, "max_sequences": 8} | (
        vllm_pool() if engine == "vllm" else {}
    )
    model = {"name": "chat", "source": SMALL_MODEL, "context_length": 1024, "pools": [pool]}
    with serving({"models": [model]}) as started:
        yield started


def chat(server, **fields):
    defaults = {"model": "chat", "messages": FRANCE, "temperature": 0, "max_tokens": 40}
    return server.client.chat.completions.create(**defaults | fields)


def test_it_answers_and_says_who_did(server):
    raw = server.client.chat.completions.with_raw_response.create(
        model="chat", messages=FRANCE, temperature=0, max_tokens=20
    )
    assert "Paris" in raw.parse().choices[0].message.content
    (replica,) = server.replicas()
    assert raw.headers["x-tokenyard-replica"] == replica["id"]
    assert psutil.Process(replica["pid"]).is_running()
    assert "tool calls as hermes" in server.log


@pytest.mark.parametrize("route", ["/health", "/ready", "/v1/models", "/nothing"])
def test_every_reply_has_one_request_id(server, route):
    assert len(httpx.get(server.url + route).headers.get_list("x-request-id")) == 1
    echoed = httpx.get(server.url + route, headers={"x-request-id": "from-the-gateway"})
    assert echoed.headers["x-request-id"] == "from-the-gateway"


async def test_more_streams_at_once_than_it_has_slots(server):
    async def stream(client, number):
        chunks = await client.chat.completions.create(
            model="chat",
            messages=[{"role": "user", "content": f"Describe the number {number}."}],
            max_tokens=12,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        *_, finish, usage = [chunk async for chunk in chunks]
        return finish.choices[0].finish_reason, usage.usage.completion_tokens

    async with server.async_client() as client:
        endings = await asyncio.gather(*(stream(client, number) for number in range(20)))
    assert endings == [("length", 12)] * 20


def test_a_repeated_prompt_comes_from_the_cache_and_a_seed_repeats(server):
    messages = [{"role": "user", "content": "Seeds. " * 40 + "Name a flower."}]
    fields = {"messages": messages, "temperature": 1, "max_tokens": 12}
    first = chat(server, n=3, seed=5, **fields)
    again, same, other = (chat(server, seed=seed, **fields) for seed in (5, 5, 6))
    assert [choice.index for choice in first.choices] == [0, 1, 2]
    assert first.usage.prompt_tokens_details.cached_tokens < 40
    assert again.usage.prompt_tokens_details.cached_tokens >= again.usage.prompt_tokens - 32
    assert again.choices[0].message == same.choices[0].message != other.choices[0].message


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(server, max_tokens):
    prompt = "1, 2, 3, 4, 5,"
    reply = server.client.completions.create(
        model="chat", prompt=prompt, echo=True, logprobs=2, max_tokens=max_tokens, temperature=0
    )
    text, logprobs = reply.choices[0].text, reply.choices[0].logprobs
    assert text == "".join(logprobs.tokens) == (prompt + " 6" if max_tokens else prompt)
    assert logprobs.token_logprobs[0] is None
    assert logprobs.token_logprobs[-1] > -1
    assert [text[at] for at in logprobs.text_offset] == [token[0] for token in logprobs.tokens]


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_the_engine(server, stream):
    body = {"messages": STORY, "ignore_eos": True, "stream": stream, "n": 8}
    with (
        pytest.raises(httpx.ReadTimeout) if not stream else nullcontext(),
        httpx.stream(
            "POST", f"{server.url}/v1/chat/completions", json=body, timeout=20 if stream else 2
        ) as reply,
    ):
        next(reply.iter_lines())
    wait_for(lambda: server.status()["models"][0]["running"] == 0, timeout=10)
    # All eight slots were taken for a thousand tokens each, so this answer shows them freed.
    assert chat(server, max_tokens=1, timeout=10).choices


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "book_room"}}]
)
def test_a_forced_call_is_valid(server, choice, seed):
    fields = {"temperature": 1, "seed": seed, "max_tokens": 120, "parallel_tool_calls": False}
    reply = chat(server, tools=[BOOK], tool_choice=choice, **fields).choices[0]
    (call,) = reply.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), BOOKING)
    assert reply.finish_reason == "tool_calls"


def test_a_schema_through_the_clients_own_parser(server):
    from typing import Literal

    from pydantic import BaseModel

    class Capital(BaseModel):
        city: Literal["Paris", "Lyon"]
        large: bool

    reply = server.client.chat.completions.parse(
        model="chat", messages=FRANCE, response_format=Capital
    )
    assert isinstance(reply.choices[0].message.parsed, Capital)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}-[a-c]{2}"}, r"\d{3}-[a-c]{2}"),
        ({"choice": ["yes", "no 🦩"]}, "yes|no 🦩"),
        ({"grammar": 'root ::= "(" [0-9] ")"'}, r"\(\d\)"),
        ({"grammar": 'start: "a" /[xy]/'}, "a[xy]"),
    ],
)
def test_constraints(server, constraint, pattern):
    choice = chat(server, extra_body=constraint).choices[0]
    assert re.fullmatch(pattern, choice.message.content)
    assert choice.finish_reason == "stop"


def test_a_prompt_past_the_context_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="1024"):
        chat(server, messages=[{"role": "user", "content": " word" * 2000}])


def test_check_passes_it(server):
    result = run("check", server.url)
    assert (result.returncode, result.stdout.count("pass")) == (0, 6), result.stdout


def test_status_and_bench_read_it(server):
    assert str(server.replicas()[0]["pid"]) in run("status", server.url).stdout
    result = run("bench", server.url, "-c", 2, "--rounds", 1, "--output-tokens", 4)
    assert result.returncode == 0, result.stderr


def test_a_taken_port_is_one_line(server):
    result = run("serve", SMALL_MODEL, "--port", server.url.rpartition(":")[2])
    assert result.returncode == 1
    assert re.fullmatch(r"error: Cannot listen on .* in use.*--port.*\n", result.stderr)


def test_it_holds_no_connection_beyond_loopback(server):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    peers = {c.raddr.ip for p in processes if alive(p) for c in p.net_connections() if c.raddr}
    assert peers
    assert peers <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_ctrl_c_leaves_no_process(server):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    os.killpg(server.process.pid, signal.SIGINT)
    assert server.process.wait(60) == 0
    assert len(processes) > 5
    assert not list(filter(alive, processes))
