"""What the request log says of who called, and of what was refused."""

import anthropic
import pytest

from tests.router.api.conftest import HELLO, until
from tests.telemetry.test_requests import CHAT, logged


async def test_a_line_names_the_key_the_user_the_address_and_the_response(serve, lines, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("keys: [{key: none, tenant: red, name: bot}]")
    server = await serve({"keys_file": str(keys)})
    async with anthropic.AsyncAnthropic(base_url=server.url, api_key="none") as client:
        replies = [
            await server.chat(user="ann"),
            (await server.stream(safety_identifier="ann"))[0],
            await server.client.completions.create(model="chat", prompt="Hi", user="ann"),
            await server.client.responses.create(model="chat", input="Hi", user="ann"),
            await client.messages.create(
                model="chat", messages=HELLO, max_tokens=9, metadata={"user_id": "ann"}
            ),
        ]
    await logged(lines, len(replies))
    assert {line["response_id"] for line in lines()} == {reply.id for reply in replies}
    callers = {(line["key"], line["user"], line["client"]) for line in lines()}
    assert callers == {("bot", "ann", "127.0.0.1")}


async def test_the_address_is_haproxys_and_a_forwarded_one_stands_beside_it(server, lines):
    headers = [("x-tokenyard-client", "claimed"), ("x-tokenyard-client", "192.0.2.7")]
    headers.append(("x-forwarded-for", "198.51.100.1"))
    await server.http.post(CHAT, json={"messages": HELLO}, headers=headers)
    line = await logged(lines)
    assert (line["client"], line["forwarded_for"]) == ("192.0.2.7", "198.51.100.1")


async def test_a_clients_text_stays_text_and_is_cut(server, lines, caplog):
    text = 'é"}\n{"tenant": "x\x1b[2J\u2028' + "y" * 9000
    await server.post(user=text, model=text)
    line = await logged(lines)
    assert line["user"] == line["model"] == text[:256]
    (written,) = (r.message for r in caplog.records if r.name == "tokenyard.requests")
    assert written.isascii()
    assert written.isprintable()
    assert (await server.post(user={"id": 7})).is_success
    assert (await logged(lines, 2))["user"] is None


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model": "chat", "temperature": 9}, ("chat", "temperature", None)),
        ({"model": "other"}, ("other", "model", None)),
        ({"prompt": [5] * 2050}, ("chat", "prompt", 2050)),
    ],
)
async def test_a_refusal_has_its_model_parameter_and_tokens(server, lines, fields, expected):
    await server.http.post("/v1/completions", json={"prompt": "Hi"} | fields)
    line = await logged(lines)
    assert (line["model"], line["param"], line["prompt_tokens"]) == expected


async def test_a_prompt_that_the_queue_refuses_is_logged_and_not_charged(serve, lines):
    server = await serve({"limits": {"max_queue": 0}}, slots=1)
    server.engine.hangs_after = 1
    async with await server.chat(stream=True):
        await until(lambda: server.engine.steps)
        await server.http.post("/v1/completions", json={"prompt": [5, 6, 7]})
        line = await logged(lines)
    assert (line["reason"], line["prompt_tokens"], line["generated_tokens"]) == ("overloaded", 3, 0)
