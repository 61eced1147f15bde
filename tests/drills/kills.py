"""Kills real replicas at random moments under load: python -m tests.drills.kills [KILLS]"""

import asyncio
import random
import sys
from collections import Counter
from dataclasses import dataclass

import psutil

from router.fleet.failover import MAX_RETRIES
from tests.fleet import answers
from tests.fleet.nodes import nodes
from tests.fleet.test_cluster import model, pids
from tests.models import small_gguf


@dataclass
class Stream:
    replica: str | None = None  # Unknown until it has begun.
    hits: int = 0

    def begins_on(self, replica):
        self.replica = self.replica or replica


async def drill(server, kills):
    chance, totals, streams = random.Random(0), Counter(), {}

    async def load(client, answer):
        while totals["kills"] < kills:
            streams[answer] = Stream()
            try:
                await answer(client, streams[answer].begins_on)
                totals["whole answers"] += 1
            except Exception as error:
                totals["BAD answers"] += 1
                print(answer.__name__, repr(error), flush=True)

    async def kill():
        killed = set()
        while totals["kills"] < kills:
            replicas = await asyncio.to_thread(pids, server, "chat", 2)
            await asyncio.sleep(chance.uniform(0, 0.5))
            victim, survivor = chance.sample(sorted(replicas), 2)
            exposed = [stream for stream in streams.values() if stream.replica in (victim, None)]
            midway = sum(stream.replica == victim for stream in exposed)
            # A third failure of one stream is an error by design, and has a test of its own.
            spared = any(stream.hits == MAX_RETRIES for stream in exposed)
            if midway and not spared and killed.isdisjoint(replicas):
                psutil.Process(replicas[victim]).kill()
                killed.add(victim)
                for stream in exposed:
                    stream.replica, stream.hits = survivor, stream.hits + 1
                totals.update(kills=1, interrupted=midway)
                print(dict(totals), end="\r", flush=True)

    async with server.async_client() as client, asyncio.timeout(60 * kills):
        await asyncio.gather(kill(), *(load(client, answer) for answer in answers.KINDS))
    print(f"\n{dict(totals)}")
    return totals["BAD answers"]


if __name__ == "__main__":
    small_gguf()
    config = {"models": [model("chat", {"replicas": 2, "max_sequences": 4})]}
    with nodes(workers=2, cpus=2) as cluster, cluster.serving(config) as server:
        sys.exit(asyncio.run(drill(server, int(sys.argv[1]) if sys.argv[1:] else 100)) > 0)
