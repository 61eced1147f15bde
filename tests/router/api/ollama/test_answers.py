"""/api/chat and /api/generate, through the official client."""

import json

import ollama
import pytest

from router.api.common import sse
from tests.pictures import drawing, image_file
from tests.router.api.conftest import HELLO, WEATHER, until
from tests.router.api.ollama.conftest import refused, streamed
from tests.router.api.test_embeddings import pool_of
from tests.router.api.test_tools import LIMA, OSLO
from tests.router.grammar.walking import allows
from tests.scripted import ScriptedEngine


def text_of(pieces):
    return "".join(piece.message.content for piece in pieces)


async def test_a_stream_joins_to_the_whole_reply(server, client):
    server.say(said := "Hello\u2028there 🙂\n\x85.")
    whole = await client.chat("chat:latest", HELLO)
    *pieces, last = await streamed(client.chat("chat:latest", HELLO, stream=True))
    assert whole.message.content == text_of([*pieces, last]) == said
    assert not any(piece.done or piece.done_reason for piece in pieces)
    for end in whole, last:
        assert (end.model, end.done, end.done_reason) == ("chat:latest", True, "stop")
        assert end.prompt_eval_count == len(server.request.prompt)
        assert end.eval_count == len(server.tokenizer.encode_rendered(said)) + 1
        parts = end.load_duration, end.prompt_eval_duration, end.eval_duration
        assert min(parts) > 0
        assert sum(parts) == pytest.approx(end.total_duration, abs=10)


async def test_curl_gets_a_stream_unless_it_asks_otherwise(server):
    form = {"content-type": "application/x-www-form-urlencoded"}
    reply = await server.http.post("/api/generate", content='{"prompt": "Hi"}', headers=form)
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert reply.headers["x-tokenyard-replica"] == "replica-1"
    lines = list(map(json.loads, reply.text.splitlines()))
    assert "".join(line["response"] for line in lines) == "Hello there."


async def test_a_broken_stream_ends_in_an_error_and_is_never_done(serve, connect):
    server = await serve({"limits": {"wake_timeout_s": 0.05}})
    # A request would wait no longer than that for the tokenizer.
    await until(lambda: server.service.models.entries["chat"].served)
    server.engine.hangs_after = 1
    stream = await connect(server).chat("chat", HELLO, stream=True)
    first = await anext(stream)
    assert (first.message.content, first.done) == ("Hello", False)
    pool, _ = await pool_of(server)
    pool.remove("replica-1")
    await server.engine.interrupt(server.request.id)
    with pytest.raises(ollama.ResponseError, match="No replica"):
        await anext(stream)


async def test_an_answer_moves_to_another_replica(server, client):
    server.engine.hangs_after = 1
    stream = await client.chat("chat", HELLO, stream=True)
    first = await anext(stream)
    pool, _ = await pool_of(server)
    other = ScriptedEngine(server.engine.script, vocabulary=server.tokenizer.fingerprint)
    pool.add("replica-2", other)
    pool.remove("replica-1")
    await server.engine.interrupt(server.request.id)
    assert text_of([first, *[piece async for piece in stream]]) == "Hello there."
    assert other.requests[0].generated


async def test_a_silence_is_filled_with_pieces_that_the_client_can_read(
    server, client, monkeypatch
):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.005)
    server.engine.hangs_after = 1
    stream = await client.chat("chat", HELLO, stream=True)
    while (piece := await anext(stream)).message.content:
        assert piece.message.content == "Hello"
    assert piece.done is False
    await stream.aclose()
    await until(lambda: not server.engine.running)


