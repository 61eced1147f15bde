"""/api/embed and /api/embeddings."""

import asyncio
import math

import numpy as np
import pytest

from router.api.ollama.embeddings import _unit_rows
from tests.models import embedding_folder
from tests.router.api.conftest import HELLO, until
from tests.router.api.ollama.conftest import refused
from tests.router.api.test_embeddings import add_scripted, pool_of

LONG = "word " * 600


@pytest.fixture
async def server(serve, request):
    settings = getattr(request, "param", {})
    server = await serve(name="mini", source=str(embedding_folder()), matryoshka=True, **settings)
    server.engine = await add_scripted(server, "first")
    return server


async def test_vectors_are_those_of_openais_api(server, client):
    wanted = await server.client.embeddings.create(model="mini", input=["Hi", "there now"])
    reply = await client.embed("mini:latest", ["Hi", "there now"])
    assert np.allclose(reply.embeddings, [item.embedding for item in wanted.data])
    assert reply.prompt_eval_count == wanted.usage.prompt_tokens
    assert np.allclose((await client.embeddings("mini", "Hi")).embedding, reply.embeddings[0])
    (short,) = (await client.embed("mini", "Hi", dimensions=8)).embeddings
    assert (len(short), math.hypot(*short)) == (8, pytest.approx(1))


def test_vectors_have_unit_length_even_if_the_models_do_not():
    assert _unit_rows(np.array([[0, 5], [0, 0]], np.float32)) == b"[0.0,1.0],[0.0,0.0]"


async def test_an_input_is_cut_only_on_request(server, client):
    assert "send truncate: true" in await refused(client.embed("mini", LONG))
    assert "num_ctx" in await refused(client.embed("mini", "word " * 20, options={"num_ctx": 9}))
    cut = await client.embed("mini", LONG, truncate=True, options={"num_ctx": 9})
    assert cut.prompt_eval_count == 9
    reply = await server.http.post("/api/embed", json={"input": LONG, "truncate": True})
    assert reply.headers["x-tokenyard-omitted"] == "input_tokens"


@pytest.mark.parametrize("server", [{"truncate_inputs": True}], indirect=True)
async def test_a_request_outranks_a_model_that_is_set_to_cut(client):
    assert (await client.embed("mini", LONG)).prompt_eval_count == 256
    assert "truncate" in await refused(client.embed("mini", LONG, truncate=False))


async def test_no_input_loads_the_model(server, client):
    assert (await client.embeddings("mini")).embedding == []
    pool, _ = await pool_of(server)
    for replica in pool.replicas:
        pool.remove(replica.id)
    loading = asyncio.create_task(client.embed("mini"))
    await until(lambda: pool.wakes)
    await add_scripted(server, "second")
    assert (await loading).embeddings == []


async def test_the_wrong_route_or_field_is_named(server, client):
    shown = await client.show("mini")
    assert (shown.capabilities, shown.modelinfo["bert.embedding_length"]) == (["embedding"], 384)
    for asking in client.chat("mini", HELLO), client.generate("mini", "Hi"):
        assert "Use /api/embed" in await refused(asking)
    for path, field in ("/api/embed", "prompt"), ("/api/embeddings", "input"):
        assert field in (await server.http.post(path, json={field: "Hi"})).json()["error"]
