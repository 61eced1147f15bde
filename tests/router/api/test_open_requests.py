"""An operator lists and stops the requests of all routers."""

import asyncio
import json

import anthropic
import openai
import pytest
from typer.testing import CliRunner

from cluster.control.peer_sync import PeerTable
from deployments.cli import app
from router.pipelines import open_requests
from tests.models import embedding_folder
from tests.router.api.conftest import HELLO, until
from tests.router.api.test_embeddings import add_scripted
from tests.router.api.test_revocation import BODIES, waiting
from tests.telemetry.conftest import lines  # noqa: F401

KEYS = "keys: [{key: none, tenant: red, name: bot}, {key: boss, tenant: ops, operator: true}]"
BOSS = {"x-api-key": "boss"}
RED = {"x-api-key": "none"}
STOPPED = "An operator stopped this request"


@pytest.fixture
def start(serve, tmp_path):
    """Starts a router whose one slot hangs after the first token."""
    (path := tmp_path / "keys.yaml").write_text(KEYS)

    async def start(**config):
        server = await serve({"keys_file": str(path)} | config, slots=1)
        server.engine.hangs_after = 1
        return server

    return start


async def listed(server):
    return (await server.http.get("/requests", headers=BOSS)).raise_for_status().json()


async def stop(server, id, headers=BOSS):
    return (await server.http.post(f"/requests/{id}/stop", headers=headers)).status_code


async def stop_the_one(server):
    (request,) = (await listed(server))["requests"]
    assert await stop(server, request["id"]) == 200


async def test_only_an_operator_sees_whose_they_are_and_stops_them(start, lines):  # noqa: F811
    server = await start()
    stream = await server.chat(stream=True, user="ann", extra_headers={"x-request-id": "job"})
    chunk = await anext(stream)
    queued = asyncio.create_task(server.chat(extra_headers={"x-request-id": "job"}))
    await until(lambda: waiting(server))
    first, second = (await listed(server))["requests"]
    expected = {"tenant": "red", "key": "bot", "user": "ann", "client": "127.0.0.1"}
    expected |= {"request_id": "job", "response_id": chunk.id, "generated_tokens": 1}
    assert expected.items() <= first.items()
    assert (first["state"], second["state"]) == ("running", "waiting")
    assert first["prompt_tokens"] == second["prompt_tokens"] == len(server.request.prompt)

    assert (await server.http.get("/requests", headers=RED)).status_code == 403
    assert await stop(server, first["id"], RED) == 403
    assert await stop(server, second["id"]) == 200
    with pytest.raises(openai.PermissionDeniedError, match=STOPPED) as stopped:
        await queued
    assert stopped.value.code == "stopped_by_operator"
    await stop_the_one(server)
    with pytest.raises(openai.APIError, match=STOPPED):
        [chunk async for chunk in stream]
    await until(lambda: sum(line["reason"] == "operator" for line in lines()) == 2)
    assert {line["outcome"] for line in lines() if line["reason"] == "operator"} == {"cancelled"}
    assert [line["tenant"] for line in lines() if "/stop" in line["path"]] == ["red", "ops", "ops"]
    assert await stop(server, first["id"]) == 404
    assert await listed(server) == {"requests": [], "total": 0, "complete": True}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_no_api_shows_a_stopped_answer_as_finished(start, path, stream):
    server, body = await start(), BODIES[path] | {"stream": stream}
    asking = asyncio.create_task(server.http.post(path, json=body, headers=RED))
    await until(lambda: server.engine.steps)
    while not (await listed(server))["requests"][0]["generated_tokens"]:
        pass
    await stop_the_one(server)
    reply = await asking
    assert (reply.status_code, STOPPED in reply.text) == (200 if stream else 403, True)
    for ending in '"finish_reason":"', "message_stop", "response.completed", "[DONE]":
        assert ending not in reply.text
    await until(lambda: not server.engine.running)


async def test_anthropics_client_raises_and_a_background_response_fails(start):
    server = await start()
    async with (
        anthropic.AsyncAnthropic(base_url=server.url, api_key="none") as client,
        client.messages.stream(model="chat", messages=HELLO, max_tokens=9) as stream,
    ):
        await stop_the_one(server)
        with pytest.raises(anthropic.APIError, match=STOPPED):
            await stream.get_final_message()
    await until(lambda: not server.engine.running)
    while (await listed(server))["total"]:
        pass
    made = await server.client.responses.create(model="chat", input="Hi", background=True)
    await stop_the_one(server)
    await until(lambda: not server.service.store.writers)
    response = await server.client.responses.retrieve(made.id)
    assert (response.status, STOPPED in response.error.message) == ("failed", True)


async def test_embeddings_are_listed_and_stopped(serve):
    server = await serve(source=str(embedding_folder()))
    engine = await add_scripted(server, "first")
    engine.hangs_after = 0
    asking = asyncio.create_task(server.client.embeddings.create(model="chat", input="Hi"))
    await until(lambda: engine.running)
    await stop_the_one(server)
    with pytest.raises(openai.PermissionDeniedError, match=STOPPED):
        await asking


async def test_any_router_lists_and_stops_the_requests_of_all(start):
    routers, table = [await start(routers=2) for _ in range(2)], PeerTable()

    def exchange():
        heartbeats = []
        for number, server in enumerate(routers):
            server.service.peers.router = str(number)
            heartbeats.append(heartbeat := server.service.peers.heartbeat())
            server.service.peers.hear(heartbeat, table.exchange(heartbeat, now=0))
        return heartbeats

    async def coordinated(call):
        task = asyncio.create_task(call)
        await until(lambda: exchange() and task.done())
        return task.result()

    exchange()
    near, far = [await server.chat(stream=True, user=str(n)) for n, server in enumerate(routers)]
    reply = await coordinated(listed(routers[0]))
    by_user = {request["user"]: request["id"] for request in reply["requests"]}
    assert (set(by_user), reply["total"], reply["complete"]) == ({"0", "1"}, 2, True)
    assert await coordinated(stop(routers[0], by_user["1"])) == 200
    with pytest.raises(openai.APIError, match=STOPPED):
        [chunk async for chunk in far]
    assert [heartbeat.listing for heartbeat in exchange()] == [None, None]
    assert routers[0].engine.running == 1
    await near.close()


async def test_a_list_says_what_it_lacks(start, monkeypatch):
    monkeypatch.setattr(open_requests, "ANSWER_WITHIN_S", 0)
    monkeypatch.setattr(open_requests, "MOST_LISTED", 1)
    server = await start(routers=2)
    async with await server.chat(stream=True):
        queued = asyncio.create_task(server.chat())
        await until(lambda: waiting(server))
        reply = await listed(server)
        queued.cancel()
    assert [request["state"] for request in reply["requests"]] == ["running"]
    assert (reply["total"], reply["complete"]) == (2, False)


async def test_the_command_line_lists_and_stops_and_prints_no_escape_code(start):
    server = await start()

    def run(*args):
        return asyncio.to_thread(CliRunner().invoke, app, [*args, "--api-key", "boss"])

    stream = await server.chat(stream=True, user="\x1b[2J[red]\nann")
    table = (await run("requests", server.url)).output
    assert "\\x1b[2J[red]\\nann" in table
    assert "0 of 1" in (await run("requests", server.url, "--tenant", "ops")).output
    (request,) = json.loads((await run("requests", server.url, "--json")).output)["requests"]
    result = await run("stop", "gone", request["id"], "--url", server.url)
    assert (result.exit_code, f"Stopped {request['id']}." in result.output) == (1, True)
    with pytest.raises(openai.APIError, match=STOPPED):
        [chunk async for chunk in stream]
