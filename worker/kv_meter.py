"""Tells routers how much of a replica's KV cache is left for new sequences.

The engine's own figure counts a shared prefix once, whichever routers sent its sequences, and is
right for media and sliding windows too. No router could work that out.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from cluster.protocol.engine import EngineRequest, GenerateRequest, Load
from cluster.protocol.kv_cache import growth
from cluster.protocol.replica import KvReport


class KvMeter:
    def __init__(self) -> None:
        self._serials = count()
        self._unstarted = 0  # Their routers count them, until their first token.
        self._growth = 0  # Of all the others.

    @contextmanager
    def tracking(self, request: EngineRequest) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with the number of tokens in each of the engine's batches."""
        left, kept, started = 0, 0, False
        if isinstance(request, GenerateRequest):
            left = request.max_tokens - len(request.generated)

        def advance(tokens: int) -> None:
            nonlocal left, kept, started
            self._unstarted -= not started
            left, started = left - tokens, True
            self._growth += growth(left) - kept
            kept = growth(left)

        self._unstarted += 1
        try:
            yield advance
        finally:
            advance(left)

    def report(self, kv_tokens: int, load: Load) -> KvReport:
        free = round(kv_tokens * (1 - load.kv_usage)) - self._growth
        if load.waiting > self._unstarted:  # What is free is owed to a preempted sequence.
            free = min(free, 0)
        return KvReport(next(self._serials), free)
