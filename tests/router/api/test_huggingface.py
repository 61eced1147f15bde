"""Hugging Face's text generation and chat completion, as its own client sees them."""

import asyncio
import json
import os
from contextlib import AsyncExitStack
from pathlib import Path

import jsonschema
import pytest
from huggingface_hub import AsyncInferenceClient, InferenceClient, constants, errors

from cluster.errors import EngineError, OverloadedError
from tests.models import small_folder
from tests.router.api.conftest import END_OF_TURN, HELLO, WEATHER, until
from tests.scripted import counting

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


@pytest.fixture
def local_requests(monkeypatch):
    """In offline mode the client refuses a local server too. It is to call nothing else."""
    small_folder()  # Found before offline mode is lifted.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
async def connect(local_requests):
    async with AsyncExitStack() as stack:
        yield lambda url, key="none", **options: stack.enter_async_context(
            AsyncInferenceClient(url, token=key, **options)
        )


@pytest.fixture
async def client(server, connect):
    return await connect(server.url)


async def streamed(client, **parameters):
    return [item async for item in await client.text_generation("Hi", stream=True, **parameters)]


async def generate(server, path="/generate", **parameters):
    return await server.http.post(path, json={"inputs": "Hi", "parameters": parameters})


def events(reply):
    lines = (line.removeprefix("data: ") for line in reply.text.splitlines() if line[:5] == "data:")
    return [json.loads(line) for line in lines if line != "[DONE]"]


async def test_the_root_gives_a_list_and_generate_an_object(server):
    reply = await generate(server)
    assert reply.json() == {"generated_text": "Hello there."}
    assert reply.headers["x-tokenyard-replica"] == "replica-1"
    assert server.prompt == "Hi"
    assert server.request.logprobs is None
    root = await server.http.post("/", content=b'{"inputs": "Hi", "parameters": null, "x": 1}')
    assert root.json() == [reply.json()]


async def test_details_list_every_token(server, client):
    reply = await client.text_generation(
        "Hi", details=True, top_n_tokens=1, return_full_text=True, seed=7, do_sample=True
    )
    details = reply.details
    assert reply.generated_text == "HiHello there."
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("eos_token", 4, 7)
    assert [token.text for token in details.tokens] == ["Hello", " there", ".", "<|im_end|>"]
    assert [token.special for token in details.tokens] == [False, False, False, True]
    assert (details.tokens[-1].id, details.tokens[-1].logprob) == (END_OF_TURN, -0.5)
    assert (len(details.top_tokens), details.prefill) == (4, [])


async def test_a_stream_has_an_event_for_each_token_and_the_whole_in_its_last(client):
    *earlier, last = stream = await streamed(client, details=True)
    assert [event.index for event in stream] == [1, 2, 3, 4]
    assert all(event.generated_text is None and event.details is None for event in earlier)
    assert last.generated_text == "Hello there."
    details = last.details
    assert (details.generated_tokens, details.input_length, details.seed) == (4, 1, None)
    assert "".join(await streamed(client)) == "Hello there."


async def test_a_stream_ends_properly_when_the_engine_ends_with_no_token(server, client):
    server.engine.script = lambda _: server.tokenizer.encode("Hello")
    *_, last = await streamed(client, details=True)
    assert (last.generated_text, last.details.finish_reason) == ("Hello", "eos_token")


@pytest.mark.parametrize(
    ("parameters", "text", "reason"),
    [
        ({"stop": ["ere. 日"]}, "Hello th", "stop_sequence"),
        ({"stop": ["Hello"]}, "", "stop_sequence"),
        ({"stop": ["there!", "🦩!"]}, "Hello there. 日本🦩", "eos_token"),
        ({"max_new_tokens": 2}, "Hello there", "length"),
    ],
)
async def test_tokens_join_to_the_text_however_it_ends(server, client, parameters, text, reason):
    server.say("Hello there. 日本🦩")
    whole = await client.text_generation("Hi", details=True, **parameters)
    stream = await streamed(client, details=True, **parameters)
    assert whole.generated_text == stream[-1].generated_text == text
    assert whole.details.finish_reason == stream[-1].details.finish_reason == reason
    assert whole.details.generated_tokens == stream[-1].details.generated_tokens == len(stream)
    for tokens in (whole.details.tokens, [event.token for event in stream]):
        assert "".join(token.text for token in tokens if not token.special) == text


