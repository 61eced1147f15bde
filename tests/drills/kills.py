"""Kills real replicas at random moments under load: python -m tests.drills.kills [KILLS]"""

import asyncio
import random
import sys
from collections import Counter

import psutil

from tests.fleet import answers
from tests.fleet.nodes import nodes
from tests.fleet.test_cluster import model, pids
from tests.models import small_gguf

STREAMS = 4


async def drill(server, kills):
    chance, tally = random.Random(0), Counter()
    running = {}  # The replica that each stream began on.

    async def load(client, stream):
        while tally["kills"] < kills:
            answer = answers.KINDS[stream % len(answers.KINDS)]
            try:
                await answer(client, lambda replica: running.update({stream: replica}))
                tally["whole answers"] += 1
            except Exception as error:
                tally["BAD answers"] += 1
                print(answer.__name__, repr(error), flush=True)
            running.pop(stream, None)

    async def kill():
        killed = set()
        while tally["kills"] < kills:
            replicas = await asyncio.to_thread(pids, server, "chat", 2)
            await asyncio.sleep(chance.uniform(0, 1))
            # Only a replica that is in the middle of an answer counts.
            if busy := [r for r in running.values() if r in replicas.keys() - killed]:
                victim = chance.choice(busy)
                psutil.Process(replicas[victim]).kill()
                killed.add(victim)
                tally.update(kills=1, interrupted=busy.count(victim))
                print(dict(tally), end="\r", flush=True)

    async with server.async_client() as client, asyncio.timeout(60 * kills):
        await asyncio.gather(kill(), *(load(client, stream) for stream in range(STREAMS)))
    print(f"\n{dict(tally)}")
    return tally["BAD answers"]


if __name__ == "__main__":
    small_gguf()
    config = {"models": [model("chat", {"replicas": 2, "max_sequences": STREAMS})]}
    with nodes(workers=2, cpus=2) as cluster, cluster.serving(config) as server:
        sys.exit(asyncio.run(drill(server, int(sys.argv[1]) if sys.argv[1:] else 100)) > 0)
