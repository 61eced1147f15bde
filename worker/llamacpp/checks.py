"""What llama.cpp refuses, beyond what `worker.checks` does."""

from cluster.errors import RequestError
from cluster.protocol.engine import MAX_TOP_LOGPROBS, GenerateRequest


def check_request(request: GenerateRequest) -> None:
    sampling = request.sampling
    for param, value, low, high in (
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
