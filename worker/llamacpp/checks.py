"""Refuses a request that the engine cannot run."""

from cluster.contract import MAX_TOP_LOGPROBS, Request
from cluster.errors import ContextLengthError, RequestError


def check_request(request: Request, vocabulary_size: int, context_length: int) -> None:
    """Refuse here what would otherwise fail the whole batch that the request joins."""
    if not request.prompt:
        raise RequestError("The prompt is empty: give it at least one token.", "prompt")
    if request.media:
        _check_media(request)
    elif len(request.prompt) + request.max_tokens > context_length:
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
        ("max_tokens", request.max_tokens, max(1, len(request.generated)), 2**31 - 1),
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


def _check_media(request: Request) -> None:
    """How long it is shows only when it is laid out."""
    if request.prompt_logprobs is not None or request.inspection:
        raise RequestError(
            "A prompt with media cannot be scored or inspected: send text alone.", "messages"
        )
    edges = [0, *(edge for at in request.media for edge in (at.start, at.end)), len(request.prompt)]
    if edges != sorted(edges):
        raise RequestError("The media is not placed in order within the prompt.", "messages")
