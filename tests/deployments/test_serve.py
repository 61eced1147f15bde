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
from prometheus_client.parser import text_string_to_metric_families

from tests.acceptance.machine import gpus
from tests.acceptance.processes import LOOPBACK, remote_addresses
from tests.conftest import SMALL_MODEL
from tests.fleet import answers
from tests.models import small_folder
from tests.serving import alive, run, serving, wait_for
from tests.tiny_adapters import write_adapter
from worker.llamacpp.kernels.libraries import instruction_sets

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


def vllm_pool(**engine_args):
    import torch

    return {"gpus": int(bool(torch.version.cuda)), "engine_args": {"block_size": 32, **engine_args}}


@pytest.fixture(scope="module", params=["llamacpp", "vllm"])
def server(request, tmp_path_factory):
    engine = request.param
    if not find_spec("llama_cpp" if engine == "llamacpp" else "vllm"):
        pytest.skip(f"{engine} is not installed")
    pool = {"engine": engine, "threads": 1, "max_sequences": 8, "max_adapters": 1} | (
        vllm_pool() if engine == "vllm" else {}
    )
    model = {"name": "chat", "source": SMALL_MODEL, "context_length": 1024, "pools": [pool]}
    adapter = write_adapter(tmp_path_factory.mktemp("adapters") / "tuned", small_folder())
    with serving({"models": [model | {"adapters": {"tuned": str(adapter)}}]}) as started:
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
    # On llama.cpp the 12th token is a near tie, which falls by where in the cache its cells lie.
    fields = {"messages": messages, "temperature": 1, "max_tokens": 8}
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
    body = {"model": "chat", "messages": STORY, "ignore_eos": True, "stream": stream, "n": 8}
    patience = 20 if stream else 0.5 if gpus() else 2
    with (
        pytest.raises(httpx.ReadTimeout) if not stream else nullcontext(),
        httpx.stream(
            "POST", f"{server.url}/v1/chat/completions", json=body, timeout=patience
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


def test_a_tools_result_reaches_the_model(server):
    messages = [{"role": "user", "content": "Book a room in Oslo for 2 nights."}]
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 120}
    asked = chat(server, messages=messages, tools=[BOOK], **forced).choices[0].message
    (call,) = asked.tool_calls
    for colour in "green", "purple":
        result = {"role": "tool", "tool_call_id": call.id, "content": f"The room is {colour}."}
        question = {"role": "user", "content": "What colour is the room?"}
        turns = [*messages, asked, result, question]
        either = {"choice": ["The room is green.", "The room is purple."]}
        reply = chat(server, messages=turns, tools=[BOOK], tool_choice="none", extra_body=either)
        assert reply.choices[0].message.content == result["content"]


def test_logprobs_under_a_schema_are_the_models_own(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "booking", "schema": BOOKING}}
    fields = {"logprobs": True, "top_logprobs": 3}
    free = chat(server, max_tokens=1, **fields).choices[0].logprobs.content[0]
    held = chat(server, response_format=wanted, max_tokens=80, **fields).choices[0]
    jsonschema.validate(json.loads(held.message.content), BOOKING)
    positions = held.logprobs.content
    assert b"".join(bytes(it.bytes) for it in positions).decode() == held.message.content
    # After the mask, the only way to begin would be all but certain.
    assert positions[0].logprob < -3
    assert positions[0].top_logprobs[0].token == free.token


def test_an_adapter_changes_its_own_answers_alone(server):
    def scores(model):
        fields = {"prompt": "Once upon a time there was", "echo": True, "logprobs": 0}
        reply = server.client.completions.create(model=model, max_tokens=0, **fields)
        return reply.choices[0].logprobs.token_logprobs[1:]

    before, tuned, after = map(scores, ("chat", "tuned", "chat"))
    assert after == pytest.approx(before, abs=0.2)
    assert tuned != pytest.approx(before, abs=0.5)


