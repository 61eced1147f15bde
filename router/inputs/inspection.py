"""Fits an inspection to its model, or refuses it before any work."""

from dataclasses import replace

from cluster.errors import ContextLengthError
from cluster.protocol.engine import EngineInfo, GenerateRequest
from cluster.protocol.inspection_limits import check_inspection
from router.inputs.processor import check_ids
from router.models.model import Model


def fitted(
    request: GenerateRequest, lead_in: tuple[int, ...], model: Model, info: EngineInfo
) -> GenerateRequest:
    """`lead_in` has the first targets, which are not reported, and so become part of the prompt."""
    assert request.inspection
    if targets := request.inspection.targets:
        check_ids(model, lead_in, "targets")
        prompt = request.prompt + lead_in
        if len(prompt) + len(targets) > info.context_length:
            raise ContextLengthError(
                f"This model's maximum context length is {info.context_length} tokens, and the "
                f"prompt and targets have {len(prompt) + len(targets)}. Shorten one of them.",
                "targets",
                len(prompt) + len(targets),
            )
        request = replace(request, prompt=prompt, max_tokens=len(targets), grammar=None)
    check_inspection(request, info, model.tokenizer.size)
    return request
