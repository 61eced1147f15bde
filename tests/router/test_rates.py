"""Rates across routers, with the coordinator's peer table between them and without it."""

from contextlib import suppress
from itertools import cycle

import pytest

from cluster.control.peer_sync import Heartbeat, PeerTable
from cluster.errors import RateLimitError
from router.tenants.keys import Key, TenantLimits
from router.tenants.rates import Headroom, Rates

KEY = Key(key="secret", tenant="red", requests_per_minute=60)


def accepted_in_five_minutes(routers, receiving, coordinator_up, admit=lambda own: own.admit(KEY)):
    """Twenty requests a second reach each of the first `receiving` routers."""
    now, accepted, peer_table = 0.0, 0, PeerTable()
    rates = [Rates(lambda: now) for _ in range(routers)]
    for tick in range(-2, 1200):
        now = tick / 4
        for number, own in enumerate(rates):
            report = Heartbeat(str(number), {}, own.take_report())
            if coordinator_up or tick < 0:
                peers = peer_table.exchange(report, now)
                own.settle(report.spent, peers.spent, len(peers.demands))
            for _ in range(5 if tick >= 0 and number < receiving else 0):
                with suppress(RateLimitError):
                    admit(own)
                    accepted += 1
    return accepted


@pytest.mark.parametrize(
    ("routers", "receiving", "coordinator_up"),
    [(1, 1, True), (4, 4, True), (4, 1, True), (4, 4, False)],
)
def test_a_rate_holds_however_requests_are_spread(routers, receiving, coordinator_up):
    # A full bucket, and five minutes' worth.
    assert accepted_in_five_minutes(routers, receiving, coordinator_up) == pytest.approx(360, abs=8)


def test_a_tenants_rate_holds_over_its_keys_and_routers():
    keys = cycle(Key(key=f"secret-{number}", tenant="red") for number in range(7))
    limits = TenantLimits(requests_per_minute=60)
    accepted = accepted_in_five_minutes(4, 4, True, lambda own: own.admit(next(keys), limits))
    assert accepted == pytest.approx(360, abs=8)


def test_the_tighter_rate_is_shown_and_a_refusal_spends_neither():
    rates, limits = Rates(lambda: 0.0), TenantLimits(requests_per_minute=1, tokens_per_minute=600)
    rates.admit(KEY, limits)
    rates.token_spender(KEY, limits)(100)
    with pytest.raises(RateLimitError, match="The tenant red is past its 1 requests"):
        rates.admit(KEY, limits)
    expected = {"requests": Headroom(1, 0, 60), "tokens": Headroom(600, 500, 10)}
    assert rates.headroom(KEY, limits) == expected
    assert rates.headroom(KEY, TenantLimits()) == {"requests": Headroom(60, 59, 1)}


def test_a_router_that_stops_reporting_is_forgotten():
    peer_table = PeerTable()
    peer_table.exchange(Heartbeat("gone", {("chat", "cpu"): 5}, {}), now=0)
    assert peer_table.demand(("chat", "cpu"), now=1) == 5
    assert peer_table.exchange(Heartbeat("here", {}, {}), now=10).demands == ()
