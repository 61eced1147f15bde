"""Stored, background and stopped requests, on two real routers and across a restart."""

import asyncio
import signal
from pathlib import Path

import httpx
import pytest
import yaml

from cluster.config.schema import Config
from cluster.config.yaml_file import validated
from cluster.errors import ConfigError
from deployments.environment import embedded
from deployments.resolution import read_config
from router.store.backend import Bytes
from router.store.sqlite import SqliteBackend, default_path
from router.store.tenant_responses import TenantResponses
from tests.conftest import SMALL_MODEL
from tests.serving import serving, wait_for

MODEL = {"name": "chat", "source": SMALL_MODEL, "pools": [{"engine": "llamacpp", "threads": 1}]}
ENDLESS = {"model": "chat", "input": "Hello", "extra_body": {"ignore_eos": True}}


def stopped_stream(server):
    with server.client.responses.create(stream=True, **ENDLESS) as stream:
        url = f"{server.url}/v1/requests/{stream.response.headers['x-request-id']}/stop"
        assert httpx.post(url, timeout=30).status_code == 200
        *_, last = stream
    assert httpx.post(url, timeout=30).status_code == 404
    return last.response


def test_responses_outlive_their_routers(tmp_path):
    config, env = {"models": [MODEL], "routers": 2}, {"XDG_DATA_HOME": str(tmp_path)}
    with serving(config, env=env) as server:
        responses = server.client.responses
        first = responses.create(model="chat", input="My name is Ingrid.", max_output_tokens=8)
        assert [stopped_stream(server).status for _ in range(4)] == ["cancelled"] * 4
        cancelled = responses.create(background=True, **ENDLESS)
        assert responses.cancel(cancelled.id).status == "cancelled"
        orphan = responses.create(background=True, **ENDLESS)

    # Leaving the block is Ctrl-C, which kills the routers.
    with serving(config | {"routers": 1}, env=env) as server:
        responses = server.client.responses
        assert responses.retrieve(first.id) == first
        second = responses.create(
            model="chat", input="Who am I?", previous_response_id=first.id, max_output_tokens=1
        )
        assert second.usage.input_tokens > first.usage.total_tokens
        wait_for(lambda: responses.retrieve(orphan.id).status == "failed", 30)
        drained = responses.create(background=True, max_output_tokens=200, **ENDLESS)
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(300)

    assert asyncio.run(stored(tmp_path, drained.id))["usage"]["output_tokens"] == 200


async def stored(data_home, id):
    backend = SqliteBackend(data_home / "tokenyard" / "responses.sqlite3")
    await backend.open()
    try:
        return await TenantResponses(backend, "default", 60, Bytes(1, 1)).get(id)
    finally:
        await backend.close()


def test_the_store_is_never_in_the_temporary_home(tmp_path, monkeypatch):
    home, folder = Path.home(), tmp_path / "ray"
    folder.mkdir()
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    private = embedded(folder)
    for name in "HOME", "XDG_DATA_HOME":
        monkeypatch.setenv(name, private[name])
    assert default_path().is_relative_to(home / ".local")
    for given, place in ("~/kept", home / "kept"), ("kept", tmp_path / "kept"):
        file = tmp_path / "config.yaml"
        file.write_text(yaml.safe_dump({"models": [MODEL], "responses": {"store": given}}))
        assert read_config(file).responses.store == str(place)


@pytest.mark.parametrize(
    "url", ["postgres://db/x", "redis://", "redis://:hunter2@db:port", "redis://db/one"]
)
def test_a_url_that_is_no_store_is_refused(url):
    with pytest.raises(ConfigError, match="redis://HOST") as caught:
        validated({"models": [MODEL], "responses": {"store": url}}, Config, "The file")
    assert "hunter2" not in str(caught.value)
