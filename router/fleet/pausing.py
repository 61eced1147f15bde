"""Pauses a sequence of a tenant above its share, for one of a tenant that has waited long.

The waiting sequence first goes to the own queue of the replica where the other runs, which is
then interrupted. The two may belong to different routers: each does its own step.
"""

import asyncio
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cluster.control.slot_use import Holder, SlotUse, Waiter
from cluster.protocol.engine import EngineInfo, EngineRequest, GenerateRequest
from router.fleet.fair_share import choose
from router.tenants.caller import Caller

if TYPE_CHECKING:
    from router.fleet.admission import Admission, Assignment, QueuedRequest

REVIEW_EVERY_S = 0.25
# Another router's report is a few heartbeats old, so its sequence may have started already.
# No second one is paused on its word until this has passed.
REPORT_LAG_S = 1.0
_REPORT_LASTS_S = 3.0
_INTERRUPT_AGAIN_S = 5.0


@dataclass(eq=False, slots=True)
class TrackedSequence:
    caller: Caller
    request: EngineRequest
    seeded: bool  # By its client, who then expects the seed's answer.
    since: float  # When it began to wait, or to run.
    queued: "QueuedRequest | None" = None
    running: bool = False
    pauses: int = 0
    interrupted_at: float | None = None  # Set from the order to pause until its stream ends.

    @property
    def assignment(self) -> "Assignment | None":
        return self.queued.assignment if self.queued else None

    def resumes_exactly(self, info: EngineInfo) -> bool:
        request = self.request
        if not isinstance(request, GenerateRequest):
            return False
        # An inspection has a cache of its own, and what Mirostat has learned is not in its tokens.
        if request.inspection or request.sampling.mirostat:
            return False
        if self.seeded and request.sampling.temperature and not info.resumes_seeds:
            return False
        return replace(request, generated=(0,)).needs <= info.capabilities


Groups = dict[Holder | Waiter, TrackedSequence]  # Each with the sequence that would be chosen.


