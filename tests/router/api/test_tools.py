"""Tool calls, reasoning and constraints, from the wire to the engine and back."""

import json

import pytest

from tests.router.api.conftest import HELLO, WEATHER, joined

OSLO = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
LIMA = OSLO.replace("Oslo", "Lima")


def cities(message):
    return [json.loads(call.function.arguments)["city"] for call in message.tool_calls or ()]


async def assembled(server, **fields):
    """A streamed reply, as the official client's own accumulator puts it together."""
    async with server.client.chat.completions.stream(model="chat", messages=HELLO, **fields) as s:
        events = [event async for event in s]
        return s.current_completion_snapshot.choices[0], events


async def test_calls_are_the_same_streamed_and_whole(server):
    server.say(f"Let me look.\n{OSLO}\n{LIMA}")
    whole = (await server.chat(tools=[WEATHER])).choices[0]
    streamed, _ = await assembled(server, extra_body={"tools": [WEATHER]})
    for choice in whole, streamed:
        assert (choice.message.content, cities(choice.message)) == (
            "Let me look.",
            ["Oslo", "Lima"],
        )
        assert choice.finish_reason == "tool_calls"
        assert len({call.id for call in choice.message.tool_calls}) == 2


@pytest.mark.parametrize("as_they_come", [False, True])
async def test_arguments_come_in_pieces_only_on_request(server, as_they_come):
    server.say(OSLO)
    chunks = await server.stream(
        tools=[WEATHER], extra_body={"stream_tool_arguments": as_they_come}
    )
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert json.loads("".join(call.function.arguments for call in calls)) == {"city": "Oslo"}
    assert (len(calls) > 1) == as_they_come


async def test_a_cut_off_call_stays_in_content(server):
    server.say(OSLO)
    choice = (await server.chat(tools=[WEATHER], max_tokens=15)).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert len(choice.message.content) > 20
    assert OSLO.startswith(choice.message.content)


async def test_a_streamed_call_that_breaks_is_not_announced_as_callable(server):
    server.say('<tool_call>\n{"name": "get_weather", "arguments": {"city": "Os')
    chunks = await server.stream(tools=[WEATHER], extra_body={"stream_tool_arguments": True})
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert '"city": "Os' in joined(chunks)


@pytest.mark.parametrize(("dedupe", "expected"), [(False, ["Oslo", "Oslo"]), (True, ["Oslo"])])
async def test_identical_calls(serve, dedupe, expected):
    server = await serve(dedupe_tool_calls=dedupe)
    server.say(OSLO + OSLO)
    assert cities((await server.chat(tools=[WEATHER])).choices[0].message) == expected


async def test_without_parallel_calls_the_turn_ends_at_one(server):
    server.say(OSLO + LIMA)
    choice = (await server.chat(tools=[WEATHER], parallel_tool_calls=False)).choices[0]
    assert (cities(choice.message), choice.finish_reason) == (["Oslo"], "tool_calls")


async def test_tool_choice_none_shows_no_tools_and_reads_no_calls(server):
    server.say(OSLO)
    message = (await server.chat(tools=[WEATHER], tool_choice="none")).choices[0].message
    assert (message.content, message.tool_calls) == (OSLO, None)
    assert "get_weather" not in server.prompt


async def test_the_older_functions(server):
    server.say(OSLO)
    functions = [WEATHER["function"]]
    choice = (await server.chat(functions=functions)).choices[0]
    assert (choice.finish_reason, choice.message.function_call.name) == (
        "function_call",
        "get_weather",
    )
    chunks = await server.stream(functions=functions)
    assert any(chunk.choices[0].delta.function_call for chunk in chunks)
    result = {"role": "function", "name": "get_weather", "content": "Seventeen"}
    await server.chat(functions=functions, messages=[*HELLO, choice.message, result])
    assert server.prompt.index("Oslo") < server.prompt.index("Seventeen")


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_reasoning_comes_apart_and_is_counted(serve, field):
    server = await serve(reasoning_field=field)
    server.say("<think>one two three four five</think>Six.")
    reply = await server.chat()
    message = reply.choices[0].message
    assert (getattr(message, field), message.content) == ("one two three four five", "Six.")
    assert 5 <= reply.usage.completion_tokens_details.reasoning_tokens <= 11
    assert joined(await server.stream(), field) == "one two three four five"


@pytest.fixture
async def thinker(serve, tmp_path):
    template = tmp_path / "thinker.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\n{% endfor %}"
        "assistant: <think>{% if enable_thinking is false %}</think>{% endif %}"
    )
    return await serve(chat_format=str(template))


async def test_reasoning_that_the_prompt_opened(thinker):
    thinker.say("Hmm.</think>Yes.")
    message = (await thinker.chat()).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hmm.", "Yes.")


@pytest.mark.parametrize(
    "switch",
    [
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"thinking": False}},
    ],
)
async def test_thinking_can_be_switched_off(thinker, switch):
    reply = (await thinker.post(**switch)).json()
    assert thinker.prompt.endswith("<think></think>")
    assert reply["choices"][0]["message"]["content"] == "Hello there."


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_reasoning_in_history_reaches_the_template(thinker, field):
    await thinker.post(
        messages=[*HELLO, {"role": "assistant", "content": "Hi", field: "Hm"}, *HELLO]
    )
    assert "<think>Hm</think>Hi" in thinker.prompt


async def test_a_schema_that_cannot_be_enforced_names_the_part(server):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    reply = await server.post(response_format={"type": "json_object", "schema": schema})
    assert reply.status_code == 400
    assert "uniqueItems" in reply.json()["error"]["message"]


async def test_auto_holds_calls_unless_the_turn_cannot_take_a_grammar(server):
    await server.chat(tools=[WEATHER])
    assert "get_weather" in server.request.grammar
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    for fields in (
        {"tool_choice": "none"},
        {"ignore_eos": True, "max_tokens": 2},
        {"messages": begun, "continue_final_message": True},
    ):
        assert (await server.post(tools=[WEATHER], **fields)).status_code == 200
        assert server.request.grammar is None


async def test_a_call_in_reasoning_that_never_closes_is_made(server):
    server.say(f"<think>I need the weather.\n{OSLO}")
    whole = (await server.chat(tools=[WEATHER])).choices[0]
    streamed, _ = await assembled(server, extra_body={"tools": [WEATHER]})
    for choice in whole, streamed:
        assert (cities(choice.message), choice.finish_reason) == (["Oslo"], "tool_calls")
    server.say(f"<think>Perhaps\n{OSLO} Or not.")
    stopped = (await server.chat(tools=[WEATHER], stop=" Or")).choices[0]
    assert (cities(stopped.message), stopped.finish_reason) == ([], "stop")


@pytest.mark.parametrize(("strict", "status"), [(None, 200), (False, 200), (True, 400)])
async def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(server, strict, status):
    schema = {"type": "object", "properties": {"v": {"type": "string", "format": "path"}}}
    wanted = {"name": "save"} | ({} if strict is None else {"strict": strict})
    tools = [{"type": "function", "function": {**wanted, "parameters": schema}}]
    for fields in (
        {"tools": tools},
        {"tools": tools, "tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {**wanted, "schema": schema}}},
    ):
        assert (await server.post(**fields)).status_code == status
