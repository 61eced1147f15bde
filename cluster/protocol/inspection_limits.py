"""Refuses an inspection that asks for what the model lacks, or for too large a reply.

A router checks first. So does the engine, as only a pool that has run can tell the model's shape.
"""

from cluster.errors import RequestError
from cluster.protocol.engine import EngineInfo, GenerateRequest
from cluster.protocol.inspection import Inspection

# Bytes of JSON, generously.
_NUMBER = 16
_NAMED_TOKEN = 64  # An id, its text and a value.
_FIELDS = 256  # A token's own, and its single numbers.


def check_inspection(request: GenerateRequest, info: EngineInfo, vocabulary_size: int) -> None:
    inspection = request.inspection
    assert inspection
    for param, numbers, count in (
        ("targets", inspection.targets, vocabulary_size),
        ("layers", inspection.layers, info.layers),
        ("heads", inspection.heads, info.heads),
    ):
        for number in numbers or ():
            if count and not 0 <= number < count:
                raise RequestError(
                    f"{param} has {number}, and this model's are 0 to {count - 1}.", param
                )
    size = reply_bytes(request, info, vocabulary_size)
    if size > inspection.max_bytes:
        raise RequestError(
            f"The reply could take {size:,} bytes, and this server's limit is "
            f"{inspection.max_bytes:,}. Set top, or ask for fewer tokens, layers or heads.",
            "outputs",
        )


def reply_bytes(request: GenerateRequest, info: EngineInfo, vocabulary_size: int) -> int:
    """The reply's size, should the sequence run to `max_tokens`."""
    inspection, prompt, tokens = request.inspection, len(request.prompt), request.max_tokens
    assert inspection
    row = _row_bytes(inspection, vocabulary_size)
    layers = len(inspection.layers or range(info.layers))
    heads = len(inspection.heads or range(info.heads))
    state = info.block_values if inspection.hidden_states_as == "all" else info.width
    sizes = {
        "logits": tokens * row,
        "scores": tokens * row,
        "attention": layers * heads * (tokens * prompt + tokens * (tokens - 1) // 2) * _NUMBER,
        "hidden_states": tokens * layers * (row if inspection.uses_lens else state * _NUMBER),
    }
    asked = sum(sizes.get(output, 0) for output in inspection.outputs)
    return prompt * _NAMED_TOKEN + tokens * _FIELDS + asked


def _row_bytes(inspection: Inspection, vocabulary_size: int) -> int:
    if inspection.top is None:
        return vocabulary_size * _NUMBER
    return min(inspection.top, vocabulary_size) * _NAMED_TOKEN