async def test_stop_has_two_spellings(server):
    assert (await generate(server, stop_sequences=[" there"])).json()["generated_text"] == "Hello"


async def test_decoding_is_greedy_unless_sampling_is_asked_for(server):
    await generate(server, repetition_penalty=1.2, frequency_penalty=0.5, temperature=None)
    await generate(server, do_sample=True)
    await generate(server, top_k=5, top_p=0.9, temperature=0.7)
    greedy, sampled, warped = (request.sampling for request in server.engine.requests)
    assert (greedy.temperature, greedy.repetition_penalty) == (0, 1.2)
    assert (greedy.frequency_penalty, sampled.temperature) == (0.5, 1)
    assert (warped.top_k, warped.top_p, warped.temperature) == (5, 0.9, 0.7)
    assert sampled.seed != warped.seed


async def test_a_long_input_is_refused_unless_truncate_keeps_its_end(server, client):
    text = "word " * 3000 + "the very end"
    with pytest.raises(errors.ValidationError, match=r"2048.*3003"):
        await client.text_generation(text, stream=True)
    await client.text_generation(text, truncate=2)
    assert server.prompt == " very end"


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        ("/", {"typical_p": 0}),
        ("/", {"temperature": 0}),
        ("/", {"max_new_tokens": 0}),
        ("/", {"top_n_tokens": 21}),
        ("/generate", {"best_of": 2}),
        ("/generate", {"grammar": {"type": "json", "value": "{"}}),
        ("/generate", {"grammar": {"type": "regex", "value": "("}}),
        ("/generate", {"grammar": {"type": "regex", "value": 1}}),
        ("/generate_stream", {"best_of": 2, "do_sample": True}),
        ("/generate_stream", {"decoder_input_details": True}),
    ],
)
async def test_a_refusal_is_a_422_that_names_the_field(server, path, parameters):
    reply = await generate(server, path, **parameters)
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert f"parameters.{next(iter(parameters))}" in reply.json()["error"]
    assert not server.engine.requests


async def test_typical_p_turns_sampling_on_and_a_watermark_does_not(server, client):
    await client.text_generation("Hi", typical_p=0.9)
    assert server.request.sampling.typical_p == 0.9
    assert server.request.sampling.temperature > 0
    await client.text_generation("Hi", watermark=True)
    assert (server.request.sampling.watermark, server.request.sampling.temperature) == (True, 0)


async def test_adapter_id_picks_an_adapter_and_its_model(serve, connect):
    models = [
        {"name": "other", "source": str(small_folder())},
        {"name": "chat", "source": str(small_folder()), "adapters": {"sql": "acme/sql"}},
    ]
    server = await serve({"models": models})
    await (await connect(server.url)).text_generation("Hi", adapter_id="sql")
    assert server.request.adapter.source == "acme/sql"
    assert (await generate(server, "/models/chat/generate", adapter_id="")).is_success
    assert server.request.adapter is None
    refused = await generate(server, "/models/other/generate", adapter_id="sql")
    assert (refused.status_code, "no adapter 'sql'" in refused.json()["error"]) == (404, True)
    chat = await server.http.post("/models/sql", json={"messages": HELLO})
    assert chat.json()["model"] == "sql"
    assert (await server.http.get("/models/sql/info")).json()["model_id"] == "sql"


@pytest.mark.parametrize("body", [b"", b"[]", b"{}", b'{"inputs": ""}', b'{"messages": []}'])
async def test_a_body_that_is_neither_task_is_a_422(server, body):
    reply = await server.http.post("/", content=body)
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")


@pytest.mark.parametrize(
    ("error", "status", "kind"),
    [(EngineError("No."), 424, "generation"), (OverloadedError("No."), 429, "overloaded")],
)
async def test_a_failure_has_tgis_status(server, error, status, kind):
    def script(_):
        raise error

    server.engine.script = script
    reply = await generate(server)
    assert (reply.status_code, reply.json()) == (status, {"error": "No.", "error_type": kind})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("task", [{"inputs": "Hi"}, {"messages": HELLO}])
