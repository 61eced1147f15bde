"""Marks every string of a request as text, before any markup is put around it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from router.tokenizer.quoting import MARK, TokenFinder
from router.types.conversation import Conversation, Message, Tool, ToolCall

Quote = Callable[[str], str]

_TAG_PUNCTUATION = re.compile("[<>|｜/:]")


def quoted(conversation: Conversation, quote: Quote, markers: TokenFinder) -> Conversation:
    """The conversation with its strings quoted, and every call's arguments a JSON object.

    `markers` are tokens such as `</think>`, which no tokenizer flags. They stay text too, except in
    the assistant's own words, where a client may prefill them or send them back.
    """

    def wholly(text: str) -> str:
        return MARK.join(markers.cut(quote(text)))

    return replace(
        conversation,
        messages=tuple(
            _message(message, wholly, quote if message.role == "assistant" else wholly)
            for message in conversation.messages
        ),
        tools=tuple(_tool(tool, wholly) for tool in conversation.tools),
        template_kwargs=_data(conversation.template_kwargs, wholly),
        documents=tuple(_data(conversation.documents, wholly)),
    )


def _message(message: Message, quote: Quote, quote_content: Quote) -> Message:
    return replace(
        message,
        content=_data(message.content, quote_content),
        name=message.name and _name(message.name, quote),
        reasoning=_data(message.reasoning, quote),
        tool_call_id=_data(message.tool_call_id, quote),
        tool_calls=tuple(
            ToolCall(quote(call.id), _name(call.name, quote), _arguments(call.arguments, quote))
            for call in message.tool_calls
        ),
    )


def _tool(tool: Tool, quote: Quote) -> Tool:
    return replace(
        tool,
        name=quote(tool.name),
        description=_data(tool.description, quote),
        parameters=_data(tool.parameters, quote),
    )


def _name(text: str, quote: Quote) -> str:
    """Templates put names and keys in tags, whose brackets could complete a control token."""
    return quote(f"<{text}>")[1:-1] if _TAG_PUNCTUATION.search(text) else quote(text)


def _arguments(text: str, quote: Quote) -> str:
    if not text.strip():
        return "{}"
    try:
        # Quoted once decoded, since JSON escapes can spell a control token.
        value = json.loads(text)
        marked = _data(value, quote)
        rewritten = json.dumps(marked, ensure_ascii=False)
        rewritten.encode()  # They can also spell half a character, which no tokenizer takes.
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        return json.dumps({"raw_arguments": quote(text)}, ensure_ascii=False)
    # The client's own spelling is what the model wrote, and so what its KV cache holds.
    return text if marked == value and quote(text) == text else rewritten


def _data(value: Any, quote: Quote) -> Any:
    if isinstance(value, str):
        return value and quote(value)
    if isinstance(value, Mapping):
        return {_name(key, quote): _data(item, quote) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_data(item, quote) for item in value]
    return value
