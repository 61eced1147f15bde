"""Stands between an engine and the network: paces its streams, and notices when it hangs."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace

from cluster.errors import EngineError, UnavailableError
from cluster.protocol.engine import KvReport, LocalEngine, Origin, Request, TokenBatch
from worker.kv_meter import KvMeter

HEARTBEAT_S = 1.0


@dataclass(frozen=True, slots=True)
class CoalescePolicy:
    """A message costs far more than its tokens, so several share one."""

    messages_per_second: float = math.inf  # Over all streams.
    least_gap_s: float = 0.0  # Between two of one stream.


class Supervised:
    def __init__(
        self,
        engine: LocalEngine,
        origin: Origin,
        coalescing: CoalescePolicy,
        stall_timeout_s: float = math.inf,
    ) -> None:
        self.engine = engine
        self.stall_timeout_s = stall_timeout_s
        self.streams = 0
        self._origin = origin
        self._coalescing = coalescing
        self._progress = engine.load().progress
        self._progress_time = time.monotonic()
        self._stalled = False
        # Only these wait for the engine. It may long have finished a stream that nobody reads.
        self._readings: set[asyncio.Future[TokenBatch]] = set()
        self._kv_meter = KvMeter()

    async def generate(self, request: Request) -> AsyncGenerator[TokenBatch, None]:
        """As `Engine.generate`, with an empty batch for each second that brings no token."""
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
        elif load.preparing >= len(self._readings):  # Waiting for an adapter's download is no hang.
            self._progress_time = now
        elif now - self._progress_time >= self.stall_timeout_s:
            self._stalled = True  # And stays so when its streams have gone elsewhere.
        if self._stalled:
            raise UnavailableError(f"The engine computed nothing for {self.stall_timeout_s:g} s.")

    async def _relay(self, request: Request) -> AsyncGenerator[TokenBatch, None]:
        origin: Origin | None = self._origin
        kv_tokens = (await self.engine.info()).kv_tokens
        with self._kv_meter.tracking(request) as advance:
            async with aclosing(self.engine.generate(request)) as batches:
                while True:
                    reading = self._read(batches)
                    try:
                        while not (await asyncio.wait([reading], timeout=HEARTBEAT_S))[0]:
                            await self.check_health()
                            yield TokenBatch((), origin=self._origin, kv=self._kv(kv_tokens))
                    finally:
                        if reading.cancel():
                            await asyncio.wait([reading])
                    batch = reading.result()
                    advance(len(batch.ids))
                    yield replace(batch, origin=origin, kv=self._kv(kv_tokens))
                    if batch.finish:
                        return
                    origin = None
                    gap = self.streams / self._coalescing.messages_per_second
                    await asyncio.sleep(max(self._coalescing.least_gap_s, gap))

    def _read(self, batches: AsyncGenerator[TokenBatch, None]) -> asyncio.Future[TokenBatch]:
        if not self._readings:
            self._progress_time = time.monotonic()
        reading = asyncio.ensure_future(anext(batches))
        self._readings.add(reading)
        reading.add_done_callback(self._readings.discard)
        return reading

    def _kv(self, kv_tokens: int) -> KvReport | None:
        return self._kv_meter.report(kv_tokens, self.engine.load()) if kv_tokens else None
