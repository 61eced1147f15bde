"""Custom, namespace, deferred and hosted tools, on each API that has them."""

import json

import pytest
from openai.types.chat import ChatCompletion

from tests.router.api.conftest import HELLO, WEATHER
from tests.router.api.responses.conftest import TOOL, checked, create, events_of, post
from tests.router.grammar.walking import allows

SQL = 'SELECT "a"\nFROM t'
CUSTOM = {"type": "custom", "name": "sql"}
FILES = {"type": "namespace", "name": "mcp__files__", "description": "", "tools": [TOOL, CUSTOM]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
ANTHROPIC_TOOL = {"name": "get_tide", "description": "Ebb and flow.", "input_schema": {}}


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def messages(server, *turns, **fields):
    body = {"max_tokens": 99, "messages": [*HELLO, *turns], **fields}
    return (await server.http.post("/v1/messages", json=body)).raise_for_status()


async def test_a_custom_call_goes_round_on_responses(server):
    server.say(calling("sql", input=SQL))
    asked = {"tools": [CUSTOM], "stream_tool_arguments": True}
    events = events_of(await post(server, stream=True, **asked))
    (delta,) = (e.delta for e in events if e.type == "response.custom_tool_call_input.delta")
    (call,) = events[-1].response.output
    assert (call.type, call.name, call.input, delta) == ("custom_tool_call", "sql", SQL, SQL)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "1 row"}
    checked(
        await post(server, input=[result], previous_response_id=events[-1].response.id, **asked)
    )
    chained = server.prompt
    checked(await post(server, input=[*HELLO, call.to_dict(), result], **asked))
    assert server.prompt == chained
    assert json.dumps({"input": SQL}) in chained
    assert "1 row" in chained


async def test_a_custom_call_goes_round_on_chat(server):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "(?s)SELECT .*"}}
    tools = [WEATHER, {"type": "custom", "custom": {"name": "sql", "format": grammar}}]
    server.say(calling("sql", input=SQL))
    reply = await server.post(
        tools=tools, tool_choice={"type": "custom", "custom": {"name": "sql"}}
    )
    message = ChatCompletion.model_validate_json(reply.content, strict=True).choices[0].message
    assert message.tool_calls[0].custom.input == SQL
    assert allows(server.request.grammar, calling("sql", input=SQL))
    assert not allows(server.request.grammar, calling("sql", input="DROP t"))
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "1 row"}
    await server.chat(messages=[*HELLO, message.to_dict(), result], tools=tools)
    assert json.dumps({"input": SQL}) in server.prompt


async def test_a_namespace_keeps_tools_of_one_name_apart(server):
    server.say(calling("mcp__files__get_weather") + "\n" + calling("get_weather"))
    inside, outside = checked(await post(server, tools=[FILES, TOOL])).output
    assert (inside.namespace, inside.name) == ("mcp__files__", "get_weather")
    assert (outside.namespace, outside.name) == (None, "get_weather")
    result = {"type": "function_call_output", "call_id": inside.call_id, "output": "Rain"}
    await create(server, input=[*HELLO, inside.to_dict(), result], tools=[FILES])
    assert "The tool mcp__files__get_weather returned" in server.prompt
    await create(server, tools=[FILES], tool_choice={"type": "custom", "name": "sql"})
    assert allows(server.request.grammar, calling("mcp__files__sql", input="x"))


async def test_a_tool_that_a_client_finds_is_callable_and_the_prompt_keeps_its_start(server):
    server.say(calling("tool_search", query="weather"))
    (call,) = events_of(await post(server, tools=[SEARCH], stream=True))[-1].response.output
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "weather"})
    before = server.prompt
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [FILES]}
    server.say(calling("mcp__files__sql", input=SQL))
    reply = checked(await post(server, tools=[SEARCH], input=[*HELLO, call.to_dict(), found]))
    assert (reply.output[0].namespace, reply.output[0].input) == ("mcp__files__", SQL)
    assert "mcp__files__sql" in server.prompt.removeprefix(before)
    assert server.prompt.startswith(before)


async def test_a_deferred_tool_is_declared_where_it_is_found(server):
    find, deferred = {"name": "find", "input_schema": {}}, ANTHROPIC_TOOL | {"defer_loading": True}
    await messages(server, tools=[find, deferred])
    before = server.prompt
    assert "get_tide" not in before
    use = {"type": "tool_use", "id": "1", "name": "find", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "get_tide"}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    turns = {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}
    server.say(calling("get_tide"))
    reply = await messages(server, *turns, tools=[find, deferred])
    assert reply.json()["content"][0]["name"] == "get_tide"
    assert server.prompt.startswith(before)
    assert "Ebb and flow." in server.prompt
    await messages(server, tools=[{"type": "tool_search_tool_regex_20251119"}, deferred])
    assert "Ebb and flow." in server.prompt


async def test_a_system_turn_adds_and_removes_tools(server):
    added = {
        "type": "tool_addition",
        "tool": {"type": "tool_definition", "definition": ANTHROPIC_TOOL},
    }
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "get_tide"}}
    server.say(calling("get_tide"))
    for blocks, reason in ([added], "tool_use"), ([added, removed], "end_turn"):
        reply = await messages(server, {"role": "system", "content": blocks})
        assert reply.json()["stop_reason"] == reason


async def test_hosted_tools_and_their_work_are_left_out_and_named(server):
    await server.chat()
    plain = server.prompt
    history = [
        {"type": "web_search_call", "id": "1"},
        {"type": "reasoning", "encrypted_content": "x"},
    ]
    search = {"type": "web_search_20250305", "name": "web_search"}
    for send, omitted in [
        (server.post(tools=[{"type": "web_search"}]), "web_search"),
        (messages(server, tools=[search]), "web_search_20250305"),
        (messages(server, thinking={"type": "enabled", "budget_tokens": 9}), "budget_tokens"),
        (
            post(server, tools=[{"type": "mcp"}], input=[*history, *HELLO]),
            "encrypted_content, mcp, web_search_call",
        ),
    ]:
        assert (await send).headers["x-tokenyard-omitted"] == omitted
        assert server.prompt == plain
    work = [{"type": "server_tool_use"}, {"type": "web_search_tool_result"}]
    said = {"role": "assistant", "content": [*work, {"type": "text", "text": "Found."}]}
    reply = await messages(server, said, *HELLO)
    assert reply.headers["x-tokenyard-omitted"] == "server_tool_use, web_search_tool_result"
    assert "x-tokenyard-omitted" not in (await server.post()).headers


async def test_allowed_tools_on_chat(server):
    tide = {"type": "function", "function": {"name": "get_tide"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tide]}}
    await server.chat(tools=[WEATHER, tide], tool_choice=allowed)
    assert allows(server.request.grammar, calling("get_tide"))
    assert not allows(server.request.grammar, calling("get_weather"))
    assert "get_tide" in (await server.post(tools=[WEATHER], tool_choice=allowed)).text


@pytest.mark.parametrize("key", ["input_schema", "inputSchema"])
async def test_a_tool_in_another_apis_shape_keeps_its_parameters(server, key):
    function = {"name": "get_weather", key: WEATHER["function"]["parameters"]}
    await server.chat(tools=[{"type": "function", "function": function}])
    assert '"city"' in server.prompt


async def test_input_tokens_counts_the_prompt_and_asks_no_replica(server):
    first = await create(server)
    asked = {"model": "chat", "input": "More", "tools": [CUSTOM], "previous_response_id": first.id}
    counted = await server.client.responses.input_tokens.count(**asked)
    assert len(server.engine.requests) == 1
    assert counted.input_tokens == (await create(server, **asked)).usage.input_tokens
