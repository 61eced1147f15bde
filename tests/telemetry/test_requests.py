"""What one router counts, logs and traces."""

import asyncio
import json
import logging

import pytest

from cluster.tracing import flush_spans
from deployments.serve.logs import SharedLog
from tests.models import embedding_folder
from tests.router.api.conftest import HELLO, WEATHER, until
from tests.router.api.test_embeddings import add_scripted
from tests.scripted import ScriptedEngine, anyone, counting
from tests.telemetry.conftest import GATEWAY_SPAN, TRACE_ID, TRACEPARENT, Scrape, attributes

KEYS = """
keys:
  - {key: red, tenant: red}
  - {key: slow, tenant: slow, requests_per_minute: 1}
  - {key: narrow, tenant: narrow, models: [other]}
  - {key: operator, tenant: operators, operator: true}
"""
CHAT = "/v1/chat/completions"


async def scrape(server):
    return Scrape(await server.http.get("/metrics", headers={"x-api-key": "operator"}))


async def logged(lines, count=1):
    await until(lambda: len(lines()) >= count)
    assert len(lines()) == count
    return lines()[-1]


def endless(server):
    server.engine.script, server.engine.step_s = counting, 0.01


async def test_every_api_counts_the_tokens_that_it_reports(server, lines):
    calls = {
        CHAT: {"messages": HELLO, "n": 2},
        "/v1/completions": {"prompt": "Hi", "stop": " there", "stream": True},
        "/v1/messages": {"model": "chat", "messages": HELLO, "max_tokens": 9},
        "/v1/responses": {"input": "Hi"},
        "/generate": {"inputs": "Hi"},
    }
    assert (await scrape(server))("generated_tokens_total", model="chat", tenant="default") == 0
    replies = [await server.http.post(path, json=body) for path, body in calls.items()]
    await logged(lines, 5)
    usage = replies[0].json()["usage"]
    assert [line["path"] for line in lines()] == list(calls)
    assert [line["generated_tokens"] for line in lines()] == [
        usage["completion_tokens"],
        2,
        4,
        4,
        4,
    ]
    assert lines()[0]["prompt_tokens"] == usage["prompt_tokens"]
    seen = await scrape(server)
    assert seen("requests_total") == seen("requests_total", outcome="ok", tenant="default") == 5
    assert seen("generated_tokens_total") == 22
    assert seen("prompt_tokens_total") == sum(line["prompt_tokens"] for line in lines())
    assert seen("inter_token_seconds_count") == 22 - 6
    for name in "time_to_first_token", "queue", "router", "request":
        assert seen(f"{name}_seconds_count", model="chat") == 5


async def test_ollamas_api_counts_too(server, lines):
    reply = await server.http.post("/api/chat", json={"model": "chat:latest", "messages": HELLO})
    line, seen = await logged(lines), await scrape(server)
    assert (line["path"], line["model"], line["generated_tokens"]) == ("/api/chat", "chat", 4)
    assert '"eval_count":4' in reply.text
    assert seen("requests_total", model="chat", outcome="ok") == 1


async def test_embeddings_count_too(serve, lines):
    server = await serve(name="mini", source=str(embedding_folder()))
    await add_scripted(server, "first")
    reply = await server.client.embeddings.create(model="mini", input=["Hi", "there"])
    line, seen = await logged(lines), await scrape(server)
    assert (line["outcome"], line["replica"], line["options"]) == ("ok", "first", {"inputs": 2})
    assert seen("prompt_tokens_total", model="mini") == reply.usage.prompt_tokens
    assert (seen("queue_seconds_count"), seen("time_to_first_token_seconds_count")) == (1, 0)


