"""Formats an answer as generated text, whole or a token at a time."""

from collections.abc import AsyncIterator

from router.api.common.reply import logprob_of
from router.api.common.sse import event
from router.api.huggingface import shapes
from router.api.huggingface.errors import describe_break, under_way
from router.api.huggingface.request import GenerateRequest
from router.formats.events import Content
from router.models.model import Model
from router.pipelines.request_group import RequestGroup
from router.types.response import Choice, Delta, Token, collect, text_of


def finish_reason(ended: Choice | Delta) -> shapes.FinishReason:
    if ended.finish == "length":
        return "length"
    return "eos_token" if ended.stop is None else "stop_sequence"


class TextFormatter:
    def __init__(self, request: GenerateRequest, model: Model) -> None:
        self._asked = request.parameters
        self._opening = request.inputs if self._asked.return_full_text else ""
        self._special = model.tokenizer.control_ids | model.metadata.eos_ids
        self._eos = min(model.metadata.eos_ids, default=0)

    async def whole(self, generation: RequestGroup) -> shapes.GenerateResponse:
        with under_way(generation.context):
            choices = await collect(generation)
        if not self._asked.wants_details:
            return {"generated_text": self._opening + text_of(choices[0].parts, Content)}
        (text, best), *others = (
            self._sequence(generation, number, choice) for number, choice in enumerate(choices)
        )
        details: shapes.Details = {
            **best,
            "best_of_sequences": [{"generated_text": t, **other} for t, other in others] or None,
        }
        return {"generated_text": text, "details": details}

    async def listed(self, generation: RequestGroup) -> list[shapes.GenerateResponse]:
        return [await self.whole(generation)]

    async def streamed(self, generation: RequestGroup) -> AsyncIterator[bytes]:
        texts: list[str] = []
        try:
            async for delta in generation:
                tokens = delta.tokens
                if delta.finish and not tokens:
                    # An engine may end with no token, but only a token's event can say so.
                    tokens = [Token(self._eos, b"", None)]
                events = [self._event(len(texts) + at, t) for at, t in enumerate(tokens, 1)]
                texts += [token.text for token in tokens]
                if delta.finish:
                    events[-1]["generated_text"] = self._opening + "".join(texts)
                    events[-1]["details"] = self._stream_details(generation, delta)
                if events:
                    yield b"".join(map(event, events))
        except Exception as error:
            generation.context.fail(error)
            yield event(describe_break(error)[1])

    def _sequence(
        self, generation: RequestGroup, number: int, choice: Choice
    ) -> tuple[str, shapes.SequenceDetails]:
        echoed = generation.usage.prompt if self._asked.decoder_input_details else 0
        prefill, tokens = choice.tokens[:echoed], choice.tokens[echoed:]
        details = shapes.SequenceDetails(
            finish_reason=finish_reason(choice),
            generated_tokens=len(tokens),
            seed=self._seed(generation, number),
            prefill=[{"id": t.id, "text": t.text, "logprob": logprob_of(t)} for t in prefill],
            tokens=[self._generated(token) for token in tokens],
        )
        if self._asked.top_n_tokens:
            details["top_tokens"] = [self._alternatives(token) for token in tokens]
        return self._opening + "".join([token.text for token in tokens]), details

    def _event(self, index: int, token: Token) -> shapes.StreamResponse:
        formatted = shapes.StreamResponse(
            index=index, token=self._generated(token), generated_text=None, details=None
        )
        if self._asked.top_n_tokens:
            formatted["top_tokens"] = self._alternatives(token)
        return formatted

    def _stream_details(self, generation: RequestGroup, last: Delta) -> shapes.StreamDetails | None:
        if not self._asked.details:
            return None
        return shapes.StreamDetails(
            finish_reason=finish_reason(last),
            generated_tokens=generation.usage.completion,
            seed=self._seed(generation, 0),
            input_length=generation.usage.prompt,
        )

    def _seed(self, generation: RequestGroup, choice: int) -> int | None:
        return generation.seed(choice) if self._asked.samples else None

    def _generated(self, token: Token) -> shapes.GeneratedToken:
        # Without details, InferenceClient yields each token's text and hides which are special.
        spelled = token.id in self._special and self._asked.wants_details
        return self._token(token, _spelling(token) if spelled else token.text)

    def _alternatives(self, token: Token) -> list[shapes.GeneratedToken]:
        return [self._token(other, _spelling(other)) for other in token.alternatives]

    def _token(self, token: Token, text: str) -> shapes.GeneratedToken:
        special = token.id in self._special
        return {"id": token.id, "text": text, "logprob": logprob_of(token), "special": special}


def _spelling(token: Token) -> str:
    return token.data.decode(errors="replace")
