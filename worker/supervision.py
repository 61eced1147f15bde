"""Stands between an engine and the network: paces its streams, and notices when it hangs."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace

from cluster.contract import LocalEngine, Origin, Request, TokenBatch
from cluster.errors import EngineError, UnavailableError

HEARTBEAT_S = 1.0


@dataclass(frozen=True, slots=True)
class Pace:
    """A message costs far more than its tokens, so several share one."""

    messages_per_second: float = math.inf  # Over all streams.
    least_gap_s: float = 0.0  # Between two of one stream.


class Supervised:
    def __init__(
        self,
        engine: LocalEngine,
        origin: Origin,
        pace: Pace,
        stall_timeout_s: float = math.inf,
    ) -> None:
        self.engine = engine
        self.stall_timeout_s = stall_timeout_s
        self.streams = 0
        self._origin = origin
        self._pace = pace
        self._progress = engine.load().progress
        self._progress_time = time.monotonic()
        self._stalled = False

    async def generate(self, request: Request) -> AsyncGenerator[TokenBatch, None]:
        """As `Engine.generate`, with an empty batch for each second that brings no token."""
        if not self.streams:
            self._progress_time = time.monotonic()
        self.streams += 1
        try:
            async with aclosing(self._relay(request)) as batches:
                async for batch in batches:
                    yield batch
        except EngineError:
            # If the fault is the engine's and not the request's, another replica can go on.
            await self.check_health()
            raise
        finally:
            self.streams -= 1

    async def check_health(self) -> None:
        try:
            await self.engine.check_health()
        except EngineError as error:
            raise UnavailableError(str(error)) from error
        now, load = time.monotonic(), self.engine.load()
        if load.progress != self._progress:
            self._progress, self._progress_time, self._stalled = load.progress, now, False
        elif load.preparing >= self.streams:  # Waiting for an adapter's download is no hang.
            self._progress_time = now
        elif now - self._progress_time >= self.stall_timeout_s:
            self._stalled = True  # And stays so when its streams have gone elsewhere.
        if self._stalled:
            raise UnavailableError(f"The engine computed nothing for {self.stall_timeout_s:g} s.")

    async def _relay(self, request: Request) -> AsyncGenerator[TokenBatch, None]:
        origin: Origin | None = self._origin
        async with aclosing(self.engine.generate(request)) as batches:
            while True:
                reading = asyncio.ensure_future(anext(batches))
                try:
                    while not (await asyncio.wait([reading], timeout=HEARTBEAT_S))[0]:
                        await self.check_health()
                        yield TokenBatch((), origin=self._origin)
                finally:
                    if reading.cancel():
                        await asyncio.wait([reading])
                batch = reading.result()
                yield replace(batch, origin=origin) if origin else batch
                if batch.finish:
                    return
                origin = None
                pace = self._pace
                await asyncio.sleep(max(pace.least_gap_s, self.streams / pace.messages_per_second))
