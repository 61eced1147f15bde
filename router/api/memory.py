"""Keeps a router's requests within `limits.max_request_memory_bytes`.

A quarter of it is for bodies that are arriving or waiting, a quarter for small requests, and half
for any. A request holds its estimated size, parsed and rendered, until its reply ends.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.config.schema import Limits
from cluster.errors import OverloadedError, RequestError, UnavailableError
from router.api.body_size import TEXT_FACTOR, estimated_size

SMALL_SHARE = 256  # A request is small if so many would fit in the whole limit.
UNCOUNTED_BYTES = 64 * 1024  # Of each body, as a connection buffers that much anyway.
SLOW_UPLOAD_S = 10.0  # An upload that has taken longer gives way when its room is needed.

_FULL = (
    "This router's memory is taken by other requests (limits.max_request_memory_bytes). "
    "Try again shortly."
)


class Budget:
    """Bytes that are granted in the order in which they were asked for."""

    def __init__(self, capacity: Callable[[], int]) -> None:
        self.capacity = capacity
        self.used = 0
        self.waiting: deque[tuple[int, Counter[Budget], asyncio.Future[None]]] = deque()

    def has_room(self, size: int) -> bool:
        """What is larger than the whole budget has room alone."""
        return not self.used or self.used + size <= self.capacity()

    def take(self, size: int, held: Counter["Budget"]) -> None:
        self.used += size
        held[self] += size

    async def wait_for(self, size: int, held: Counter["Budget"]) -> None:
        waiter = size, held, asyncio.get_running_loop().create_future()
        self.waiting.append(waiter)
        try:
            self.give_back(0)
            await waiter[2]
        finally:
            if waiter[2].cancelled():
                self.waiting = deque(each for each in self.waiting if each is not waiter)
                self.give_back(0)

    def give_back(self, size: int) -> None:
        self.used -= size
        while self.waiting:
            wanted, held, granted = self.waiting[0]
            if granted.cancelled() or not self.has_room(wanted):
                break
            self.waiting.popleft()
            self.take(wanted, held)
            granted.set_result(None)


class Lease:
    """What one request holds."""

    def __init__(self, reserve: Budget, common: Budget) -> None:
        self._reserve, self._common = reserve, common
        self._held: Counter[Budget] = Counter()
        self._holders = 1

    async def wait_for(self, size: int) -> None:
        budgets = self._open_to(size)
        for budget in budgets:
            if not budget.waiting and budget.has_room(size):
                return budget.take(size, self._held)
        return await budgets[0].wait_for(size, self._held)

    def add(self, size: int) -> None:
        """For what the body did not show. Holders do not wait, or they could deadlock."""
        for budget in self._open_to(size):
            if budget.has_room(size) or budget.used == self._held[budget]:
                return budget.take(size, self._held)
        raise OverloadedError(_FULL)

    def keep_for(self, work: asyncio.Task[None]) -> None:
        self._holders += 1
        work.add_done_callback(lambda _: self.release())

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            for budget, size in self._held.items():
                budget.give_back(size)

    def _open_to(self, size: int) -> tuple[Budget, ...]:
        small = (self._held.total() + size) * SMALL_SHARE <= 4 * self._reserve.capacity()
        return (self._reserve, self._common) if small else (self._common,)


@dataclass(slots=True, eq=False)
class _Upload:
    deadline: asyncio.Timeout | None = None  # Until it is whole.
    began: float = field(default_factory=time.monotonic)


class RequestMemory:
    """Middleware. Serve reads a body whether or not we do, so to leave one unread saves nothing."""

    def __init__(self, app: ASGIApp, limits: Callable[[], Limits]) -> None:
        self._app = app
        self._limits = limits
        self._bodies = Budget(lambda: limits().max_request_memory_bytes // 4)
        self._reserve = Budget(lambda: limits().max_request_memory_bytes // 4)
        self._common = Budget(lambda: limits().max_request_memory_bytes // 2)
        self._uploads: dict[_Upload, int] = {}  # The counted bytes of each.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        lease = scope["memory"] = Lease(self._reserve, self._common)
        read = False

        async def admitted_receive() -> Message:
            nonlocal read
            if read:
                return await receive()
            read = True
            return await self._admitted(receive, lease)

        try:
            return await self._app(scope, admitted_receive, send)
        except (RequestError, OverloadedError, UnavailableError, asyncio.CancelledError) as error:
            _drop_frames(error)
            raise
        finally:
            lease.release()

    async def _admitted(self, receive: Receive, lease: Lease) -> Message:
        upload = _Upload()
        try:
            message = await self._whole(receive, upload)
            size = estimated_size(message.get("body", b""), self._common.capacity())
            async with asyncio.timeout(self._limits().queue_timeout_s):
                await lease.wait_for(size)
        except TimeoutError:
            raise OverloadedError(_FULL) from None
        finally:
            self._forget(upload)
        return message

    async def _whole(self, receive: Receive, upload: _Upload) -> Message:
        body = bytearray()
        try:
            async with asyncio.timeout(None) as upload.deadline:
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._count(upload, len(body) - UNCOUNTED_BYTES)
                    if not message.get("more_body"):
                        return {"type": "http.request", "body": bytes(body)}
                return message
        except TimeoutError:
            why = "The body came too slowly for a router that is short of memory. Send it again"
            raise HTTPException(408, why) from None
        finally:
            upload.deadline = None
            body.clear()  # An error's traceback would keep it.

    def _count(self, upload: _Upload, size: int) -> None:
        if size <= 0:
            return
        self._bodies.used -= self._uploads.get(upload, 0)
        self._uploads[upload] = 0
        # Small bodies go ahead of large ones, which leave them a quarter of the room.
        small = size * TEXT_FACTOR * SMALL_SHARE <= self._limits().max_request_memory_bytes
        needed = size if small else size + self._bodies.capacity() // 4
        if not self._bodies.has_room(needed):
            self._end_slow_uploads(upload, needed)
        if not self._bodies.has_room(needed):
            raise OverloadedError(_FULL)
        self._bodies.used += size
        self._uploads[upload] = size

    def _end_slow_uploads(self, spared: _Upload, needed: int) -> None:
        slow_before = min(time.monotonic() - SLOW_UPLOAD_S, spared.began)
        for upload in list(self._uploads):
            if upload.deadline and upload.began < slow_before and not upload.deadline.expired():
                upload.deadline.reschedule(0)
                self._forget(upload)
                if self._bodies.has_room(needed):
                    return

    def _forget(self, upload: _Upload) -> None:
        self._bodies.used -= self._uploads.pop(upload, 0)


def _drop_frames(error: BaseException | None) -> None:
    """They hold the body and its copies, in cycles that only a rare full collection would free."""
    while error:
        error = error.with_traceback(None).__context__


def lease_of(request: Request) -> Lease:
    lease: Lease = request.scope["memory"]
    return lease
