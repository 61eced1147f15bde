"""Errors in Ollama's shape."""

from typing_extensions import TypedDict

from router.errors import explain

# The pipelines word their remedies for OpenAI's API.
_REMEDIES = {
    "send truncate_prompt_tokens: -1": "send truncate: true",
    "Use /v1/embeddings": "Use /api/embed",
    "Use /v1/completions": "Use /api/generate with a prompt alone",
}


class OllamaError(TypedDict):
    error: str


def describe(error: Exception) -> tuple[int, OllamaError]:
    status, message = explain(error)
    for theirs, ours in _REMEDIES.items():
        message = message.replace(theirs, ours)
    return status, {"error": message}