class Pausing:
    """One model's. It looks at its sequences on a timer, and so costs a token nothing."""

    def __init__(self, admission: "Admission", clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._admission = admission
        self._name = secrets.token_hex(4)
        self._sequences: dict[TrackedSequence, None] = {}  # In order of arrival.
        self._others: Mapping[str, Sequence[SlotUse]] = {}  # By pool.
        self._heard_at = self._paused_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def tracking(
        self, caller: Caller, request: EngineRequest, seeded: bool
    ) -> Iterator[TrackedSequence]:
        if not self._sequences:
            self._timer = asyncio.get_running_loop().call_later(REVIEW_EVERY_S, self._tick)
        self._sequences[sequence := TrackedSequence(caller, request, seeded, self.clock())] = None
        try:
            yield sequence
        finally:
            del self._sequences[sequence]
            if self._timer and not self._sequences:
                self._timer.cancel()

    def note_start(self, sequence: TrackedSequence) -> None:
        sequence.running, sequence.since = True, self.clock()

    def note_break(self, sequence: TrackedSequence) -> bool:
        """Whether its stream ended because it was paused."""
        paused = sequence.interrupted_at is not None
        sequence.pauses += paused
        sequence.running, sequence.since, sequence.interrupted_at = False, self.clock(), None
        return paused

    def reports(self) -> dict[str, SlotUse]:
        """By pool. There are none until a sequence on some router has waited long."""
        uses = {pool: _use_of(self._groups(pool)) for pool in self._admission.decoding_pools}
        return {pool: use for pool, use in uses.items() if any(use)}

    def hear(self, others: Mapping[str, Sequence[SlotUse]]) -> None:
        self._others, self._heard_at = others, self.clock()

    def review(self) -> None:
        now = self.clock()
        for sequence in self._sequences:
            if sequence.interrupted_at and now - sequence.interrupted_at >= _INTERRUPT_AGAIN_S:
                self._interrupt(sequence)  # The call was lost.
        for pool in self._admission.decoding_pools:
            if self._step(pool):
                self._step(pool)

    @property
    def _patience_s(self) -> float:
        limits = self._admission.limits
        return limits.pause_after_s or min(5.0, limits.queue_timeout_s / 2)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(REVIEW_EVERY_S, self._tick)
        self.review()

    def _step(self, pool: str) -> bool:
        """Whether it sent a sequence to a replica, where another is to be paused next."""
        if not (own := self._groups(pool)):
            return False
        uses = [_use_of(own), *self._heard(pool)]
        choice = choose(
            {replica.id: replica.slots for replica in self._admission.pools[pool].serving},
            [holder for use in uses for holder in use.holders],
            [waiter for use in uses for waiter in use.waiters],
        )
        if choice is None:
            return False
        waiter, holder = choice
        if waiter.replica is None:
            if waiter in own and (queued := own[waiter].queued):
                self._admission.send_to(queued, pool, holder.replica)
            return waiter in own
        if holder in own and (waiter in own or self.clock() - self._paused_at >= REPORT_LAG_S):
            self._interrupt(own[holder])
        return False

    def _interrupt(self, sequence: TrackedSequence) -> None:
        assignment = sequence.assignment
        assert assignment
        sequence.interrupted_at = self._paused_at = self.clock()
        assignment.balancer.pool.interrupt(assignment.lease.replica, sequence.request.id)

    def _heard(self, pool: str) -> Sequence[SlotUse]:
        return self._others.get(pool, ()) if self.clock() - self._heard_at < _REPORT_LASTS_S else ()

    def _groups(self, pool: str) -> Groups:
        now, patience_s, balancer = self.clock(), self._patience_s, self._admission.pools[pool]

        def overdue(sequence: TrackedSequence) -> float:
            # Each pause doubles the wait, so tenants that take turns do so ever less often.
            return math.ldexp((now - sequence.since) / patience_s, -sequence.pauses)

        theirs = [waiter for use in self._heard(pool) for waiter in use.waiters]
        own_overdue = any(not each.running and overdue(each) >= 1 for each in self._sequences)
        if not (own_overdue or any(waiter.overdue >= 1 for waiter in theirs)):
            return {}
        running, waiting = defaultdict(list), defaultdict(list)
        for each in self._sequences:
            tenant, priority = each.caller.key.tenant, each.caller.priority
            if assignment := each.assignment:
                if assignment.balancer is not balancer or each.interrupted_at is not None:
                    continue
                if each.running:
                    running[tenant, assignment.lease.replica].append(each)
                else:
                    waiting[tenant, priority, assignment.lease.replica].append(each)
            elif each.queued and pool in each.queued.lane.pools and not each.queued.error:
                waiting[tenant, priority, ""].append(each)
        groups: Groups = {}
        for (tenant, priority, replica), members in waiting.items():
            first = max(members, key=overdue)
            place = priority, replica or None, len(members), overdue(first)
            groups[Waiter(self._name, tenant, first.caller.key.weight, *place)] = first
        # One tenant's overload is the usual kind, and is not worth a report of every replica.
        tenants = {w.tenant for w in theirs} | {each.caller.key.tenant for each in self._sequences}
        for (tenant, replica), members in running.items() if len(tenants) > 1 else ():
            best = _first_to_pause(members, balancer.info, now - patience_s)
            weight = max(each.caller.key.weight for each in members)
            lowest = best.caller.priority if best else None
            groups[Holder(self._name, tenant, weight, replica, len(members), lowest)] = (
                best or members[0]
            )
        return groups


def _first_to_pause(
    sequences: list[TrackedSequence], info: EngineInfo | None, running_since: float
) -> TrackedSequence | None:
    """One that started after `running_since` is left to make some progress."""
    ranked = sorted(sequences, key=lambda each: (each.caller.priority, each.pauses, -each.since))
    able = (s for s in ranked if info and s.since <= running_since and s.resumes_exactly(info))
    return next(able, None)


def _use_of(groups: Groups) -> SlotUse:
    return SlotUse(
        tuple(each for each in groups if isinstance(each, Holder)),
        tuple(each for each in groups if isinstance(each, Waiter)),
    )
