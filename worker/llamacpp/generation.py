"""One request's progress: logits in, token batches out."""

from cluster.contract import MAX_TOP_LOGPROBS, Finish, Logprobs, Request, TokenBatch
from cluster.errors import ContextLengthError, RequestError
from worker.llamacpp.grammar import GrammarMask
from worker.llamacpp.sampler import Floats, Sampler, logprobs_of
from worker.llamacpp.scheduler import Chunk, Sequence


class Generation:
    def __init__(self, request: Request, grammar: GrammarMask | None) -> None:
        self._request = request
        self._grammar = grammar
        self._sampler = Sampler(request.sampling, request.prompt)
        self._prompt_logprobs: list[Logprobs] = []
        self._first = True
        to_score = 0 if request.prompt_logprobs is None else len(request.prompt) - 1
        self.sequence = Sequence(list(request.prompt), to_score, salt=request.cache_salt)
        # An earlier attempt may have died between its last token and its finish reason.
        self.finish: Finish | None = None
        for token in request.generated:
            self._accept(token)

    def advance(self, chunk: Chunk, logits: Floats) -> TokenBatch | None:
        """Take the chunk's rows of logits, and sample if they reach the end of the sequence."""
        request, sequence = self._request, self.sequence
        if request.prompt_logprobs is not None:
            for position, row in enumerate(logits, chunk.end - chunk.rows):
                if position < sequence.to_score:
                    actual = sequence.tokens[position + 1]
                    self._prompt_logprobs.append(logprobs_of(row, actual, request.prompt_logprobs))
        if chunk.end < len(sequence.tokens):
            return None
        ids, logprobs = self._sample(logits[-1])
        if not self._first:
            return TokenBatch(ids, logprobs, self.finish)
        self._first = False
        cached = min(sequence.cached or 0, len(request.prompt))
        return TokenBatch(ids, logprobs, self.finish, cached, tuple(self._prompt_logprobs))

    def _sample(self, logits: Floats) -> tuple[tuple[int, ...], tuple[Logprobs, ...]]:
        allowed = None
        if self._grammar and (allowed := self._grammar.allowed()) is None:
            self.finish = Finish.STOP
            return (), ()
        token = self._sampler.sample(logits, allowed)
        self._accept(token)
        if self._request.logprobs is None:
            return (token,), ()
        return (token,), (logprobs_of(logits, token, self._request.logprobs),)

    def _accept(self, token: int) -> None:
        request, tokens = self._request, self.sequence.tokens
        tokens.append(token)
        self._sampler.accept(token)
        stopped = token in request.stop_ids
        if self._grammar and not stopped:
            self._grammar.accept(token)
            stopped = self._grammar.ended
        if stopped:
            self.finish = Finish.STOP
        elif len(tokens) - len(request.prompt) >= request.max_tokens:
            self.finish = Finish.LENGTH


def check_request(request: Request, vocabulary_size: int, context_length: int) -> None:
    """Refuse here what would otherwise fail the whole batch that the request joins."""
    if not request.prompt:
        raise RequestError("The prompt is empty: give it at least one token.", "prompt")
    if len(request.prompt) + request.max_tokens > context_length:
        raise ContextLengthError(
            f"The prompt's {len(request.prompt)} tokens and max_tokens of {request.max_tokens} "
            f"exceed the context of {context_length}: shorten one of them.",
            "prompt",
        )
    sampling = request.sampling
    for param, ids in (
        ("prompt", request.prompt),
        ("generated", request.generated),
        ("stop_ids", request.stop_ids),
        ("logit_bias", sampling.logit_bias),
    ):
        if ids and not 0 <= min(ids) <= max(ids) < vocabulary_size:
            raise RequestError(
                f"{param} has a token id that the model lacks: use 0 to {vocabulary_size - 1}.",
                param,
            )
    for param, value, low, high in (
        ("max_tokens", request.max_tokens, max(1, len(request.generated)), context_length),
        ("logprobs", request.logprobs or 0, 0, MAX_TOP_LOGPROBS),
        ("prompt_logprobs", request.prompt_logprobs or 0, 0, MAX_TOP_LOGPROBS),
        ("seed", sampling.seed, 0, 2**63 - 1),
        ("temperature", sampling.temperature, 0, 1e30),
        ("top_p", sampling.top_p, 0, 1),
        ("min_p", sampling.min_p, 0, 1),
        ("repetition_penalty", sampling.repetition_penalty, 1e-30, 1e30),
    ):
        if not low <= value <= high:
            raise RequestError(f"{param} is {value}: it must be from {low} to {high}.", param)
