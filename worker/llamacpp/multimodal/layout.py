"""A prompt with its media put in."""

from dataclasses import dataclass, field, replace

from cluster.errors import ContextLengthError
from cluster.protocol.engine import GenerateRequest
from worker.llamacpp.core.positions import Spans
from worker.llamacpp.multimodal.cache import Encoded
from worker.llamacpp.multimodal.chunks import MediaChunk


@dataclass(slots=True)
class Layout:
    """The tokens of a span all have one negative id, which is a digest of what they show.

    So the prefix cache tells media apart as it does words.
    """

    tokens: list[int] = field(default_factory=list)
    spans: Spans = field(default_factory=Spans)
    embeddings: Encoded = field(default_factory=dict)
    # What `embeddings` still lacks, each with where its last span ends.
    missing: dict[str, tuple[MediaChunk, int]] = field(default_factory=dict)
    # By how many tokens the prompt has grown at the end of each of its media.
    growth: list[int] = field(default_factory=list)


def fit_context(request: GenerateRequest, layout: Layout, context_length: int) -> GenerateRequest:
    """The request, with `max_tokens` lowered to what its media leaves of the context."""
    length = len(layout.tokens)
    if context_length - length < max(1, len(request.generated)):
        media = sum(len(span.positions) for span in layout.spans.ordered)
        raise ContextLengthError(
            f"The prompt is {length} tokens, {media} of them media, which leaves no room for the "
            f"answer in the context of {context_length}: send less media or less text.",
            "messages",
        )
    return replace(request, max_tokens=min(request.max_tokens, context_length - length))
