"""The real routing and scaling code on simulated replicas: python -m tests.drills.simulation"""

import heapq
import math
import random
import time
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

from cluster.control.autoscaler import Autoscaler, Signals
from cluster.protocol.engine import EngineInfo, GenerateRequest
from cluster.protocol.replica import Replica
from router.fleet.balancer import PoolBalancer
from router.fleet.routing import Routing

SLOTS, TURNS = 16, 6
SYSTEM_TOKENS, TURN_TOKENS = 256, 96


@dataclass
class RoutingResult:
    cached: float  # Of the tokens that an earlier turn had sent.
    busiest: float  # That replica's requests, over the mean.
    microseconds: float  # Of CPU time, to place one request.


def route(replicas, routers, conversations, occupancy=0.5, one_prompt=False):
    """Each turn goes through a random router. A replica's cache forgets nothing."""
    chance, info = random.Random(0), EngineInfo("simulated", 8192, "vocabulary")
    cards = [Replica(f"{chance.getrandbits(40):x}", info, SLOTS, "") for _ in range(replicas)]
    fleet = [
        PoolBalancer(SimpleNamespace(replicas=cards), "", "vocabulary") for _ in range(routers)
    ]
    at_once = round(replicas * SLOTS * occupancy)
    for balancer in fleet:
        balancer.other_demands = [at_once // routers] * (routers - 1)
    waiting = [(conversation, 0) for conversation in range(conversations)]
    running, known, totals, used, now = [], Counter(), Counter(), Counter(), 0.0
    while waiting or running:
        balancer = chance.choice(fleet)
        began = time.process_time()
        if waiting and len(running) < at_once and balancer.has_room():
            conversation, turn = waiting.pop(chance.randrange(len(waiting)))
            opening = 0 if one_prompt else conversation
            prompt = (0,) * SYSTEM_TOKENS + (opening + 1,) * TURN_TOKENS * (turn + 1)
            lease = balancer.take(Routing.of(GenerateRequest("", prompt, 1), opening))
            replica = lease.replica
            totals["seconds"] += time.process_time() - began
            if turn:
                totals["repeated"] += len(prompt) - TURN_TOKENS
                totals["cached"] += known[conversation, replica]
            known[conversation, replica] = len(prompt)
            used[replica] += 1
            ends = now + chance.expovariate(1)
            heapq.heappush(running, (ends, fleet.index(balancer), lease, conversation, turn))
        elif running:
            now, router, lease, conversation, turn = heapq.heappop(running)
            fleet[router].release(lease)
            if turn + 1 < TURNS:
                waiting.append((conversation, turn + 1))
    return RoutingResult(
        totals["cached"] / totals["repeated"],
        max(used.values()) * replicas / used.total(),
        totals["seconds"] / used.total() * 1e6,
    )


def scale(peak_replicas, start_s=60, seconds=7200):
    """A wave of demand. Gives the part of it that found no slot, the peak, and the decisions."""
    chance, policy = random.Random(0), Autoscaler(SLOTS, 0, peak_replicas, 5, 300)
    ready_at, totals, peak = [], Counter(), 0
    for second in range(seconds + 700):
        wave = math.sin(math.pi * second / seconds) if second < seconds else 0
        demand = round(0.8 * SLOTS * peak_replicas * wave * chance.uniform(0.9, 1.1))
        serving = sum(moment <= second for moment in ready_at)
        if decision := policy.decide(Signals(len(ready_at), serving, demand), second):
            ready_at = (ready_at + [second + start_s] * decision.replicas)[: decision.replicas]
            totals["decisions"] += 1
        totals.update(demand=demand, unserved=max(0, demand - serving * SLOTS))
        peak = max(peak, len(ready_at))
    return totals["unserved"] / totals["demand"], peak, len(ready_at), totals["decisions"]


if __name__ == "__main__":
    for replicas, routers, occupancy in [
        *((count, 2, 0.5) for count in (2, 4, 8)),
        (8, 2, 0.8),
        (8, 2, 1.0),
        (100, 4, 0.5),
        (1000, 1, 0.5),
        (1000, 4, 0.5),
        (1000, 16, 0.5),
    ]:
        result = route(replicas, routers, max(400, replicas * SLOTS // 2), occupancy)
        print(f"{replicas} replicas, {routers} routers, {occupancy:.0%} full: {result}", flush=True)
    print("unserved, peak, last, decisions:", scale(1000))
