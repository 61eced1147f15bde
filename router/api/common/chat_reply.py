"""Formats an answer as a chat completion."""

from collections.abc import Iterator

from router.api.common.chat_request import ChatRequest
from router.api.common.reply import Json, logprob_of, prompt_logprobs, text_of_token
from router.api.common.tools import text_of_arguments
from router.formats.events import Arguments, Content, Reasoning
from router.types.response import CallStart, Choice, Delta, FinishReason, Token, calls_of, text_of


class ChatFormatter:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    envelope: Json = {}

    def __init__(self, request: ChatRequest, reasoning_field: str) -> None:
        self._older_functions = bool(request.functions)
        self._with_logprobs = request.logprobs or request.confidence
        self._reasoning_field = reasoning_field
        self._text_tools = request.text_tools
        self._begun: set[int] = set()

    def beside(self, choices: list[Choice]) -> Json:
        return prompt_logprobs(choices[0])

    def whole(self, choice: Choice) -> Json:
        content, calls = text_of(choice.parts, Content), calls_of(choice.parts)
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        if reasoning := text_of(choice.parts, Reasoning):
            message[self._reasoning_field] = reasoning
        if calls:
            message |= self._calls([self._call(call) for call in calls])
        return self._choice("message", message, choice.tokens, choice.finish)

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if delta.choice not in self._begun:
            self._begun.add(delta.choice)
            yield self._choice("delta", {"role": "assistant", "content": ""})
        # A chunk for each kind of part, since some clients read only one field of a chunk.
        changes: list[Json] = []
        if reasoning := text_of(delta.parts, Reasoning):
            changes.append({self._reasoning_field: reasoning})
        if content := text_of(delta.parts, Content):
            changes.append({"content": content})
        for part in delta.parts:
            if isinstance(part, CallStart):
                changes.append(self._calls([{"index": part.index, **self._call(part)}]))
            elif isinstance(part, Arguments):
                more = {"index": part.index, "function": {"arguments": part.text}}
                changes.append(self._calls([more]))
        if delta.tokens and not changes:
            changes.append({})
        for position, change in enumerate(changes):
            yield self._choice("delta", change, None if position else delta.tokens)
        if delta.finish:
            yield self._choice("delta", {}, finish=delta.finish)

    def _call(self, call: CallStart) -> Json:
        if call.name in self._text_tools:
            custom = {"name": call.name, "input": text_of_arguments(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _calls(self, calls: list[Json]) -> Json:
        if self._older_functions:
            return {"function_call": calls[0]["function"]}
        return {"tool_calls": calls}

    def _choice(
        self,
        key: str,
        message: Json,
        tokens: list[Token] | None = None,
        finish: FinishReason | None = None,
    ) -> Json:
        logprobs = None
        if self._with_logprobs and tokens is not None:
            logprobs = {"content": [_with_alternatives(token) for token in tokens]}
        older = self._older_functions and finish == "tool_calls"
        return {
            key: message,
            "logprobs": logprobs,
            "finish_reason": "function_call" if older else finish,
        }


def _with_alternatives(token: Token) -> Json:
    entry = {**_token(token), "top_logprobs": [_token(other) for other in token.alternatives]}
    if token.confidence is not None:
        entry |= {"id": token.id, "confidence": token.confidence}
    return entry


def _token(token: Token) -> Json:
    return {"token": text_of_token(token), "logprob": logprob_of(token), "bytes": list(token.data)}
