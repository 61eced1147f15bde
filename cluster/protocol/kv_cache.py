"""What routers and replicas agree that a sequence needs of a KV cache."""

# `max_tokens` is the rest of the context unless a client sets it, and few answers come near that.
# So a sequence has room kept for its next tokens alone, and the engine preempts if that is short.
GROWTH_TOKENS = 128


def growth(tokens_left: int) -> int:
    """The room to keep for a sequence that may yet generate this many tokens."""
    return max(0, min(tokens_left, GROWTH_TOKENS))
