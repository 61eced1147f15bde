"""The hand-over from whatever makes batches to their reader on an event loop."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from cluster.errors import TokenyardError
from cluster.protocol.engine import TokenBatch

Outcome = TokenBatch | TokenyardError


class Stream:
    """What one reader has yet to read. Only its event loop touches it, so it needs no lock."""

    def __init__(self) -> None:
        self.event_loop = asyncio.get_running_loop()
        self._batches: list[TokenBatch] = []
        self._error: TokenyardError | None = None
        self._changed = asyncio.Event()

    def put(self, outcome: Outcome) -> None:
        if isinstance(outcome, TokenBatch):
            self._batches.append(outcome)
        else:
            self._error = outcome
        self._changed.set()

    async def read(self) -> TokenBatch:
        """Everything since the last read. An error comes after the tokens that preceded it."""
        while not self._batches:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        batches, self._batches = self._batches, []
        return TokenBatch.joined(batches)


def deliver(outcomes: list[tuple[Stream, Outcome]]) -> None:
    """Pass on a step's outcomes from another thread, waking each event loop once."""
    parcels = defaultdict(list)
    for stream, outcome in outcomes:
        parcels[stream.event_loop].append((stream, outcome))
    for event_loop, parcel in parcels.items():
        # An event loop that has closed has no readers left to tell.
        with suppress(RuntimeError):
            event_loop.call_soon_threadsafe(_put_all, parcel)


def _put_all(parcel: list[tuple[Stream, Outcome]]) -> None:
    for stream, outcome in parcel:
        stream.put(outcome)
