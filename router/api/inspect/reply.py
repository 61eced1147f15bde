"""Formats an inspection, whole or streamed. Its JSON is written off the event loop."""

import asyncio
from collections.abc import AsyncIterator
from statistics import fmean

import numpy as np

from cluster.protocol.inspection import Output, Row
from router.api.common.openai_errors import describe
from router.api.common.reply import Json
from router.api.common.sse import event
from router.api.inspect.encoding import encode, rounded
from router.pipelines.request_group import RequestGroup
from router.tokenizer import Tokenizer
from router.types.response import FinishReason, Token


class InspectReply:
    def __init__(
        self,
        generation: RequestGroup,
        model: str,
        tokenizer: Tokenizer,
        outputs: list[Output],
        targets: int,
    ) -> None:
        """`targets` is how many of them a reply has if none is cut off."""
        self._generation = generation
        self._model = model
        self._tokenizer = tokenizer
        self._outputs = dict.fromkeys(outputs)
        self._targets = targets
        self._losses: list[float] = []
        self._finish: FinishReason | None = None

    async def whole(self) -> bytes:
        tokens = [token async for token in self._tokens()]

        def write() -> bytes:
            formatted = tuple(self._token(*token) for token in tokens)
            return encode({**self._head(), "tokens": formatted, **self._summary()})

        return await asyncio.to_thread(write)

    async def events(self) -> AsyncIterator[bytes]:
        def write(token: Token, terminated: bool) -> bytes:
            return b"data: %b\n\n" % encode({"tokens": (self._token(token, terminated),)})

        try:
            yield await asyncio.to_thread(lambda: event({**self._head(), "tokens": []}))
            async for token in self._tokens():
                yield await asyncio.to_thread(write, *token)
        except Exception as error:
            self._generation.context.fail(error)
            yield event(describe(error)[1])
            return
        yield event({"tokens": [], **self._summary()}) + b"data: [DONE]\n\n"

    async def _tokens(self) -> AsyncIterator[tuple[Token, bool]]:
        """Each with whether it is the last, which a sequence may tell only after it."""
        held = None
        async for delta in self._generation:
            self._finish = delta.finish
            for token in delta.tokens:
                if token.inspected_token and token.inspected_token.loss is not None:
                    self._losses.append(token.inspected_token.loss)
                if held:
                    yield held, False
                held = token
        if held:
            yield held, True

    def _head(self) -> Json:
        request = self._generation.request(0)
        head = {"model": self._model, "seed": request.sampling.seed}
        if self._generation.dropped_messages:
            head["dropped_messages"] = self._generation.dropped_messages
        return head | {"prompt": [self._named(token) for token in request.prompt]}

    def _summary(self) -> Json:
        usage, summary = self._generation.usage, {}
        if self._losses:
            mean = fmean(self._losses)
            with np.errstate(over="ignore"):
                summary = {"mean_loss": mean, "perplexity": float(np.exp(mean))}
        # To an engine the last target is a length like any other, and a cut would look the same.
        fed_all = 0 < self._targets == usage.completion
        return {
            **summary,
            "finish_reason": "stop" if fed_all else self._finish,
            "usage": {
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.completion,
                "total_tokens": usage.prompt + usage.completion,
            },
        }

    def _token(self, token: Token, terminated: bool) -> Json:
        shown: Json = {
            name: self._shown(getattr(token.inspected_token, name)) for name in self._outputs
        }
        if "random" in shown:  # Rounding could take it across the edge of the token's share.
            shown["random"] = token.inspected_token and token.inspected_token.random
        return {**self._named(token.id), "terminated": terminated, **shown}

    def _shown(self, value: object) -> object:
        match value:
            case float():
                return rounded(value)
            case tuple():
                return tuple(map(self._shown, value))
            case Row(values, None):
                return values
            case Row(values, tuple(ids)):
                best = zip(ids, values.tolist(), strict=True)
                return [{**self._named(token), "value": rounded(each)} for token, each in best]
        return value

    def _named(self, token: int) -> Json:
        text = self._tokenizer.bytes_of(token).decode(errors="backslashreplace")
        return {"id": token, "text": text}
