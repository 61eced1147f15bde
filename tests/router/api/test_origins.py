"""Which web pages may use a server."""

import json

import pytest

from router.tenants.keys import digest_of
from tests.router.api.conftest import HELLO

CHAT = "https://chat.example.com"
KEYED = {"api_key_digests": [digest_of("secret")]}
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,x-stainless-os",
}


async def post(server, headers, path="/v1/chat/completions"):
    """As a page can without a preflight."""
    body = json.dumps({"messages": HELLO, "input": "Hi", "inputs": "Hi", "max_tokens": 4})
    return await server.http.post(
        path, content=body, headers={"content-type": "text/plain"} | headers
    )


@pytest.mark.parametrize("config", [{}, {"no_auth": True}, {"allowed_origins": CHAT}])
async def test_without_keys_another_sites_page_is_refused_on_every_api(serve, config):
    server = await serve(config)
    for origin in "https://other.example", f"{CHAT}.other.example", "http://127.0.0.1:1", "null":
        for path in "/v1/chat/completions", "/v1/responses", "/v1/messages", "/generate":
            reply = await post(server, {"origin": origin}, path)
            assert (reply.status_code, "allowed_origins" in reply.text) == (403, True)
            assert "access-control-allow-origin" not in reply.headers
    assert not server.engine.requests
    assert (await post(server, {"origin": server.url})).status_code == 200


async def test_another_site_may_link_to_the_server_but_not_embed_it(server):
    for destination, status in ("image", 403), ("iframe", 403), ("document", 200):
        headers = {"sec-fetch-site": "cross-site", "sec-fetch-dest": destination}
        assert (await server.http.get("/info", headers=headers)).status_code == status


async def test_without_keys_a_name_that_anyone_can_own_is_refused(server):
    for host in "other.example:8000", "localhost.other.example", "127.0.0.1.example", "[", "a b":
        own = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
        assert (await post(server, own)).status_code == 403
        for path, status in ("/status", 403), ("/console", 403), ("/health", 200), ("/ready", 200):
            assert (await server.http.get(path, headers={"host": host})).status_code == status
    for host in "LocalHost:1", "localhost.", "[::1]:1", "10.0.0.7", "host.docker.internal:8000":
        assert (await server.http.get("/status", headers={"host": host})).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "tokenyard:8000"},
        {"host": "chat.example.com", "origin": CHAT},
        {"host": "tokenyard:8000", "origin": CHAT, "x-forwarded-host": "chat.example.com"},
        {"host": "tokenyard:8000", "origin": CHAT, "sec-fetch-site": "same-origin"},
    ],
)
async def test_clients_and_the_console_work_behind_a_gateway(serve, headers):
    assert (await post(await serve({"no_auth": True}), headers)).status_code == 200


async def test_with_keys_any_name_will_do_and_no_page_can_read_unless_allowed(serve):
    server = await serve(KEYED)
    headers = {"host": "models.example.com", "origin": CHAT, "authorization": "Bearer secret"}
    reply = await post(server, headers)
    preflight = await server.http.options("/v1/responses", headers=PREFLIGHT | {"origin": CHAT})
    assert (reply.status_code, preflight.status_code) == (200, 401)
    assert "access-control-allow-origin" not in {*reply.headers, *preflight.headers}


@pytest.mark.parametrize("allowed", [CHAT, "*"])
@pytest.mark.parametrize(("keys", "without_key"), [({}, 200), (KEYED, 401)])
async def test_an_allowed_origin_gets_cors_on_refusals_too(serve, allowed, keys, without_key):
    server, page = await serve({"allowed_origins": allowed} | keys), {"origin": CHAT}
    replies = [
        await server.http.options("/v1/chat/completions", headers=page | PREFLIGHT),
        await post(server, page | {"authorization": "Bearer secret"}),
        await post(server, page),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, without_key]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {CHAT}
    assert "authorization" in replies[0].headers["access-control-allow-headers"]
