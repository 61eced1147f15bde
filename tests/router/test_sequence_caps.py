"""A tenant's cap on sequences, over routers that hear of each other late."""

import random

import pytest

from cluster.control.peer_sync import Heartbeat, PeerTable
from router.tenants.sequence_caps import IDLE_S, SequenceCaps


class Routers:
    def __init__(self, count):
        self.now, self.table = 0.0, PeerTable()
        self.caps = [SequenceCaps(lambda: self.now) for _ in range(count)]
        self.permits = []
        self.exchange()
        self.exchange()

    def send(self, number):
        heartbeat = Heartbeat(str(number), {}, {}, claims=self.caps[number].take_claims())
        peers = self.table.exchange(heartbeat, self.now)
        return lambda: self.caps[number].settle(peers.allowances, len(peers.demands))

    def exchange(self):
        self.now += 0.25
        for number in range(len(self.caps)):
            self.send(number)()

    def request(self, number, cap, priority=0):
        self.permits.append((number, self.caps[number].request("red", cap, priority)))

    def release(self, entry):
        self.permits.remove(entry)
        self.caps[entry[0]].release(entry[1])

    @property
    def running(self):
        return [entry for entry in self.permits if entry[1].granted.is_set()]


@pytest.mark.parametrize("seed", range(40))
def test_the_cap_is_never_passed_and_is_used_in_full(seed):
    rng = random.Random(seed)
    count, cap = rng.randint(1, 5), rng.randint(1, 7)
    routers, in_flight = Routers(count), {}
    for _ in range(400):
        routers.now += 0.005
        number, action = rng.randrange(count), rng.random()
        if action < 0.25:
            routers.request(number, cap)
        elif action < 0.5 and routers.permits:
            routers.release(rng.choice(routers.running or routers.permits))
        elif number in in_flight:
            in_flight.pop(number)()
        else:
            in_flight[number] = routers.send(number)
        assert len(routers.running) <= cap
    for deliver in in_flight.values():
        deliver()
    while routers.permits:
        for _ in range(3):
            routers.exchange()
        assert len(routers.running) == min(cap, len(routers.permits))
        routers.release(routers.running[0])


def test_a_busy_router_does_not_keep_a_cap_of_one_to_itself():
    routers, served = Routers(2), []
    for number in 0, 1, 0, 1, 0, 1:
        routers.request(number, cap=1)
        routers.exchange()
    while routers.permits:
        for _ in range(3):
            routers.exchange()
        (entry,) = routers.running
        served.append(entry[0])
        routers.release(entry)
    assert served == [0, 1, 0, 1, 0, 1]


def test_without_the_coordinator_a_router_allows_its_part():
    routers = Routers(2)
    for _ in range(4):
        routers.request(0, cap=4)
    routers.now += 10
    routers.caps[0].take_claims()
    assert len(routers.running) == 2


def test_a_higher_priority_goes_first_and_an_idle_tenant_is_forgotten():
    routers = Routers(1)
    for priority in 0, 0, 5:
        routers.request(0, 1, priority)
    routers.release(routers.permits[0])
    assert [permit.priority for _, permit in routers.running] == [5]
    for entry in list(routers.permits):
        routers.release(entry)
    routers.now += IDLE_S + 1
    assert routers.caps[0].take_claims() == {}
