"""A model that was trained for tools uses them unforced, through the official client."""

import json

import jsonschema
import pytest

from tests.serving import serving

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city's name."}},
            "required": ["city"],
        },
    },
}


@pytest.fixture(scope="module")
def client():
    flags = ("--name", "chat", "--context-length", 1024, "--max-sequences", 1, "--threads", 1)
    with serving("HuggingFaceTB/SmolLM2-1.7B-Instruct", *flags) as server:
        yield server.client


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(client, stream):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]

    def turn():
        fields = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": 60}
        tools = {"tools": [WEATHER], "tool_choice": "auto"}
        if not stream:
            return client.chat.completions.create(**fields, **tools).choices[0]
        with client.chat.completions.stream(**fields, extra_body=tools) as events:
            return events.get_final_completion().choices[0]

    asked = turn()
    (call,) = asked.message.tool_calls
    assert (asked.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = json.dumps({"temperature_celsius": 17, "sky": "cloudy"})
    messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answered = turn()
    assert (answered.finish_reason, answered.message.tool_calls) == ("stop", None)
    assert "17" in answered.message.content


def test_an_unforced_call_is_held_to_its_schema(client):
    # The model has no way to guess this code, and `uniqueItems` cannot be enforced.
    parameters = {
        "type": "object",
        "properties": {
            "city": {"type": "string", "pattern": "^[A-Z]{3}-[0-9]$"},
            "days": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
        },
        "required": ["city"],
    }
    tool = {"type": "function", "function": {**WEATHER["function"], "parameters": parameters}}

    def turn(question):
        messages = [{"role": "user", "content": question}]
        fields = {"temperature": 0, "max_tokens": 50, "logprobs": True, "tools": [tool]}
        return client.chat.completions.create(model="chat", messages=messages, **fields).choices[0]

    asked = turn("What is the weather in Oslo?")
    assert asked.finish_reason == "tool_calls", asked.message.content
    jsonschema.validate(json.loads(asked.message.tool_calls[0].function.arguments), parameters)
    # Logprobs are the model's own, so they show where the mask overruled it.
    assert min(token.logprob for token in asked.logprobs.content) < -2
    greeted = turn("Hello!")
    assert (greeted.message.tool_calls, bool(greeted.message.content)) == (None, True)
