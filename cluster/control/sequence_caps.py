"""Divides a tenant's cap on concurrent sequences among the routers that want part of it."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple


class Claim(NamedTuple):
    """One router's use of one tenant's cap."""

    cap: int
    held: int
    waiting: int
    waited_s: float  # By the first of those that wait.


def allowance(own: Claim, others: Sequence[Claim], taken: int) -> int:
    """How many sequences a router may hold, if the others hold or may start `taken` in all."""
    claims = [own, *others]
    demands = [claim.held + claim.waiting for claim in claims]
    if (spare := own.cap - sum(demands)) >= 0:
        # The spare ones are handed out too, so that most requests wait for no heartbeat.
        part = demands[0] + spare // len(claims)
    else:

        def used(level: int) -> int:
            return sum(min(demand, level) for demand in demands)

        level = bisect_right(range(own.cap + 1), own.cap, key=used) - 1
        # What does not divide evenly goes to the routers whose requests have waited longest.
        ahead = sum(c.held + c.waiting > level and c.waited_s > own.waited_s for c in others)
        part = min(demands[0], level + (ahead < own.cap - used(level)))
    return max(0, min(part, own.cap - taken))