def metric(server, name):
    text = httpx.get(f"{server.url}/metrics").raise_for_status().text
    samples = (it for family in text_string_to_metric_families(text) for it in family.samples)
    return sum(it.value for it in samples if it.name == f"tokenyard_{name}")


async def test_metrics_follow_the_engine(server):
    async def until(condition):
        await asyncio.to_thread(wait_for, condition)

    async def keep_busy(client):
        fields = {"messages": STORY, "max_tokens": 900, "extra_body": {"ignore_eos": True}}
        while True:  # A GPU may end an answer between two scrapes.
            await client.chat.completions.create(model="chat", n=8, **fields)

    assert metric(server, "slots") == 8
    tokens = metric(server, "generated_tokens_total")
    async with server.async_client() as client, asyncio.TaskGroup() as tasks:
        load = tasks.create_task(keep_busy(client))
        await until(lambda: metric(server, "running_sequences") == 8)
        await until(lambda: 0 < metric(server, "kv_usage_ratio") <= 1)
        load.cancel()
    await until(lambda: metric(server, "running_sequences") + metric(server, "kv_usage_ratio") == 0)
    await until(lambda: metric(server, "generated_tokens_total") > tokens)
    await until(lambda: metric(server, "time_to_first_token_seconds_count"))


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
    result = run("check", server.url, "--model", "chat")
    assert (result.returncode, result.stdout.count("pass")) == (0, 6), result.stdout


def test_status_and_bench_read_it(server):
    assert str(server.replicas()[0]["pid"]) in run("status", server.url).stdout
    result = run("bench", server.url, "-c", 2, "--rounds", 1, "--output-tokens", 4)
    assert result.returncode == 0, result.stderr


def test_status_names_the_cpu_kernels(server):
    pool, expected = server.pool("chat"), None
    if pool["engine"] == "llamacpp":
        expected = next(iter(instruction_sets()), "llamacpp")
        assert re.search(rf"q8_0 +{expected} +ready", run("status", server.url).stdout)
    assert pool["kernels"] == expected


def test_a_taken_port_is_one_line(server):
    result = run("serve", SMALL_MODEL, "--port", server.url.rpartition(":")[2])
    assert result.returncode == 1
    assert re.fullmatch(r"error: Cannot listen on .* in use.*--port.*\n", result.stderr)


def test_it_holds_no_connection_beyond_loopback(server):
    peers = remote_addresses(server.process.pid)
    assert peers
    assert peers <= LOOPBACK


async def test_answers_outlive_the_only_replica(server):
    """One kill under four streams, since a vLLM replica takes a minute or more to come back."""
    (replica,) = server.replicas()
    victim = psutil.Process(replica["pid"])
    processes = [victim, *victim.children(recursive=True)]
    begun = asyncio.Semaphore(0)
    others = answers.characters, answers.schema, answers.tool_call

    async def counting(client):
        # It begins last, so that it is under way at the kill however fast the engine is.
        for _ in others:
            await begun.acquire()
        call = client.completions.create(
            model="chat", prompt="1, 2, 3, 4,", temperature=0, max_tokens=120, **answers.STREAM
        )
        choices, finish, usage = await answers.read(call, lambda _: victim.kill())
        text = "".join(choice.text for choice in choices)
        assert "".join(f" {number}," for number in range(5, 50)).startswith(text)
        assert (finish, usage.completion_tokens, len(text)) == ("length", 120, 120)

    async with server.async_client() as client:
        await asyncio.gather(
            counting(client), *(answer(client, lambda _: begun.release()) for answer in others)
        )
    wait_for(lambda: metric(server, "failovers_total"))
    assert [it["pid"] != victim.pid for it in server.replicas()] == [True]
    # vLLM's engine is a process of its own, and would hold the GPU.
    wait_for(lambda: not any(map(alive, processes)))


def test_ctrl_c_leaves_no_process(server):
    processes = psutil.Process(server.process.pid).children(recursive=True)
    os.killpg(server.process.pid, signal.SIGINT)
    assert server.process.wait(60) == 0
    assert len(processes) > 5
    assert not list(filter(alive, processes))
