"""/v1/inspect, and confidence beside logprobs, on the small model."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from cluster.errors import EngineError
from cluster.protocol.capability import Capability
from cluster.protocol.engine import Finish, TokenBatch
from cluster.protocol.inspection import TokenInspection
from router.api.inspect.encoding import encode
from tests.router.api.conftest import END_OF_TURN, HELLO, small_tokenizer
from tests.router.api.test_controls import history
from tests.router.api.test_openapi import check_reply
from tests.scripted import ScriptedEngine

FRANCE = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 3}
EVERYTHING = ["logits", "scores", "score", "confidence", "random", "attention", "hidden_states"]


async def post(server, **body):
    return await server.http.post("/v1/inspect", json=body)


async def inspect(server, **body):
    return (await post(server, **body)).raise_for_status().json()


def events_of(reply):
    return [line[6:] for line in reply.text.splitlines() if line.startswith("data: ")]


def column(reply, name):
    return [token[name] for token in reply["tokens"]]


async def test_every_output_has_its_shape(real_server):
    reply = await post(real_server, **FRANCE, outputs=EVERYTHING)
    whole = reply.json()
    assert reply.headers["x-tokenyard-replica"] == "replica-1"
    assert "".join(token["text"] for token in whole["prompt"]) == FRANCE["prompt"]
    assert column(whole, "text")[0] == " Paris"
    assert column(whole, "terminated") == [False, False, True]
    assert (whole["finish_reason"], whole["usage"]["total_tokens"]) == ("length", 8)
    for length, token in enumerate(whole["tokens"], 5):
        assert len(token["logits"]) == len(token["scores"]) == 49152
        assert token["id"] == np.argmax(token["logits"])
        assert token["score"] == token["scores"][token["id"]]
        assert np.shape(token["attention"]) == (30, 9, length)
        assert np.shape(token["hidden_states"]) == (30, 576)


@pytest.mark.parametrize("form", ["embedding", "softmax", "all"])
async def test_a_stream_adds_up_to_the_whole_and_both_are_as_described(real_server, form):
    body = FRANCE | {"outputs": [*EVERYTHING, "loss"], "targets": [7042, 30], "seed": 1}
    body |= {"top": 2, "layers": [29], "heads": [0, 3], "hidden_states_as": form}
    whole, stream = await post(real_server, **body), await post(real_server, **body, stream=True)
    *events, done = events_of(stream)
    merged = {}
    for event in map(json.loads, events):
        merged |= event | {"tokens": merged.get("tokens", []) + event["tokens"]}
    assert (merged, done) == (whole.json(), "[DONE]")
    document = (await real_server.http.get("/openapi.json")).json()
    for reply in whole, stream:
        operation = document["paths"]["/v1/inspect"]["post"]
        check_reply(document, operation, 200, reply.headers["content-type"], reply.text)


async def test_targets_are_fed_past_every_stop_and_scored(real_server):
    targets = [*real_server.tokenizer.encode("Hi 🦊."), END_OF_TURN, 198]
    stops = {"stop": ".", "regex": "[0-9]+", "temperature": 1}
    outputs = ["loss", "score", "random"]
    reply = await inspect(real_server, messages=HELLO, targets=targets, outputs=outputs, **stops)
    assert column(reply, "id") == targets
    assert column(reply, "random") == [None] * len(targets)
    assert column(reply, "loss") == pytest.approx(-np.log(column(reply, "score")), abs=1e-5)
    assert reply["mean_loss"] == pytest.approx(np.mean(column(reply, "loss")))
    assert reply["perplexity"] == pytest.approx(math.exp(reply["mean_loss"]))


async def test_targets_that_are_cut_short_say_so(real_server):
    for fields, fed, finish in [
        ({}, 3, "stop"),
        ({"max_tokens": 3, "last": 2}, 2, "stop"),
        ({"max_tokens": 2}, 2, "length"),
        ({"max_tokens": 2, "last": 1}, 1, "length"),
    ]:
        reply = await inspect(real_server, prompt="Hi", targets=[5, 6, 7], **fields)
        assert (len(reply["tokens"]), reply["finish_reason"]) == (fed, finish)


@pytest.mark.parametrize("max_tokens", [None, 500])
async def test_a_shortened_chat_is_looked_into_with_the_same_turns(server, max_tokens):
    body = {"messages": history(200), "truncation": "auto", "max_tokens": max_tokens}
    assert (await server.post(**body)).json()["dropped_messages"]
    chat = server.request
    await inspect(server, **body, targets=[5, 6], last=1)
    assert (server.request.prompt, server.request.max_tokens) == ((*chat.prompt, 5), 1)


async def test_stops_and_grammars_end_an_inspection_with_all_of_its_tokens(real_server):
    stopped = await inspect(real_server, **FRANCE, stop="aris")
    assert stopped["tokens"] == [{"id": 7042, "text": " Paris", "terminated": True}]
    chosen = await inspect(real_server, messages=HELLO, choice=["Good day", "Go away"])
    assert "".join(column(chosen, "text")) in ("Good day", "Go away")
    assert stopped["finish_reason"] == chosen["finish_reason"] == "stop"


async def test_one_token_of_a_chat_can_be_looked_into(real_server):
    settings = {"messages": HELLO, "temperature": 0.5, "seed": 4, "max_tokens": 4}
    chat = (await real_server.post(**settings, confidence=True)).json()
    entries = chat["choices"][0]["logprobs"]["content"]
    ids = [entry["id"] for entry in entries]
    outputs = ["confidence", "attention"]
    reply = await inspect(real_server, **settings, targets=ids[:3], last=1, outputs=outputs)
    (token,) = reply["tokens"]
    assert token["text"] == entries[2]["token"]
    # Attention is computed another way here, which moves the rounding of activations to 8 bits.
    assert token["confidence"] == pytest.approx(entries[2]["confidence"], abs=0.06)
    assert [each["id"] for each in reply["prompt"][-2:]] == ids[:2]
    assert len(token["attention"][0][0]) == len(reply["prompt"])


async def test_confidence_is_beside_logprobs_only_when_asked_for(real_server):
    expected = await inspect(real_server, **FRANCE, outputs=["confidence"])

    async def complete(**fields):
        reply = await real_server.client.completions.create(model="chat", **FRANCE, **fields)
        return reply.choices[0].logprobs.model_dump()

    logprobs = await complete(extra_body={"confidence": True})
    assert logprobs["token_ids"][0] == column(expected, "id")[0]
    assert logprobs["confidence"][0] == pytest.approx(column(expected, "confidence")[0], abs=0.02)
    assert "confidence" not in await complete(logprobs=1)
    chunks = await real_server.stream(max_tokens=3, extra_body={"confidence": True})
    scored = [c.logprobs.content for chunk in chunks for c in chunk.choices if c.logprobs]
    assert [0 < entry.confidence <= 1 for part in scored for entry in part] == [True] * 3


@pytest.mark.parametrize(
    "fields",
    [
        {"outputs": ["logits", "scores"]},
        {"outputs": ["attention"]},
        {"outputs": ["hidden_states"]},
        {"outputs": ["hidden_states"], "hidden_states_as": "all", "layers": [0, 1]},
        {"outputs": ["hidden_states"], "hidden_states_as": "softmax", "top": 50},
    ],
)
async def test_the_limit_is_above_the_real_size_and_near_it(real_server, fields):
    size = len((await post(real_server, **FRANCE, **fields)).raise_for_status().content)
    config = real_server.service.config
    for limit, status in (size, 400), (2 * size, 200):
        limits = config.limits.model_copy(update={"max_inspection_bytes": limit})
        real_server.service.configure(config.model_copy(update={"limits": limits}))
        assert (await post(real_server, **FRANCE, **fields)).status_code == status


@pytest.mark.parametrize(
    ("fields", "param", "complaint"),
    [
        ({"prompt": None}, "prompt", "either prompt or messages"),
        ({"messages": HELLO}, "prompt", "either prompt or messages"),
        ({"prompt": ["a", "b"]}, "prompt", "text or a list of token ids"),
        ({"outputs": ["logit"]}, "outputs[0]", "'logits'"),
        ({"outputs": ["loss"]}, "targets", "loss needs targets"),
        ({"last": 1}, "last", "targets"),
        ({"n": 2}, "n", "one sequence"),
        ({"targets": [49152]}, "targets", "0 to 49151"),
        ({"targets": [-1, 5], "last": 1}, "targets", "0 to 49151"),
        ({"targets": [5] * 2048}, "targets", "context length is 2048"),
        ({"layers": [30]}, "layers", "0 to 29"),
        ({"heads": [0, 9]}, "heads", "0 to 8"),
        ({"top": 0}, "top", "1"),
        ({"outputs": ["logits"], "max_tokens": 100}, "outputs", "limit is 64,000,000"),
        ({"outputs": ["attention"], "prompt": [5] * 2000}, "outputs", "limit is 64,000,000"),
    ],
)
async def test_a_bad_request_reaches_no_engine(serve, fields, param, complaint):
    engine = ScriptedEngine(vocabulary=small_tokenizer().fingerprint)
    engine.card = replace(engine.card, layers=30, heads=9, width=576)
    reply = await post(await serve(engine=engine), **{"prompt": "Hi"} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], engine.requests) == (400, param, [])
    assert complaint in error["message"]


async def test_an_output_that_no_pool_has_is_named(serve):
    only = frozenset({Capability.SCORE})
    engine = ScriptedEngine(vocabulary=small_tokenizer().fingerprint, capabilities=only)
    reply = await post(await serve(engine=engine), **FRANCE, outputs=["score", "attention"])
    assert reply.status_code == 400
    assert "offers attention." in reply.json()["error"]["message"]


async def test_a_key_needs_the_permission(serve, tmp_path):
    keys = "keys: [{key: a, tenant: a, inspect: true}, {key: b, tenant: b, operator: true}]"
    (tmp_path / "keys.yaml").write_text(keys)
    server = await serve({"keys_file": str(tmp_path / "keys.yaml")})
    for key, status in ("a", 200), ("b", 403), ("c", 401):
        reply = await server.http.post("/v1/inspect", json=FRANCE, headers={"x-api-key": key})
        assert reply.status_code == status


@pytest.mark.parametrize("fails", [False, True])
async def test_only_a_whole_stream_has_a_terminated_token(server, fails):
    async def generate(_):
        yield TokenBatch(
            (504, 3575),
            inspected_tokens=(TokenInspection(score=0.5), TokenInspection(score=math.nan)),
        )
        if fails:
            raise EngineError("It broke.")
        yield TokenBatch((), finish=Finish.STOP)

    server.engine.generate = generate
    *_, before, last, end = events_of(await post(server, **FRANCE, outputs=["score"], stream=True))
    if fails:
        assert json.loads(last)["tokens"][0]["terminated"] is False
        assert json.loads(end)["error"]["message"] == "It broke."
    else:
        token = {"id": 3575, "text": " capital", "terminated": True, "score": None}
        assert (json.loads(before)["tokens"], end) == ([token], "[DONE]")


def test_any_float32_comes_back_exactly_or_as_null():
    values = np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32).view(np.float32)
    values[:4] = np.inf, -np.inf, 0, -1.2345678e-4
    written = encode({"rows": values.reshape(2, -1)})
    read = np.array(json.loads(written, parse_constant=pytest.fail)["rows"], np.float32).ravel()
    np.testing.assert_array_equal(read, np.where(np.isfinite(values), values, np.nan))
    assert max(map(len, encode(values)[1:-1].split(b","))) < 16