async def test_calls_come_whole_and_go_back_with_their_results(server, client):
    server.say(f"Let me look.\n{OSLO}\n{LIMA}")
    whole = await client.chat("chat", HELLO, tools=[WEATHER])
    pieces = await streamed(client.chat("chat", HELLO, tools=[WEATHER], stream=True))
    calls = [call for piece in pieces for call in piece.message.tool_calls or ()]
    assert calls == whole.message.tool_calls
    assert [call.function.arguments for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    assert (whole.message.content, whole.done_reason) == ("Let me look.", "stop")
    results = [{"role": "tool", "tool_name": "get_weather", "content": t} for t in ("Ice", "Fog")]
    await client.chat("chat", [*HELLO, whole.message, *results], tools=[WEATHER])
    places = [server.prompt.index(text) for text in ('{"city": "Lima"}', "Ice", "Fog")]
    assert places == sorted(places)


async def test_thinking_is_switched_and_comes_apart(thinker, connect):
    client = connect(thinker)
    thinker.say("<think>Hm</think>So")
    message = (await client.chat("chat", HELLO, think="high")).message
    assert (message.thinking, message.content) == ("Hm", "So")
    assert thinker.prompt.endswith("high<|im_start|>assistant\n")
    pieces = await streamed(client.generate("chat", "Hi", stream=True))
    assert "".join(piece.thinking or "" for piece in pieces) == "Hm"
    await client.chat("chat", [*HELLO, message, *HELLO], think=False)
    assert "<think>Hm</think>So" in thinker.prompt
    assert thinker.prompt.endswith("<think></think>")


async def test_a_model_that_cannot_think_says_so(client):
    assert "does not support thinking" in await refused(client.chat("chat", HELLO, think=True))
    assert (await client.chat("chat", HELLO, think=False)).done


async def test_images_reach_the_engine_or_are_refused(seeing, connect, client):
    server, picture = await seeing(), image_file(drawing("red", size=(64, 48)))
    await connect(server).chat("chat", [HELLO[0] | {"images": [picture]}])
    await connect(server).generate("chat", images=[picture])
    assert [len(request.media) for request in server.engine.requests] == [1, 1]
    assert "vision" in (await connect(server).show("chat")).capabilities
    assert await refused(client.generate("chat", "Hi", images=[picture]))


async def test_format_holds_the_answer(server, client):
    await client.chat("chat", HELLO, format="json")
    assert allows(server.request.grammar, '{"a": 1}')
    assert not allows(server.request.grammar, "Hello")
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    await client.generate("chat", "Hi", format=schema, raw=True)
    assert allows(server.request.grammar, '{"n": 1}')
    assert not allows(server.request.grammar, '{"a": 1}')
    await client.chat("chat", HELLO, format="")
    assert server.request.grammar is None


async def test_the_assistants_last_message_is_continued(server, client):
    await client.chat("chat", [*HELLO, {"role": "Assistant", "content": "Well,"}])
    assert server.prompt.endswith("assistant\nWell,")


async def test_a_raw_prompt_has_no_template(server, client):
    reply = await client.generate("chat", "Once upon", raw=True)
    assert (server.prompt, reply.context) == ("Once upon", None)
    assert "system" in await refused(client.generate("chat", "Hi", raw=True, system="Be brief."))


async def test_context_gives_the_prompt_of_the_same_chat(server, client):
    *_, last = await streamed(client.generate("chat", "Héllo", system="Be brief.", stream=True))
    await client.generate("chat", "More", context=last.context)
    continued = server.prompt
    turns = {"system": "Be brief.", "user": "Héllo", "assistant": "Hello there."}.items()
    messages = [{"role": role, "content": text} for role, text in (*turns, ("user", "More"))]
    await client.chat("chat", messages)
    assert server.prompt == continued
    await client.generate("chat", "More", context=last.context, system="Be kind.")
    assert server.prompt == continued.replace("brief", "kind")
    for foreign in [1, 2, 3], [2**40], last.context[1:]:
        assert "context" in await refused(client.generate("chat", "More", context=foreign))


async def test_logprobs(client):
    reply = await client.generate("chat", "Hi", logprobs=True, top_logprobs=1)
    assert "".join(entry.token for entry in reply.logprobs) == reply.response
    assert reply.logprobs[0].top_logprobs[0].logprob == -0.5
