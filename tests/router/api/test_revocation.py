"""What a key was doing ends when the key is revoked, and other keys' work goes on."""

import asyncio
import json
import re

import pytest

from router.tenants.keys import digest_of
from tests.router.api.conftest import HELLO, until

BLUE = "keys:\n  - {key: blue, tenant: team}\n"
AS_BLUE = {"authorization": "Bearer blue"}
REVOKED = "This API key has been revoked"
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 99},
    "/": {"inputs": "Hi"},
    "/api/chat": {"messages": HELLO},
}

pytestmark = pytest.mark.usefixtures("quick_keys")


@pytest.fixture
async def server(serve, tmp_path):
    """Its one slot hangs after the first token."""
    path = tmp_path / "keys.yaml"
    path.write_text(BLUE + "  - {key: red, tenant: team}\n")
    server = await serve({"keys_file": str(path)}, slots=1)
    server.http.headers["authorization"] = "Bearer red"
    server.engine.hangs_after = 1
    server.revoke = lambda: path.write_text(BLUE)
    return server


def begin(server, path, key="red", **fields):
    headers = {"authorization": f"Bearer {key}"}
    return asyncio.create_task(server.http.post(path, json=BODIES[path] | fields, headers=headers))


def waiting(server):
    return sum(admission.waiting for admission in server.service.fleet.admissions.values())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_a_running_answer_ends_in_an_error(server, path, stream):
    asking = begin(server, path, stream=stream)
    await until(lambda: server.engine.steps)
    server.revoke()
    reply = await asking
    assert reply.status_code == (200 if stream else 401)
    assert REVOKED in reply.text
    for ending in '"finish_reason":"', "message_stop", "response.completed", "response.incomplete":
        assert ending not in reply.text
    assert "done_reason" not in reply.text
    await until(lambda: not server.engine.running)


async def test_a_queued_request_leaves_the_queue_and_another_key_keeps_its_slot(server):
    other = begin(server, "/v1/completions", key="blue")
    await until(lambda: server.engine.steps)
    queued = begin(server, "/v1/completions")
    await until(lambda: waiting(server))
    server.revoke()
    assert (await queued).json()["error"]["code"] == "invalid_api_key"
    assert (waiting(server), server.engine.running, other.done()) == (0, 1, False)
    assert len(server.engine.requests) == 1
    other.cancel()


async def test_running_and_queued_background_responses_fail(server):
    ids = [(await begin(server, "/v1/responses", background=True)).json()["id"] for _ in range(2)]
    await until(lambda: waiting(server))
    server.revoke()
    await until(lambda: not server.service.store.writers)
    for id in ids:
        reply = await server.http.get(f"/v1/responses/{id}", headers=AS_BLUE)
        assert reply.json()["status"] == "failed"
        assert REVOKED in reply.json()["error"]["message"]


async def test_a_revoked_key_stops_following_another_keys_response(server):
    body = BODIES["/v1/responses"] | {"background": True, "stream": True}
    async with server.http.stream("POST", "/v1/responses", json=body, headers=AS_BLUE) as made:
        id = re.search(r"resp_\w+", await anext(made.aiter_text()))[0]
    async with server.http.stream("GET", f"/v1/responses/{id}?stream=true") as following:
        server.revoke()
        assert REVOKED in (await following.aread()).decode()
    assert not (await server.http.get(f"/v1/responses/{id}", headers=AS_BLUE)).json()["error"]


async def test_a_body_that_arrives_after_the_revocation_starts_nothing(server, monkeypatch):
    keys, found = server.service.keys, []
    find = keys.find
    monkeypatch.setattr(keys, "find", lambda secret: found.append(find(secret)) or found[-1])

    async def slowly():
        yield b" "
        await until(lambda: found)
        server.revoke()
        await until(lambda: digest_of("red") not in keys.file.keys)
        yield json.dumps({"prompt": "Hi"}).encode()

    reply = await server.http.post("/v1/completions", content=slowly())
    assert (reply.status_code, REVOKED in reply.text, server.engine.requests) == (401, True, [])


async def test_a_key_that_leaves_the_configuration_is_revoked(serve):
    server = await serve({"api_key_digests": [digest_of("red"), digest_of("blue")]})
    server.engine.hangs_after = 1
    asking = begin(server, "/v1/completions")
    await until(lambda: server.engine.steps)
    config = server.service.config
    server.service.configure(config.model_copy(update={"api_key_digests": (digest_of("blue"),)}))
    assert REVOKED in (await asking).text
