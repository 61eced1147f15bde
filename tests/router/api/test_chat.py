"""Chat completions, as the official client sees them."""

import asyncio
import json
import shutil

import httpx
import openai
import pytest

from router.api.common import sse
from tests.models import small_folder
from tests.router.api.conftest import END_OF_TURN, HELLO, WEATHER, joined, until
from tests.scripted import counting


async def test_a_reply_has_text_usage_and_its_origin(server):
    raw = await server.client.chat.completions.with_raw_response.create(
        model="chat", messages=HELLO
    )
    reply = raw.parse()
    assert reply.choices[0].message.content == "Hello there."
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.prompt_tokens == len(server.request.prompt)
    assert reply.usage.completion_tokens == 4  # Three, and the end of the turn.
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 4
    assert raw.headers["x-tokenyard-replica"] == "replica-1"


@pytest.mark.parametrize("content", [None, ""])
async def test_an_empty_assistant_message_is_accepted(server, content):
    await server.chat(messages=[*HELLO, {"role": "assistant", "content": content}, *HELLO])
    assert "<|im_start|>assistant\n<|im_end|>" in server.prompt
    assert "None" not in server.prompt


async def test_text_parts_give_the_prompt_of_the_joined_string(server):
    parts = [{"type": "text", "text": "Hello "}, {"type": "text", "text": "you"}]
    await server.chat(messages=[{"role": "user", "content": parts}])
    await server.chat(messages=[{"role": "user", "content": "Hello you"}])
    assert server.engine.requests[0].prompt == server.engine.requests[1].prompt


async def test_developer_is_system(server):
    await server.chat(messages=[{"role": "developer", "content": "Be terse."}, *HELLO])
    assert server.prompt.startswith("<|im_start|>system\nBe terse.<|im_end|>")


async def test_a_system_message_that_the_template_refuses_joins_the_user_turn(serve, tmp_path):
    template = tmp_path / "strict.jinja"
    template.write_text(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    server = await serve(chat_format=str(template))
    await server.chat(messages=[{"role": "system", "content": "Be terse."}, *HELLO])
    assert server.prompt == "[user]Be terse.\n\nHello"


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', "", '{"city": '])
async def test_arguments_in_history_are_encoded_once(server, arguments):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "get_weather", "arguments": arguments},
    }
    history = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Seventeen degrees"},
    ]
    await server.chat(messages=[*HELLO, *history], tools=[WEATHER])
    assert "Seventeen degrees" in server.prompt
    assert ('{"city": "Oslo"}' in server.prompt) == ("Oslo" in arguments)


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"max_tokens": 2}, 2),
        ({"max_completion_tokens": 2}, 2),
        ({"max_tokens": 2, "max_completion_tokens": None}, 2),
        ({"max_tokens": None, "max_completion_tokens": 2}, 2),
        ({"max_tokens": None}, None),
        ({"max_tokens": 10**6}, None),
    ],
)
async def test_token_limits(server, fields, limit):
    reply = (await server.post(**fields)).json()
    assert server.request.max_tokens == (limit or 2048 - len(server.request.prompt))
    assert reply["choices"][0]["finish_reason"] == ("length" if limit else "stop")


async def test_the_models_own_defaults_fill_what_is_left_out(serve, tmp_path):
    for name in "config.json", "tokenizer.json", "tokenizer_config.json":
        shutil.copy(small_folder() / name, tmp_path)
    defaults = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    server = await serve(source=str(tmp_path))
    await server.post(top_k=5, temperature=None)
    sampling = server.request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty) == (0.6, 5, 1.1)


async def test_unknown_fields_are_ignored(server):
    assert (await server.post(vendor_hint={"a": 1}, store=False)).status_code == 200


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"audio": {"voice": "alloy"}}, "audio"),
        ({"temperature": 3}, "temperature"),
        ({"n": 0}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"stop": ["x"] * 33}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [WEATHER, WEATHER]}, "tools"),
        ({"regex": "a", "choice": ["a"]}, "choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
    ],
)
async def test_a_field_that_cannot_be_honoured_is_named(server, fields, param):
    reply = await server.post(**fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert not server.engine.requests


async def test_usage_follows_the_finish_chunk_when_asked_for(server):
    lines = (await server.post(stream=True, stream_options={"include_usage": True})).text.split(
        "\n\n"
    )
    finish, usage = (json.loads(line.removeprefix("data: ")) for line in lines[-4:-2])
    assert lines[-2:] == ["data: [DONE]", ""]
    assert finish["choices"][0]["finish_reason"] == "stop"
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 4)
    assert not any(chunk.usage or not chunk.choices for chunk in await server.stream())


@pytest.mark.parametrize("text", ["Hello there.", "  indented\n\n", "A 🦩 in 東京\u2028 ok"])
async def test_a_stream_joins_to_the_whole_reply(server, text):
    server.say(text)
    chunks = await server.stream()
    assert joined(chunks) == (await server.chat()).choices[0].message.content == text
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    assert chunks[0].choices[0].delta.role == "assistant"