async def test_an_answer_that_breaks_is_an_incomplete_generation(serve, task, stream):
    server = await serve({"limits": {"queue_timeout_s": 0.1, "wake_timeout_s": 0.1}})
    server.engine.dies_after = 2
    reply = await server.http.post("/", json=task | {"stream": stream})
    *earlier, last = events(reply) if stream else [reply.json()]
    assert reply.status_code == (200 if stream else 500)
    assert last["error_type"] == "incomplete_generation"
    assert not any(event.get("generated_text") for event in earlier)


async def test_a_client_that_hangs_up_stops_the_engine(server):
    server.engine.script, server.engine.step_s = counting, 0.05
    async with server.http.stream("POST", "/generate_stream", json={"inputs": "Hi"}) as reply:
        await anext(reply.aiter_lines())
    await until(lambda: not server.engine.running)


async def test_the_path_chooses_among_models(serve, connect):
    models = [{"name": name, "source": str(small_folder())} for name in ("org/one", "two")]
    server = await serve({"models": models})
    client = await connect(f"{server.url}/models/org/one", provider="hf-inference")
    assert await client.text_generation("Hi") == "Hello there."
    assert (await client.chat_completion(HELLO)).model == "org/one"
    assert (await client.get_endpoint_info())["model_id"] == "org/one"
    assert (await server.http.post("/models/two", json={"messages": HELLO})).json()[
        "model"
    ] == "two"
    assert (await generate(server, "/models/org/one/generate")).json()["generated_text"]
    unnamed, unknown = await generate(server), await generate(server, "/models/three")
    assert (unnamed.status_code, unknown.status_code) == (422, 404)
    assert "/models/NAME" in unnamed.json()["error"]
    assert "org/one, two" in unknown.json()["error"]


async def test_a_key_is_needed_if_the_server_has_keys(serve, connect, tmp_path):
    (tmp_path / "keys.yaml").write_text("keys: [{key: secret, tenant: red}]")
    server = await serve({"keys_file": str(tmp_path / "keys.yaml")})
    for path in ("/", "/generate", "/tokenize", "/models/chat"):
        reply = await generate(server, path)
        assert (reply.status_code, reply.json()["error_type"]) == (401, "unauthorized")
    assert await (await connect(server.url, "secret")).text_generation("Hi") == "Hello there."


async def test_info_has_the_models_limits(server, connect):
    client = await connect(server.url, provider="hf-inference")
    info = await client.get_endpoint_info()
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (2047, 2048)
    assert info["max_concurrent_requests"] == 16 + 256


async def test_tokenize_finds_each_token_in_the_bytes_of_the_input(server):
    text = "<|im_start|>Héllo  🦩 there"
    tokens = (await server.http.post("/tokenize", json={"inputs": text})).json()
    assert [token["id"] for token in tokens] == server.tokenizer.encode(text)
    spans = [text.encode()[token["start"] : token["stop"]] for token in tokens]
    assert spans == [server.tokenizer.bytes_of(token["id"]) for token in tokens]
    assert b"".join(spans).decode() == text
    assert tokens[-1]["text"] == " there"


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, "Hello there.", "eos_token"),
        ({"stop": " there"}, "Hello", "stop_sequence"),
        ({"stop": ["x", "."]}, "Hello there", "stop_sequence"),
        ({"max_tokens": 1}, "Hello", "length"),
    ],
)
async def test_messages_at_the_root_are_the_chat_task(server, fields, text, reason):
    body = {"messages": HELLO} | fields
    (choice,) = (await server.http.post("/", json=body)).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, reason)
    chunks = events(await server.http.post("/", json=body | {"stream": True}))
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == text
    assert chunks[-1]["choices"][0]["finish_reason"] == reason
    assert len({chunk["created"] for chunk in chunks}) == 1


async def test_todays_chat_client_needs_no_model(server, client):
    assert (await client.chat_completion(HELLO)).choices[0].message.content == "Hello there."
    chunks = await client.chat_completion(HELLO, stream=True)
    assert "".join([c.choices[0].delta.content or "" async for c in chunks]) == "Hello there."


