"""The sampling fields beyond OpenAI's own."""

import pytest

from cluster.watermark import detect
from tests.router.api.conftest import HELLO, small_tokenizer
from tests.scripted import ScriptedEngine

ROUTES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/": {"messages": HELLO},
}
FIELDS = {
    "typical_p": 0.5,
    "tfs_z": 0.9,
    "mirostat": 2,
    "mirostat_tau": 3,
    "mirostat_eta": 0.2,
    "watermark": True,
}


@pytest.mark.parametrize("route", ROUTES)
async def test_the_fields_reach_the_engine(server, route):
    await server.http.post(route, json=ROUTES[route] | FIELDS | {"repeat_penalty": 1.3})
    assert {name: getattr(server.request.sampling, name) for name in FIELDS} == FIELDS
    assert server.request.sampling.repetition_penalty == 1.3


async def test_other_spellings_and_values_that_ask_for_nothing(server):
    await server.post(mirostat_mode=1, repeat_penalty=1.2, repetition_penalty=1.2)
    assert server.request.needs == {"mirostat"}
    await server.post(typical_p=1, tfs_z=1, mirostat=0, mirostat_tau=5, watermark=False)
    assert not server.request.needs


@pytest.mark.parametrize(
    "fields",
    [
        {"typical_p": 1.1},
        {"tfs_z": -1},
        {"mirostat": 3},
        {"mirostat_tau": -1},
        {"mirostat_eta": 2},
        {"watermark": "green"},
        {"repeat_penalty": 0},
        {"repeat_penalty": 1.1, "repetition_penalty": 1.2},
    ],
)
async def test_a_wrong_value_is_refused_by_name(server, fields):
    reply = await server.post(**fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, next(iter(fields)))


@pytest.mark.parametrize("name", ["typical_p", "tfs_z", "mirostat", "watermark"])
async def test_a_method_that_no_pool_has_is_refused_by_name(serve, name):
    engine = ScriptedEngine(vocabulary=small_tokenizer().fingerprint, capabilities=frozenset())
    reply = await (await serve(engine=engine)).post(**{name: FIELDS[name]})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)


async def test_responses_refuses_confidence_as_it_has_no_place_for_it(server):
    reply = await server.http.post("/v1/responses", json={"input": "Hi", "confidence": True})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "confidence")


async def test_a_real_answer_is_detected_from_its_text(real_server):
    for watermark in False, True:
        reply = await real_server.client.completions.create(
            model="chat",
            prompt="Once upon a time",
            max_tokens=100,
            temperature=1,
            seed=0,
            extra_body={"watermark": watermark, "ignore_eos": True},
        )
        ids = real_server.tokenizer.encode(reply.choices[0].text)
        assert detect(ids, 49152).watermarked == watermark
