"""What both engines check before they embed."""

from cluster.contract import Request
from cluster.errors import ContextLengthError, RequestError

ONLY_GENERATES = "This replica's model generates text, and gives no embeddings."


def check_embedding(request: Request, vocabulary_size: int, context_length: int) -> None:
    """Refuse what an engine would cut short, or what would take its whole batch down."""
    if not request.embed:
        raise RequestError("This replica's model gives embeddings, and generates no text.", "model")
    if min(request.embed) < 1 or sum(request.embed) != len(request.prompt):
        raise RequestError("An input is empty, or the lengths do not add up.", "input")
    if request.length > context_length:
        raise ContextLengthError(
            f"An input of {request.length} tokens exceeds the context of {context_length}.", "input"
        )
    if min(request.prompt) < 0 or max(request.prompt) >= vocabulary_size:
        raise RequestError(f"An input has a token id outside 0 to {vocabulary_size - 1}.", "input")
