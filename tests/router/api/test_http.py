"""Bodies, routes, model names and completions."""

import json

import openai
import pytest

from cluster.config.schema import Config
from tests.models import small_folder
from tests.router.api.conftest import HELLO

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_body_is_json_whatever_its_content_type(server, encoding):
    body = json.dumps({"messages": HELLO}).encode(encoding)
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert (await server.http.post(CHAT, content=body, headers=headers)).status_code == 200


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [}', "line 1 column 15"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[]", "expected keys"),
        (b'{"temperature": NaN}', "NaN"),
        (b'{"messages": [{"role": "user", "content": "\\ud83e"}]}', "half of a character"),
        (b'{"a":' * 70 + b"1" + b"}" * 70, "more than 64 levels"),
        (b"[" * 100_000, "more than 64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_body_gets_its_cause(server, body, cause):
    reply = await server.http.post(CHAT, content=body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


async def test_a_large_body_is_refused_with_or_without_its_length(serve):
    server = await serve({"limits": {"max_body_bytes": 1000}})

    async def pieces():
        for _ in range(20):
            yield b" " * 100

    for content in b" " * 2000, pieces():
        reply = await server.http.post(CHAT, content=content)
        assert reply.status_code == 413
        assert "1000 bytes" in reply.json()["error"]["message"]


async def test_wrong_routes_answer_in_openais_shape(server):
    for route, status in ("/v1/nothing", 404), (CHAT, 405):
        reply = await server.http.get(route)
        assert (reply.status_code, reply.json()["error"]["type"]) == (
            status,
            "invalid_request_error",
        )


async def test_models_and_aliases(serve):
    server = await serve(aliases=["acme/default"])
    assert [model.id async for model in server.client.models.list()] == ["chat", "acme/default"]
    assert (await server.client.models.retrieve("acme/default")).id == "acme/default"
    assert (await server.chat(model="acme/default")).model == "chat"
    with pytest.raises(openai.NotFoundError, match="There is: chat, acme/default"):
        await server.chat(model="chta")
    for placeholder in "", "dummy":  # In a body they stand for the only model, but name none.
        assert (await server.http.get(f"/v1/models/{placeholder}")).status_code == 404


def two_models(second_source):
    return [
        {"name": "chat", "source": str(small_folder())},
        {"name": "next", "source": second_source},
    ]


async def test_a_model_that_cannot_load_fails_alone(serve, tmp_path):
    server = await serve({"models": two_models(str(tmp_path))})
    reply = await server.post(model="next")
    assert reply.status_code == 503
    assert "config.json" in reply.json()["error"]["message"]
    assert (await server.post(model="chat")).status_code == 200
    assert (await server.http.get("/ready")).status_code == 200
    chat, broken = (await server.http.get("/status")).json()["models"]
    assert (chat["state"], chat["dialect"], broken["state"]) == ("ready", "hermes", "failed")


async def test_a_split_shares_traffic_by_weight(serve, monkeypatch):
    import random

    monkeypatch.setattr("router.models.registry.random", random.Random(1))
    splits = {"default": {"chat": 80, "next": 20}}
    server = await serve({"models": two_models(str(small_folder())), "splits": splits})
    answered = [(await server.chat(model="default", max_tokens=1)).model for _ in range(100)]
    assert 10 <= answered.count("next") <= 30


async def test_a_new_configuration_keeps_the_models_that_it_does_not_touch(server):
    await server.chat()
    before = server.service.models.entries["chat"].served.admission
    server.service.configure(Config(models=two_models(str(small_folder()))))
    assert (await server.chat(model="next")).model == "next"
    assert server.service.models.entries["chat"].served.admission is before


@pytest.mark.parametrize(
    ("prompt", "count"), [("Hi", 1), ([5, 6], 1), (["Hi", "Ho"], 2), ([[5], [6, 7]], 2)]
)
async def test_completions_take_text_or_ids(server, prompt, count):
    reply = await server.client.completions.create(model="chat", prompt=prompt, n=2)
    assert [(c.index, c.text) for c in reply.choices] == [
        (i, "Hello there.") for i in range(2 * count)
    ]


async def test_echo_streamed_and_whole(server):
    fields = {"model": "chat", "prompt": "Say 🦩: ", "echo": True}
    whole = await server.client.completions.create(**fields)
    chunks = await server.client.completions.create(**fields, stream=True)
    streamed = "".join([chunk.choices[0].text async for chunk in chunks])
    assert whole.choices[0].text == streamed == "Say 🦩: Hello there."


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [49152]}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": ["a"] * 100, "n": 2}, "n"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 3, "stream": True}, "best_of"),
    ],
)
async def test_a_bad_completion_names_its_field(server, fields, param):
    reply = await server.http.post("/v1/completions", json=fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
