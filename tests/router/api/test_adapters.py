import json
import logging

import anthropic
import openai
import pytest
from huggingface_hub import AsyncInferenceClient

from cluster.config.schema import Config
from cluster.protocol.engine import Adapter
from tests.models import small_folder, small_gguf
from tests.router.api.conftest import HELLO, until
from tests.tiny_adapters import write_adapter
from worker.llamacpp.engine import LlamaCppEngine

ADAPTERS = {"sql": "acme/sql", "law": {"source": "acme/law", "revision": "v2"}}


@pytest.fixture
async def server(serve):
    return await serve(adapters=ADAPTERS)


async def test_an_adapter_is_listed_and_chosen_as_a_model_on_every_api(server):
    assert [card.id async for card in server.client.models.list()] == ["chat", "sql", "law"]
    async with anthropic.AsyncAnthropic(base_url=server.url, api_key="none") as claude:
        replies = [
            await server.chat(model="law"),
            await server.client.completions.create(model="law", prompt="Hi"),
            await server.client.responses.create(model="law", input="Hi"),
            await claude.messages.create(model="law", messages=HELLO, max_tokens=9),
        ]
    assert [reply.model for reply in replies] == ["law"] * 4
    assert {request.adapter for request in server.engine.requests} == {Adapter("acme/law", "v2")}
    assert (await server.http.get("/status")).json()["models"][0]["adapters"] == ["sql", "law"]
    assert ((await server.chat()).model, server.request.adapter) == ("chat", None)


async def test_adapter_id_chooses_one_too(server):
    async with AsyncInferenceClient(server.url) as client:
        await client.text_generation("Hi", adapter_id="sql")
    assert server.request.adapter == Adapter("acme/sql")
    body = {"inputs": "Hi", "parameters": {"adapter_id": "chat"}}
    refused = await server.http.post("/generate", json=body)
    assert "no adapter 'chat'. There is: sql, law" in refused.json()["error"]


async def test_a_key_must_name_an_adapter_to_use_it(serve, tmp_path):
    (tmp_path / "keys.yaml").write_text("keys: [{key: none, tenant: a, models: [chat, sql]}]")
    server = await serve({"keys_file": str(tmp_path / "keys.yaml")}, adapters=ADAPTERS)
    assert [card.id async for card in server.client.models.list()] == ["chat", "sql"]
    with pytest.raises(openai.PermissionDeniedError):
        await server.chat(model="law")


async def test_an_adapter_is_added_to_a_running_model(serve, tmp_path):
    engine = LlamaCppEngine(small_gguf(), context_length=256, max_sequences=2, threads=1)
    server = await serve(engine=engine)
    plain = await server.chat(temperature=0, max_tokens=6)
    admission = server.service.models.entries["chat"].served.admission
    adapters = {"odd": str(write_adapter(tmp_path / "odd", small_folder())), "lost": "./lost"}
    model = {"name": "chat", "source": str(small_folder()), "adapters": adapters}
    server.service.configure(Config.model_validate({"models": [model]}))
    odd = await server.chat(model="odd", temperature=0, max_tokens=6)
    assert odd.choices[0].message.content != plain.choices[0].message.content
    assert server.service.models.entries["chat"].served.admission is admission
    with pytest.raises(openai.InternalServerError, match="did not load: No file or folder"):
        await server.chat(model="lost")
    await engine.close()


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/render", "/v1/inspect"])
async def test_the_log_names_the_adapter_of_a_request_that_reaches_no_engine(server, caplog, route):
    caplog.set_level(logging.INFO, "tokenyard.requests")
    body = {"model": "sql", "messages": HELLO, "tool_choice": "required"}
    assert (await server.http.post(route, json=body)).status_code == 400
    await until(lambda: caplog.messages)
    line = json.loads(caplog.messages[-1])
    assert (line["model"], line["adapter"]) == ("chat", "sql")