@pytest.fixture
def conforms():
    package = os.environ.get("TOKENYARD_HF_TASKS")
    if not package:
        pytest.skip("TOKENYARD_HF_TASKS does not name the folder of npm's @huggingface/tasks")

    def check(name, instances):
        task, _, file = name.partition("/")
        text = (Path(package) / "src/tasks" / task / "spec" / f"{file}.json").read_text()
        schema = json.loads(text, object_hook=with_null)
        assert instances
        for instance in instances:
            jsonschema.validate(instance, schema)

    def with_null(schema):
        """The schemas use OpenAPI's `nullable`, which JSON Schema lacks."""
        nullable = schema.pop("nullable", False)
        return {"anyOf": [schema, {"type": "null"}]} if nullable else schema

    return check


async def test_replies_conform_to_the_published_schemas(server, conforms):
    detailed = {"details": True, "top_n_tokens": 1, "do_sample": True}
    for parameters in ({}, detailed, detailed | {"best_of": 2, "decoder_input_details": True}):
        conforms("text-generation/output", (await generate(server, "/", **parameters)).json())
    for parameters in ({}, detailed):
        reply = await generate(server, "/generate_stream", **parameters)
        conforms("text-generation/stream_output", events(reply))
    for text in ("Hello.", '<tool_call>{"name": "get_weather", "arguments": {}}</tool_call>'):
        server.say(text)
        body = {"messages": HELLO, "tools": [WEATHER], "logprobs": True}
        conforms("chat-completion/output", [(await server.http.post("/", json=body)).json()])
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        conforms("chat-completion/stream_output", events(await server.http.post("/", json=body)))


def use_the_real_model(client):
    prompt = "The capital of France is"
    reply = client.text_generation(
        prompt, max_new_tokens=4, details=True, decoder_input_details=True, top_n_tokens=2
    )
    details = reply.details
    assert reply.generated_text.startswith(" Paris")
    assert "".join(token.text for token in details.prefill) == prompt
    assert [token.logprob is None for token in details.prefill] == [True] + [False] * 4
    assert [top[0]["id"] for top in details.top_tokens] == [token.id for token in details.tokens]
    stream = client.text_generation(prompt, max_new_tokens=4, stream=True)
    assert "".join(stream) == reply.generated_text

    sampled = {"max_new_tokens": 6, "temperature": 1.5, "details": True}
    best = client.text_generation("Once", best_of=3, seed=1, **sampled).details
    ranked = [best, *best.best_of_sequences]
    means = [sum(token.logprob for token in s.tokens) / len(s.tokens) for s in ranked]
    assert means == sorted(means, reverse=True)
    assert sorted(sequence.seed for sequence in ranked) == [1, 2, 3]
    again = client.text_generation("Once", seed=best.seed, **sampled).details
    assert again.tokens[0].id == best.tokens[0].id

    schema = CITY | {"additionalProperties": False}
    for grammar in (
        {"type": "json", "value": schema},
        {"type": "json", "value": json.dumps(schema)},
        {"type": "json_schema", "value": {"name": "city", "schema": schema}},
    ):
        assert json.loads(client.text_generation("City:", grammar=grammar)) == {"city": "Oslo"}
    digits = {"type": "regex", "value": "[0-9]{3}"}
    *_, last = stream = list(
        client.text_generation("N:", grammar=digits, stream=True, details=True)
    )
    assert last.generated_text.isdigit()
    assert last.details.generated_tokens == len(stream)

    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    chat = client.chat_completion(HELLO, response_format=wanted)
    assert json.loads(chat.choices[0].message.content) == {"city": "Oslo"}

    messages = [
        {"role": "user", "content": "What is the capital of France? Answer in one sentence."},
        {"role": "assistant", "content": "The capital of France is"},
    ]
    cached = []
    for cache_prompt in (True, True, False):
        controls = {"continue_final_message": True, "cache_prompt": cache_prompt}
        chat = client.chat_completion(messages, max_tokens=1, temperature=0, extra_body=controls)
        assert chat.choices[0].message.content == " Paris"
        cached.append(chat.usage["prompt_tokens_details"]["cached_tokens"])
    assert cached[1] > cached[2] == 0


async def test_the_real_model_through_the_blocking_client(real_server, local_requests):
    with InferenceClient(real_server.url, token="none") as client:
        await asyncio.to_thread(use_the_real_model, client)
