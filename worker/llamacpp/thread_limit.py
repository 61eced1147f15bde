"""How many cores this process may compute on now, as other replicas of its machine come and go."""

_limit: int | None = None


def limit_threads(threads: int | None) -> None:
    """It holds for every context, from its next step on. None lifts it."""
    global _limit
    _limit = threads


def allowed_threads(most: int) -> int:
    return min(most, _limit or most)
