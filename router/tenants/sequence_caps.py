"""Holds each tenant to its `max_sequences`, over all models and routers."""

import asyncio
import math
import time
from bisect import insort
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from cluster.control.peer_sync import ABSENT_AFTER_S
from cluster.control.sequence_caps import Claim
from cluster.errors import RateLimitError

# For this long after its last sequence, a router keeps a part of a tenant's cap ready.
IDLE_S = 60.0


@dataclass(eq=False, slots=True)
class Permit:
    tenant: str
    priority: int
    since: float
    granted: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class _Tenant:
    cap: int
    used_at: float
    held: int = 0
    allowed: int = 0  # By the coordinator.
    waiting: list[Permit] = field(default_factory=list)  # The next one first.


class SequenceCaps:
    """A sequence past the cap waits here, where it takes no other tenant's place in a queue."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._tenants: dict[str, _Tenant] = {}
        self._routers = 1
        self._heard_at = -math.inf

    def request(self, tenant: str, cap: int, priority: int) -> Permit:
        """The caller must `release` it, whether it is granted or not."""
        now = self._clock()
        state = self._tenants.setdefault(tenant, _Tenant(cap, now))
        state.cap = cap
        insort(state.waiting, permit := Permit(tenant, priority, now), key=lambda p: -p.priority)
        self._grant(state)
        return permit

    async def wait(
        self, permit: Permit, max_queue: int, timeout_s: float, begun: Callable[[], bool]
    ) -> None:
        """As in a model's queue, an answer that has `begun` is not refused."""
        state = self._tenants[permit.tenant]
        # Those that wait only for a heartbeat are within the cap, and so are no queue.
        if state.held + len(state.waiting) <= state.cap + max_queue or begun():
            try:
                async with asyncio.timeout(timeout_s):
                    await permit.granted.wait()
            except TimeoutError:
                if begun():
                    await permit.granted.wait()
        if not permit.granted.is_set():
            raise RateLimitError(
                f"The tenant {permit.tenant} is at its limit of {state.cap} sequences at once. "
                "Try again when one has ended."
            )

    def release(self, permit: Permit) -> None:
        state = self._tenants[permit.tenant]
        if permit.granted.is_set():
            state.held -= 1
        else:
            state.waiting.remove(permit)
        state.used_at = self._clock()
        self._grant(state)

    def take_claims(self) -> dict[str, Claim]:
        """Until the answer comes, it holds no more than it reports, so the rest is free to give."""
        now, claims = self._clock(), {}
        for tenant, state in list(self._tenants.items()):
            if not (state.held or state.waiting) and now - state.used_at > IDLE_S:
                del self._tenants[tenant]
                continue
            state.allowed = min(state.allowed, state.held)
            self._grant(state)  # The coordinator may have fallen silent.
            waited_s = now - state.waiting[0].since if state.waiting else 0.0
            claims[tenant] = Claim(state.cap, state.held, len(state.waiting), waited_s)
        return claims

    def settle(self, allowances: Mapping[str, int], peers: int) -> None:
        self._routers, self._heard_at = 1 + peers, self._clock()
        for tenant, state in self._tenants.items():
            state.allowed = allowances.get(tenant, 0)
            self._grant(state)

    def _grant(self, state: _Tenant) -> None:
        limit = min(state.allowed, state.cap)
        if self._routers == 1 or self._clock() - self._heard_at > ABSENT_AFTER_S:
            limit = math.ceil(state.cap / self._routers)
        while state.waiting and state.held < limit:
            state.held += 1
            state.waiting.pop(0).granted.set()
