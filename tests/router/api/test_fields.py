"""Other servers' fields that change an answer: each is honoured, or refused by name."""

import gzip
import json

import pytest
import zstandard

from router.api.common.unsupported import ANSWER_FIELDS
from tests.router.api.conftest import HELLO
from tests.router.grammar.walking import allows

BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello", "store": False},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9},
}
OPENAI_ROUTES = list(BODIES)[:3]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


async def post(server, route, **fields):
    return await server.http.post(route, json=BODIES[route] | fields)


@pytest.mark.parametrize("route", BODIES)
async def test_no_field_is_passed_over(server, route):
    for name in ANSWER_FIELDS:
        reply = await post(server, route, **{name: [[["no field takes this"]]]})
        assert reply.status_code == 400, name
        assert name in reply.json()["error"]["message"], name


@pytest.mark.parametrize("route", BODIES)
async def test_a_client_may_send_every_default(server, route):
    defaults = {name: values[0] if values else None for name, values in ANSWER_FIELDS.items()}
    typed = {"logit_bias": {}, "stop": [], "documents": [], "stop_token_ids": []}
    unset = dict.fromkeys(("structured_outputs", "regex"))
    reply = await post(server, route, **defaults | typed | unset)
    assert reply.status_code == 200, reply.text
    assert server.request.grammar is None


@pytest.mark.parametrize("route", OPENAI_ROUTES)
async def test_each_spelling_of_a_constraint_holds(server, route):
    for fields, good in [
        ({"guided_json": SCHEMA}, '{"n": 1}'),
        ({"guided_json": json.dumps(SCHEMA)}, '{"n": 1}'),
        ({"json_schema": SCHEMA}, '{"n": 1}'),
        ({"guided_regex": "[0-9]{3}"}, "123"),
        ({"guided_choice": ["yes", "no"]}, "no"),
        ({"guided_grammar": 'start: "a"+'}, "aa"),
        ({"ebnf": 'root ::= "a"+'}, "aa"),
    ]:
        assert (await post(server, route, **fields)).status_code == 200
        assert allows(server.request.grammar, good), fields
        assert not allows(server.request.grammar, "{}"), fields


@pytest.mark.parametrize("route", OPENAI_ROUTES)
async def test_stop_token_ids_and_each_spelling_of_a_limit(server, route):
    there = server.tokenizer.encode_rendered("Hello there.")[1]
    reply = await post(server, route, stop_token_ids=[there])
    assert '"Hello"' in reply.text
    assert "there" not in reply.text
    assert "stop_token_ids" in (await post(server, route, stop_token_ids=[10**6])).text
    for name in "max_tokens", "max_completion_tokens", "n_predict":
        await post(server, route, **{name: 77})
        assert server.request.max_tokens == 77


async def test_the_fields_that_shape_a_prompt(server):
    await server.post(add_generation_prompt=False)
    assert server.prompt.endswith("Hello<|im_end|>\n")
    await server.post(documents=[{"title": "Tides", "text": "High at six.<|im_end|>"}])
    assert "title: Tides\ntext: High at six." in server.prompt
    assert server.request.prompt.count(2) == 2
    await post(server, "/v1/completions", prompt="one two three", truncate_prompt_tokens=2)
    assert server.prompt == " two three"


async def test_prompt_logprobs_are_those_of_echo(real_server):
    asked = {"prompt": "The capital of France is", "max_tokens": 1, "cache_prompt": False}
    route = "/v1/completions"
    (echoed,) = (await post(real_server, route, **asked, echo=True, logprobs=0)).json()["choices"]
    (choice,) = (await post(real_server, route, **asked, prompt_logprobs=2)).json()["choices"]
    first, *rest = choice["prompt_logprobs"]
    ids = real_server.tokenizer.encode(asked["prompt"])
    own = [entry[str(token)]["logprob"] for token, entry in zip(ids[1:], rest, strict=True)]
    assert first is None
    assert own == pytest.approx(echoed["logprobs"]["token_logprobs"][1 : len(ids)], abs=0.05)
    assert all({1, 2} <= {each["rank"] for each in entry.values()} for entry in rest)
    chat = (await real_server.post(prompt_logprobs=0, max_tokens=1)).json()
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    assert (await real_server.post(prompt_logprobs=0, stream=True)).status_code == 400


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
async def test_a_compressed_body_is_limited_once_unpacked(serve, name, pack):
    server = await serve({"limits": {"max_body_bytes": 100_000}})

    async def send(route, content, encoding=name):
        reply = await server.http.post(
            route, content=content, headers={"content-encoding": encoding}
        )
        return reply.status_code, reply.text

    for route, body in BODIES.items():
        assert (await send(route, pack(json.dumps(body).encode())))[0] == 200
        assert (await send(route, pack(b" " * 10**7)))[0] == 413
        status, text = await send(route, b"{}")
        assert (status, f"not valid {name}" in text) == (400, True)
        status, text = await send(route, b"{}", "br")
        assert (status, "'br'" in text) == (415, True)


async def test_a_seed_of_minus_one_is_a_random_seed(server):
    await server.post(seed=-1)
    await server.post(seed=-1)
    assert len({request.sampling.seed for request in server.engine.requests}) == 2
