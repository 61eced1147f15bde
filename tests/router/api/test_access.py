"""API keys: what they open, and what they limit."""

import hashlib

import pytest

from router.tenants.keys import digest_of
from router.tokenizer.cache import IdCache
from tests.router.api.conftest import HELLO, until

KEYS = f"""
keys:
  - {{key: red-secret, tenant: red}}
  - {{sha256: {hashlib.sha256(b"blue-secret").hexdigest()}, tenant: blue}}
  - {{key: green-secret, tenant: green, models: [other]}}
  - key: bare-secret
    tenant: bare
    models:
      # - chat
  - {{key: ops-secret, tenant: ops, operator: true}}
  - {{key: slow-secret, tenant: slow, requests_per_minute: 2}}
  - {{key: thin-secret, tenant: thin, tokens_per_minute: 30}}
  - {{key: left-secret, tenant: left, cache_group: pair}}
  - {{key: right-secret, tenant: right, cache_group: pair}}
"""


@pytest.fixture
async def server(serve, tmp_path, quick_keys):
    (tmp_path / "keys.yaml").write_text(KEYS)
    return await serve({"keys_file": str(tmp_path / "keys.yaml")})


def bearer(name):
    return {"authorization": f"Bearer {name}-secret"}


async def ask(server, name, **headers):
    body = {"messages": HELLO}
    return await server.http.post("/v1/chat/completions", json=body, headers=bearer(name) | headers)


async def test_only_health_and_ready_are_open(server):
    routes = ("/health", "/ready", "/status", "/v1/models", "/unknown")
    statuses = [(await server.http.get(route)).status_code for route in routes]
    assert statuses == [200, 200, 401, 401, 401]


@pytest.mark.parametrize(
    ("name", "status"),
    [("red", 200), ("blue", 200), ("green", 403), ("bare", 403), ("unlisted", 401)],
)
async def test_a_key_opens_its_models(server, name, status):
    assert (await ask(server, name)).status_code == status


async def test_a_key_lists_only_its_models(server):
    assert (await server.http.get("/v1/models", headers=bearer("green"))).json()["data"] == []


async def test_status_needs_an_operator(server):
    assert (await server.http.get("/status", headers=bearer("red"))).status_code == 403
    assert (await server.http.get("/status", headers=bearer("ops"))).status_code == 200


@pytest.mark.parametrize(("name", "allowed"), [("slow", 2), ("thin", 1)])
async def test_rates(server, name, allowed):
    *accepted, refused = [await ask(server, name) for _ in range(allowed + 1)]
    assert [reply.status_code for reply in accepted] == [200] * allowed
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert int(refused.headers["retry-after"]) > 1
    assert (await ask(server, "red")).status_code == 200


async def test_tenants_share_a_cache_only_in_a_group(server):
    for name in "red", "blue", "left", "right":
        await ask(server, name)
    red, blue, left, right = (request.cache_salt for request in server.engine.requests)
    assert len({red, blue, left}) == 3
    assert left == right


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 9}),
        ("/generate", {"inputs": "Hi"}),
        ("/", {"messages": HELLO}),
    ],
)
async def test_a_cache_salt_narrows_the_tenants_cache(server, path, body):
    async def send(name, salt):
        return await server.http.post(path, json=body | {"cache_salt": salt}, headers=bearer(name))

    long = "é" * 10_000
    asks = [("red", None), ("red", "a"), ("red", long), ("blue", "a"), ("red", "tenant blue")]
    for name, salt in [*asks, ("blue", None), ("red", "a")]:
        (await send(name, salt)).raise_for_status()
    *distinct, again = (request.cache_salt for request in server.engine.requests)
    assert len(set(distinct)) == 6
    assert again == distinct[1]
    assert max(map(len, distinct)) < 128
    refused = await send("red", "")
    assert refused.is_client_error
    assert "cache_salt" in refused.text


async def test_a_cache_salt_narrows_the_tokenizers_cache(server, monkeypatch):
    salts, encoded = [], IdCache.encoded

    def spy(cache, texts, salt, encode):
        salts.append(salt)
        return encoded(cache, texts, salt, encode)

    monkeypatch.setattr(IdCache, "encoded", spy)
    for salt in None, "a", "b":
        body = {"messages": [{"role": "user", "content": "Hello. " * 200}], "cache_salt": salt}
        await server.http.post("/v1/chat/completions", json=body, headers=bearer("red"))
    assert len(set(salts)) == 3


async def test_the_file_is_read_again_and_a_broken_one_changes_nothing(server, tmp_path):
    assert (await ask(server, "red")).status_code == 200
    (tmp_path / "keys.yaml").write_text(KEYS.replace("red-secret", "newer-secret"))
    await until(lambda: digest_of("newer-secret") in server.service.keys.file.keys)
    assert [(await ask(server, name)).status_code for name in ("red", "newer")] == [401, 200]
    (tmp_path / "keys.yaml").write_text(KEYS.replace("tenant: red", "tennant: red"))
    await until(lambda: server.service.keys.problem)
    assert [(await ask(server, name)).status_code for name in ("red", "newer")] == [401, 200]
    (problem,) = (await server.http.get("/status", headers=bearer("ops"))).json()["problems"]
    assert "keys[0].tennant" in problem


async def test_deleting_the_file_revokes_every_key_and_opens_nothing(server, tmp_path):
    (tmp_path / "keys.yaml").unlink()
    await until(lambda: server.service.keys.problem)
    assert (await ask(server, "ops")).status_code == 401
    assert (await server.http.get("/v1/models")).status_code == 401


@pytest.mark.parametrize("with_file", [False, True])
async def test_a_digest_in_the_configuration_is_an_operators_key(serve, tmp_path, with_file):
    (tmp_path / "keys.yaml").write_text(KEYS)
    file = {"keys_file": str(tmp_path / "keys.yaml")} if with_file else {}
    server = await serve({"api_key_digests": digest_of("flag-secret")} | file)
    callers = bearer("flag"), bearer("ops"), {"x-api-key": digest_of("flag-secret")}, {}
    statuses = [(await server.http.get("/status", headers=h)).status_code for h in callers]
    assert statuses == [200, 200 if with_file else 401, 401, 401]


async def test_a_missing_file_opens_nothing(serve, tmp_path):
    server = await serve({"keys_file": str(tmp_path / "absent.yaml")})
    assert (await ask(server, "red")).status_code == 401


@pytest.mark.parametrize("header", ["x-tokenyard-pool", "x-tokenyard-priority"])
async def test_a_bad_header_is_a_400(server, header):
    assert (await ask(server, "red", **{header: "nonsense"})).status_code == 400
