"""What /v1/models says of a model, and the names that lead to one."""

import openai
import pytest

from tests.models import small_folder


async def test_a_model_shows_the_type_of_the_weights(real_server):
    await real_server.chat(max_tokens=1)
    (listed,) = (await real_server.client.models.list()).data
    assert listed.quantization == "q8_0"
    assert (await real_server.client.models.retrieve("chat")).quantization == "q8_0"


async def test_an_unknown_type_is_null(server):
    await server.chat()
    assert (await server.http.get("/v1/models/chat")).json()["quantization"] is None


async def test_a_card_has_the_context_that_the_replica_runs_and_the_tasks(serve):
    server = await serve({"splits": {"trial": {"chat": 1}}})
    await server.chat()
    for card in (await server.client.models.list()).data:
        assert (card.context_length, card.max_model_len, card.tasks) == (2048, 2048, ["generate"])


async def test_a_wildcard_alias_takes_the_names_that_nothing_else_has(serve, tmp_path):
    (tmp_path / "keys.yaml").write_text("keys: [{key: none, tenant: red, models: [chat, small]}]")
    source = str(small_folder())
    models = [
        {"name": "chat", "source": source, "aliases": ["claude-*"]},
        {"name": "small", "source": source, "aliases": ["claude-*haiku*", "claude-tiny"]},
        {"name": "private", "source": source, "aliases": ["gpt-*"]},
    ]
    server = await serve({"models": models, "keys_file": str(tmp_path / "keys.yaml")})
    for asked, model in (
        ("claude-opus[1m]", "chat"),
        ("claude-haiku-4", "small"),
        ("claude-tiny", "small"),
    ):
        assert (await server.chat(model=asked)).model == model
    with pytest.raises(openai.PermissionDeniedError):
        await server.chat(model="gpt-5")
    with pytest.raises(openai.NotFoundError):
        await server.chat(model="claude")
    listed = [card.id for card in (await server.client.models.list()).data]
    assert listed == ["chat", "small", "claude-tiny"]
