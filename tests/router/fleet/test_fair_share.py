"""The choice of who gives a slot to whom."""

import random
from collections import Counter
from fractions import Fraction

import pytest

from cluster.control.slot_use import Holder, Waiter
from router.fleet.fair_share import choose


def holder(tenant, running, weight=1, priority=0):
    return Holder("r", tenant, weight, "a", running, priority)


def waiter(tenant, overdue=1, weight=1, priority=0, replica=None):
    return Waiter("r", tenant, weight, priority, replica, 1, overdue)


@pytest.mark.parametrize(
    ("slots", "holders", "waiters", "expected"),
    [
        (2, [holder("red", 2)], [waiter("red", 9), waiter("blue")], ("blue", "red")),
        (2, [holder("red", 2)], [waiter("blue", 0.9)], None),
        (3, [holder("red", 2)], [waiter("blue", replica="a")], None),
        (3, [holder("red", 2), holder("blue", 1)], [waiter("blue", 9)], None),
        (4, [holder("red", 3, weight=3), holder("blue", 1)], [waiter("blue", 9)], None),
        (2, [holder("red", 2, priority=1)], [waiter("blue")], None),
        (2, [holder("red", 2)], [waiter("blue"), waiter("red", priority=1)], None),
        (1, [holder("red", 1, weight=3)], [waiter("blue", 2)], None),
        (1, [holder("red", 1, weight=3)], [waiter("blue", 3)], ("blue", "red")),
        (7, [holder("red", 3), holder("green", 4)], [waiter("blue")], ("blue", "green")),
    ],
)
def test_cases(slots, holders, waiters, expected):
    choice = choose({"a": slots}, holders, waiters)
    assert (choice and tuple(each.tenant for each in choice)) == expected


@pytest.mark.parametrize("seed", range(4))
def test_slots_move_from_above_a_share_to_below_it_and_come_to_rest(seed):
    rng = random.Random(seed)
    assert sum(settle(rng) for _ in range(100)) > 50


def settle(rng):
    """Every tenant wants more without end. Returns how many slots changed hands."""
    slots = {f"replica-{n}": rng.randint(1, 8) for n in range(rng.randint(1, 3))}
    weights = {f"tenant-{n}": rng.choice([1, 1, 2, 5]) for n in range(rng.randint(2, 5))}
    shares = {
        t: Fraction(sum(slots.values()) * w, sum(weights.values())) for t, w in weights.items()
    }
    early = rng.sample(list(weights), 2)
    places = [replica for replica, count in slots.items() for _ in range(count)]
    running = Counter((rng.choice("xy"), rng.choice(early), replica) for replica in places)
    fixed = {place for place in running if rng.random() < 0.2}  # These cannot be paused.
    overdue = {tenant: rng.choice([0.5, 1, 6]) for tenant in weights}
    for moves in range(len(places) + len(weights) + 1):
        holders = [
            Holder(r, t, weights[t], replica, count, None if (r, t, replica) in fixed else 0)
            for (r, t, replica), count in running.items()
            if count
        ]
        waiters = [Waiter("x", t, w, 0, None, 9, overdue[t]) for t, w in weights.items()]
        held = {t: sum(h.running for h in holders if h.tenant == t) for t in weights}
        choice = choose(slots, holders, waiters)
        assert choice == choose(slots, holders[::-1], waiters[::-1])
        if choice is None:
            owed = [t for t in weights if overdue[t] >= 1 and held[t] + 1 <= shares[t]]
            able = [h for h in holders if held[h.tenant] > shares[h.tenant]]
            assert not (owed and any(h.pausable_priority is not None for h in able))
            return moves
        taker, giver = choice
        assert taker.overdue >= 1
        assert giver.pausable_priority is not None
        assert held[taker.tenant] < shares[taker.tenant]
        assert held[giver.tenant] > shares[giver.tenant]
        running[giver.router, giver.tenant, giver.replica] -= 1
        running["x", taker.tenant, giver.replica] += 1
        if held[giver.tenant] == 1:
            overdue[giver.tenant] = 0  # Its turn has just ended.
    pytest.fail("The slots never came to rest.")