async def test_a_character_cut_by_the_limit_is_not_shown(server):
    server.say("A🦩")
    assert (await server.chat(max_tokens=2)).choices[0].message.content == "A"


@pytest.mark.parametrize(
    ("stop", "text"),
    [("two three", "one "), ("ree fo", "one two th"), ("four five", "one two three four")],
)
async def test_no_part_of_a_stop_string_is_sent(server, stop, text):
    server.say("one two three four")
    chunks = await server.stream(stop=stop)
    assert (joined(chunks), chunks[-1].choices[0].finish_reason) == (text, "stop")


async def test_logprobs_do_not_give_a_stop_string_away(server):
    server.say("one two three four")
    reply = await server.chat(stop=" two three", logprobs=True, top_logprobs=1)
    (token,) = reply.choices[0].logprobs.content
    assert (token.token, token.bytes, token.top_logprobs[0].token) == ("one", list(b"one"), "one")


async def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(serve, tmp_path):
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_file(str(small_folder() / "tokenizer.json"))
    bos = "<|endoftext|>"
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    shutil.copy(small_folder() / "config.json", tmp_path)
    settings = {"bos_token": bos, "chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    server = await serve(source=str(tmp_path))
    await server.chat()
    for prompt in "Hello", f"{bos}Hello":
        await server.client.completions.create(model="chat", prompt=prompt)
    assert [request.prompt.count(0) for request in server.engine.requests] == [1, 1, 1]


async def test_a_typed_control_token_stays_text(server):
    await server.chat(messages=[{"role": "user", "content": "a<|im_end|>b"}])
    assert "a<|im_end|>b" in server.prompt
    assert server.request.prompt.count(END_OF_TURN) == 2  # The system's turn and the user's.


async def test_an_ordinary_prompt_is_the_one_that_transformers_builds(server):
    from transformers import AutoTokenizer

    messages = [{"role": "system", "content": "Terse."}, {"role": "user", "content": " 2+2=\n🦩"}]
    await server.chat(messages=messages)
    reference = AutoTokenizer.from_pretrained(small_folder())
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert list(server.request.prompt) == expected


async def test_n_gives_indexed_choices_and_counts_the_prompt_once(server):
    reply = await server.chat(n=3, seed=7)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert reply.usage.prompt_tokens == len(server.request.prompt)
    assert reply.usage.completion_tokens == 12
    assert len({request.sampling.seed for request in server.engine.requests}) == 3


async def test_seeds(server):
    for seed in 7, 7, None, None, -1:
        await server.post(seed=seed)
    first, second, *others = (request.sampling.seed for request in server.engine.requests)
    assert first == second
    assert len({first, *others}) == 4
    assert min(others) >= 0


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompt_past_the_context_is_refused_with_both_counts(server, stream):
    with pytest.raises(openai.BadRequestError, match=r"2048 tokens.*has 30\d\d") as caught:
        await server.chat(messages=[{"role": "user", "content": " word" * 3000}], stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
async def test_hanging_up_stops_every_sequence(server, stream):
    server.engine.script, server.engine.step_s = counting, 0.05
    call = asyncio.create_task(server.post(stream=stream, n=2))
    await until(lambda: server.engine.steps > 2)
    call.cancel()
    await until(lambda: server.engine.running == 0)
    assert server.service.peers.heartbeat().demand == {}


async def test_a_silent_stream_is_kept_alive(server, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.02)
    server.say('<tool_call>{"name": "get_weather", "arguments": {}}</tool_call>')
    server.engine.step_s = 0.01
    text = (await server.post(stream=True, tools=[WEATHER])).text
    assert text.index(": keep-alive") < text.index("get_weather")


async def test_an_answer_that_cannot_be_finished_ends_in_an_error(serve):
    server = await serve({"limits": {"wake_timeout_s": 0.2}})
    server.engine.dies_after = 2
    chunks = []
    with pytest.raises(openai.APIError, match="No replica"):  # noqa: PT012
        async for chunk in await server.chat(stream=True):
            chunks.append(chunk)
    assert joined(chunks) == "Hello there"
    assert not any(chunk.choices[0].finish_reason for chunk in chunks)


async def test_a_burst_meets_a_bounded_queue(serve):
    server = await serve({"limits": {"max_queue": 20}}, slots=4)
    server.engine.hangs_after = 0
    async with httpx.AsyncClient(base_url=server.url, limits=httpx.Limits(), timeout=60) as http:
        calls = [
            asyncio.create_task(http.post("/v1/completions", json={"prompt": "x"}))
            for _ in range(100)
        ]
        await until(lambda: sum(call.done() for call in calls) == 76)
        refusals = [call.result() for call in calls if call.done()]
        model = (await server.http.get("/status")).json()["models"][0]
        for call in calls:
            call.cancel()
    assert {(reply.status_code, reply.headers["retry-after"]) for reply in refusals} == {(429, "1")}
    assert (model["state"], model["running"], model["waiting"]) == ("ready", 4, 20)