async def test_refusals_count_under_labels_that_no_client_chooses(serve, lines, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text(KEYS)
    server = await serve({"keys_file": str(keys), "limits": {"max_body_bytes": 20_000}})
    good = {"messages": HELLO}
    await server.http.post(CHAT, json=good, headers={"x-api-key": "slow"})
    long = {"messages": [{"role": "user", "content": "a " * 3000}]}
    cases = [
        ("secret", CHAT, good, 401, "", "", "unknown_key"),
        ("narrow", CHAT, good, 403, "", "narrow", "forbidden"),
        ("red", CHAT, good | {"model": "unheard"}, 404, "", "red", "unknown_model"),
        ("red", "/v1/nothing", good, 404, "", "red", "not_found"),
        ("red", CHAT, {"messages": "secret"}, 400, "", "red", "invalid"),
        ("red", CHAT, {"messages": "secret" * 5000}, 413, "", "red", "too_large"),
        ("red", CHAT, long, 400, "chat", "red", "context_length"),
        ("slow", CHAT, good, 429, "chat", "slow", "rate_limit"),
    ]
    for number, (key, path, body, status, model, tenant, reason) in enumerate(cases, 2):
        await server.http.post(path, json=body, headers={"x-api-key": key})
        line, seen = await logged(lines, number), await scrape(server)
        assert (line["status"], line["outcome"], line["reason"]) == (status, "refused", reason)
        assert seen("refusals_total", model=model, tenant=tenant, reason=reason) == 1
    assert seen("requests_total", outcome="refused") == len(cases)
    assert "secret" not in seen.text + json.dumps(lines())
    assert "unheard" not in seen.text
    assert (await server.http.get("/metrics", headers={"x-api-key": "red"})).status_code == 403


async def test_a_model_that_did_not_load_fails_under_its_own_name(serve, lines):
    server = await serve(source="./nowhere")
    await server.post()
    assert "nowhere" in (await logged(lines))["error"]
    seen = await scrape(server)
    assert seen("requests_total", model="chat", outcome="failed") == 1
    assert seen("pool_state", state="failed") == 1


async def test_a_queue_is_seen_while_it_stands_and_so_is_a_client_that_leaves(serve, lines):
    server = await serve({"limits": {"max_queue": 1}}, slots=1)
    endless(server)
    running = await server.chat(stream=True)
    waiting = asyncio.create_task(server.post(max_tokens=1))
    admission = (await server.service.models.open(anyone(), None)).admission
    await until(lambda: admission.waiting)
    assert (await server.post()).status_code == 429
    seen = await scrape(server)
    assert [seen("running_sequences"), seen("waiting_sequences"), seen("slots")] == [1, 1, 1]
    assert seen("generated_tokens_total") > 0
    await running.close()
    await waiting
    await logged(lines, 3)
    refused, left, waited = lines()
    assert [refused["reason"], left["reason"]] == ["overloaded", "disconnected"]
    assert waited["queue_s"] > refused["total_s"]
    assert waited["first_token_s"] > waited["queue_s"] + waited["router_s"]
    seen = await scrape(server)
    assert seen("generated_tokens_total") == left["generated_tokens"] + 1
    assert seen("running_sequences") + seen("waiting_sequences") == 0


async def test_a_failover_names_both_replicas_and_counts_no_token_twice(server, lines):
    endless(server)
    server.engine.dies_after = 3
    stream = await server.chat(stream=True, max_tokens=8)
    (balancer,) = (await server.service.models.open(anyone(), None)).admission.pools.values()
    balancer.pool.add("replica-2", ScriptedEngine(vocabulary=server.tokenizer.fingerprint))
    assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "length"
    line, seen = await logged(lines), await scrape(server)
    assert (line["replicas"], line["outcome"]) == (["replica-1", "replica-2"], "ok")
    assert (seen("failovers_total"), seen("generated_tokens_total")) == (1, 8)


async def test_a_stream_that_breaks_has_failed_whatever_its_status(serve, lines):
    server = await serve({"limits": {"wake_timeout_s": 0.01}})
    server.engine.dies_after = 2
    await server.post(stream=True)
    line = await logged(lines)
    assert (line["status"], line["outcome"], line["reason"]) == (200, "failed", "unavailable")


async def test_a_background_response_is_one_request_that_ends_with_its_answer(server, lines):
    endless(server)
    body, headers = {"input": "Hi", "background": True}, {"x-request-id": "job"}
    await server.http.post("/v1/responses", json=body, headers=headers)
    await until(lambda: server.engine.steps > 2)
    assert lines() == []
    await server.http.post("/v1/requests/job/stop")
    await logged(lines, 2)
    (line,) = (line for line in lines() if line["id"] == "job")
    assert (line["outcome"], line["reason"]) == ("cancelled", "stopped")
    assert line["generated_tokens"] > 1
    assert (await scrape(server))("requests_total") == 1
    await server.service.close()


async def test_broken_tool_calls(serve):
    server = await serve(tool_parser="hermes")
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo'
    for text in call + '"}}\n</tool_call>', call:
        server.say(text)
        await server.chat(tools=[WEATHER])
    seen = await scrape(server)
    assert (seen("tool_calls_total"), seen("broken_tool_calls_total")) == (1, 1)


@pytest.mark.parametrize("log_text", [False, True])
async def test_text_is_logged_only_when_asked_for(serve, lines, caplog, log_text):
    server = await serve({"telemetry": {"log_text": log_text}})
    server.say("Ostrich.")
    messages = [{"role": "user", "content": 'Emu\n"\u2028'}]
    await server.chat(messages=messages, stop="Kiwi", temperature=0, max_tokens=9, tools=[WEATHER])
    line, written = await logged(lines), caplog.messages[-1]
    options = {"temperature": 0, "max_tokens": 9, "stops": 1, "tools": 1, "tool_choice": "auto"}
    assert options.items() <= line["options"].items()
    assert written.isprintable()
    assert [word in written for word in ("Emu", "Ostrich", "get_weather")] == [log_text] * 3
    if log_text:
        assert (line["prompts"], line["answers"][0]["content"]) == ([server.prompt], "Ostrich.")


async def test_without_the_log_requests_still_count(serve, lines):
    server = await serve({"telemetry": {"log_requests": False}})
    await server.chat()
    assert ((await scrape(server))("requests_total"), lines()) == (1, [])


async def test_a_span_continues_the_gateways_trace_unless_that_is_unsampled(
    serve, lines, collector
):
    server = await serve({"telemetry": {"otlp_endpoint": collector.url, "log_text": True}})
    unsampled = {"traceparent": f"00-{'1' * 32}-{GATEWAY_SPAN}-00"}
    for headers in TRACEPARENT, unsampled, {"traceparent": "nonsense"}:
        await server.http.post(CHAT, json={"messages": HELLO}, headers=headers)
    await logged(lines, 3)
    await asyncio.to_thread(flush_spans)
    queue, request, _, fresh = collector.spans
    assert (request.name, queue.name) == (f"POST {CHAT}", "queue")
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE_ID, GATEWAY_SPAN)
    assert queue.parent_span_id == request.span_id
    assert attributes(request)["gen_ai.usage.output_tokens"] == 4
    assert "Hello" not in str(collector.spans)
    assert (fresh.trace_id.hex(), fresh.parent_span_id) == (lines()[2]["trace_id"], b"")


def test_routers_share_one_log_which_is_rotated(tmp_path):
    path = tmp_path / "requests.jsonl"
    logs = [SharedLog(path, max_bytes=15), SharedLog(path, max_bytes=15)]
    for number in range(10, 20):
        logs[number % 2].handle(logging.makeLogRecord({"msg": str(number)}))
    for log in logs:
        log.close()
    full, current = tmp_path.joinpath("requests.jsonl.1").read_text(), path.read_text()
    assert (full, current) == ("10\n11\n12\n13\n14\n15\n", "16\n17\n18\n19\n")
