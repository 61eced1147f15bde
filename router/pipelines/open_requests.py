"""The open requests of all routers, for operators. A list is made only when one asks for it."""

import asyncio
import heapq
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from cluster.control.open_requests import Listing, OpenRequest
from cluster.control.peer_sync import PeerState
from cluster.errors import StoppedError
from router.context.request import RequestContext, bounded
from router.pipelines.abort import ANSWER_WITHIN_S, AbortHandle, InflightRequests

MOST_LISTED = 1000  # Of each router, as a list travels in a heartbeat.
# An operator's stop travels as a tenant's does, under a name that no tenant can have.
_OPERATOR = ""


@dataclass(frozen=True, slots=True, eq=False)
class _Entry:
    id: str
    context: RequestContext
    abort: AbortHandle

    def stop(self) -> None:
        self.abort.fail(StoppedError("An operator stopped this request. Its answer is not whole."))


@dataclass(slots=True)
class _Order:
    listings: list[Listing] = field(default_factory=list)
    answered: asyncio.Event = field(default_factory=asyncio.Event)


class OpenRequests:
    def __init__(self, router: str, inflight: InflightRequests) -> None:
        self._router = router
        self._inflight = inflight
        self._entries: set[_Entry] = set()
        self._orders: dict[str, _Order] = {}
        self._asked: frozenset[str] = frozenset()

    @contextmanager
    def listed(self, context: RequestContext, abort: AbortHandle) -> Iterator[None]:
        self._entries.add(entry := _Entry(secrets.token_hex(6), context, abort))
        try:
            with self._inflight.listed((_OPERATOR, entry.id), entry):
                yield
        finally:
            self._entries.remove(entry)

    async def stop(self, id: str) -> bool:
        """Whether any router had the request."""
        return await self._inflight.stop((_OPERATOR, id))

    async def gather(self) -> tuple[list[Listing], bool]:
        """Each router's list, and whether all of them answered."""
        if self._inflight.is_alone:
            return [self._listing()], True
        self._orders[name := secrets.token_hex(8)] = order = _Order()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_WITHIN_S):
                    await order.answered.wait()
        finally:
            del self._orders[name]
        return [self._listing(), *order.listings], order.answered.is_set()

    @property
    def orders(self) -> frozenset[str]:
        return frozenset(self._orders)

    def answer(self) -> Listing | None:
        return self._listing() if self._asked else None

    def hear(self, sent: frozenset[str], peers: PeerState) -> None:
        """`sent` has the orders of the heartbeat that this answers."""
        self._asked = peers.list_orders
        for name in sent & self._orders.keys():
            order = self._orders[name]
            order.listings = [each for each in peers.listings if each and name in each.orders]
            if len(order.listings) == len(peers.listings):
                order.answered.set()

    def _listing(self) -> Listing:
        shown = heapq.nsmallest(
            MOST_LISTED, self._entries, key=lambda e: (not e.context.running, e.context.arrived)
        )
        return Listing(tuple(map(self._describe, shown)), len(self._entries), self._asked)

    def _describe(self, entry: _Entry) -> OpenRequest:
        context = entry.context
        return OpenRequest(
            id=entry.id,
            request_id=bounded(context.caller.request_id),
            response_id=context.response_id,
            router=self._router,
            tenant=context.tenant,
            key=context.key_name,
            user=context.user,
            client=context.client,
            path=context.path,
            model=context.model,
            state="running" if context.running else "paused" if context.pauses else "waiting",
            age_s=round(context.elapsed_s, 3),
            running_sequences=context.running,
            prompt_tokens=context.usage.prompt or context.prompt_tokens,
            generated_tokens=context.usage.completion,
        )
