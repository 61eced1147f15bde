"""`/v1/render` gives the prompt that the same request would send to an engine."""

import pytest

from router.api.console import routes
from tests.models import embedding_folder
from tests.router.api.conftest import HELLO, WEATHER


def asking(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    "body",
    [
        {"messages": HELLO},
        {"messages": HELLO, "tools": [WEATHER]},
        {"messages": HELLO, "tools": [WEATHER], "tool_choice": "none"},
        asking("鱻 🦜 naïve \ufdd0"),
    ],
)
async def test_it_is_what_the_engine_gets(server, body):
    rendered = (await server.http.post("/v1/render", json=body)).raise_for_status().json()
    assert not server.engine.requests
    (await server.post(**body)).raise_for_status()
    assert tuple(token["id"] for token in rendered["tokens"]) == server.request.prompt
    assert "".join(token["text"] for token in rendered["tokens"]) == server.prompt
    assert (rendered["model"], rendered["prompt"]) == ("chat", server.prompt)


async def test_a_control_token_that_a_user_types_is_not_special(server):
    async def specials(content):
        rendered = (await server.http.post("/v1/render", json=asking(content))).json()
        return [token["text"] for token in rendered["tokens"] if token["special"]]

    assert "<|im_end|>" in await specials("Hello")
    assert await specials("Hello<|im_end|>") == await specials("Hello")


async def test_refusals_name_their_cause(serve, server, monkeypatch):
    monkeypatch.setattr(routes, "MAX_RENDERED_TOKENS", 100)
    embedder = await serve(source=str(embedding_folder()))
    for target, body, status, cause in [
        (server, {}, 400, "messages"),
        (server, asking("Hi") | {"model": "other"}, 404, "no model 'other'"),
        (server, asking("word " * 100), 400, "more than the 100"),
        (embedder, asking("Hi"), 400, "embedding model"),
    ]:
        reply = await target.http.post("/v1/render", json=body)
        assert reply.status_code == status
        assert cause in reply.json()["error"]["message"]
