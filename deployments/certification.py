"""The checks behind `tokenyard check`. They judge the serving, and ask little of the model."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jsonschema

from cluster.errors import TokenyardError
from deployments.cli.client import Client

_ROUTE = "/v1/chat/completions"
_QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
_CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo", "Lima"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
_WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Today's weather.", "parameters": _CITY},
}
# Room for a reasoning model that cannot switch its thinking off.
_MAX_TOKENS = 1024
_MARKUP = ("<|", "<｜", "</s>", "[INST]", "<start_of_turn>", "<end_of_turn>", "<think>", "</think>")


@dataclass(frozen=True, slots=True)
class Result:
    check: str
    passed: bool
    detail: str


class _FailedError(Exception):
    pass


def certify(client: Client, model: str) -> Iterator[Result]:
    probe = _Probe(client, model)
    checks: dict[str, Callable[[], str]] = {
        "prompt": probe.prompt,
        "stops": probe.stops,
        "stream": probe.stream,
        "tools": probe.tools,
        "schema": probe.schema,
        "usage": probe.usage,
    }
    for name, run in checks.items():
        try:
            yield Result(name, True, run())
        except (_FailedError, TokenyardError) as error:
            yield Result(name, False, str(error))
        except (LookupError, TypeError) as error:
            yield Result(name, False, f"the reply is not shaped like OpenAI's ({error!r})")


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise _FailedError(otherwise)


def _expect_city(text: str) -> None:
    try:
        jsonschema.validate(json.loads(text), _CITY)
    except (ValueError, jsonschema.ValidationError):
        raise _FailedError(f"{text[:80]!r} does not fit the schema") from None


class _Probe:
    def __init__(self, client: Client, model: str) -> None:
        self._client = client
        self._base = {
            "model": model,
            "messages": _QUESTION,
            "temperature": 0,
            "max_tokens": _MAX_TOKENS,
            "chat_template_kwargs": {"enable_thinking": False},
        }

    def prompt(self) -> str:
        text = self._text
        _expect("paris" in text.lower(), f"asked for France's capital, it said {text[:80]!r}")
        leaked = [markup for markup in _MARKUP if markup in text]
        _expect(not leaked, f"the answer shows {leaked}: is the chat format right?")
        return repr(text[:60])

    def stops(self) -> str:
        reason = self._whole["choices"][0]["finish_reason"]
        _expect(reason == "stop", f"the turn did not end by itself, but with {reason!r}")
        stop = self._text[len(self._text) // 2 :][:4]
        _expect(stop, "the answer is empty")
        cut = self._ask(stop=[stop])["choices"][0]["message"]["content"] or ""
        wanted = self._text.partition(stop)[0]
        _expect(cut.strip() == wanted.strip(), f"the stop {stop!r} gave {cut!r}, not {wanted!r}")
        return f"ends its turn, and stops at {stop!r}"

    def stream(self) -> str:
        choices = [choice for chunk in self._chunks for choice in chunk["choices"]]
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
        _expect(text == self._text, f"streamed {text[:60]!r}, but whole {self._text[:60]!r}")
        _expect(choices and choices[-1]["finish_reason"], "the stream has no finish reason")
        return f"{len(choices)} chunks join to the whole reply"

    def tools(self) -> str:
        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        named = {"type": "function", "function": {"name": "get_weather"}}
        first = self._ask(messages=messages, tools=[_WEATHER], tool_choice=named)
        message = first["choices"][0]["message"]
        _expect(message.get("tool_calls"), f"no call came back, but {message['content']!r}")
        call = message["tool_calls"][0]
        _expect(call["function"]["name"] == "get_weather", "the call names another tool")
        _expect_city(call["function"]["arguments"])

        def answer(result: str, **more: Any) -> Any:
            turn = {"role": "tool", "tool_call_id": call["id"], "content": result}
            return self._ask(messages=[*messages, message, turn], tools=[_WEATHER], **more)

        # Whether a model uses a result well is its own affair. That it is shown it is ours.
        full = answer("It is 17 degrees in Oslo, with light rain and a wind from the west.")
        brief = answer("17", max_tokens=1)
        shown = full["usage"]["prompt_tokens"] > brief["usage"]["prompt_tokens"]
        _expect(shown, "the tool's result does not reach the prompt")
        reply = full["choices"][0]["message"]
        _expect(reply["content"] or reply.get("tool_calls"), "nothing came after the result")
        return f"get_weather({call['function']['arguments']}), and its result"

    def schema(self) -> str:
        wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": _CITY}}
        text = self._ask(response_format=wanted)["choices"][0]["message"]["content"] or ""
        _expect_city(text)
        return " ".join(text.split())

    def usage(self) -> str:
        usage, streamed = self._whole["usage"], self._chunks[-1]["usage"]
        prompt, completion = usage["prompt_tokens"], usage["completion_tokens"]
        _expect(prompt and completion, "a count is zero")
        _expect(usage["total_tokens"] == prompt + completion, "the counts do not add up")
        _expect(streamed["total_tokens"] == usage["total_tokens"], "a stream is counted otherwise")
        short = self._ask(max_tokens=2)
        _expect(short["usage"]["completion_tokens"] == 2, "max_tokens of 2 gave another count")
        _expect(short["choices"][0]["finish_reason"] == "length", "a cut answer does not say so")
        return f"{prompt} prompt and {completion} completion tokens"

    @cached_property
    def _whole(self) -> Any:
        return self._ask()

    @cached_property
    def _chunks(self) -> list[Any]:
        body = self._base | {"stream": True, "stream_options": {"include_usage": True}}
        return list(self._client.events(_ROUTE, body))

    @property
    def _text(self) -> str:
        return str(self._whole["choices"][0]["message"]["content"] or "")

    def _ask(self, **changes: Any) -> Any:
        return self._client.json(_ROUTE, self._base | changes)
