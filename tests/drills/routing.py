"""Multi-turn traffic on real replicas, by prefix and by Serve's default routing.

python -m tests.drills.routing [REPLICAS...]
"""

import asyncio
import random
import statistics
import sys
import time
from collections import Counter

from tests.fleet.answers import STREAM
from tests.fleet.nodes import nodes
from tests.fleet.test_cluster import model, pids
from tests.models import small_gguf

CONVERSATIONS, TURNS, AT_ONCE = 12, 5, 2
WORDS = [
    "river",
    "stone",
    "lamp",
    "cloud",
    "garden",
    "ticket",
    "window",
    "bread",
    "engine",
    "letter",
    "forest",
    "candle",
]


async def traffic(server, seed):
    chance, tokens, waits, used = random.Random(seed), Counter(), [], Counter()

    def text(words):
        return " ".join(chance.choices(WORDS, k=words))

    system = {"role": "system", "content": text(40)}

    async def converse(client, slots):
        messages, repeated = [system], 0
        for _ in range(TURNS):
            messages.append({"role": "user", "content": text(40)})
            async with slots:
                began, answer = time.monotonic(), []
                stream = await client.chat.completions.create(
                    model="chat", messages=messages, max_tokens=4, temperature=0, **STREAM
                )
                waited = time.monotonic() - began  # The headers come with the first token.
                async for chunk in stream:
                    answer += [choice.delta.content or "" for choice in chunk.choices]
            used[stream.response.headers["x-tokenyard-replica"]] += 1
            if repeated:
                cached = chunk.usage.prompt_tokens_details.cached_tokens
                tokens.update(repeated=repeated, cached=min(cached, repeated))
                waits.append(waited)
            repeated = chunk.usage.prompt_tokens
            messages.append({"role": "assistant", "content": "".join(answer)})

    async with server.async_client() as client:
        slots = asyncio.Semaphore(AT_ONCE)
        await asyncio.gather(*(converse(client, slots) for _ in range(CONVERSATIONS)))
    return (
        f"{tokens['cached'] / tokens['repeated']:.0%} of repeated tokens cached, "
        f"median first token {statistics.median(waits) * 1000:.0f} ms after the first turn, "
        f"requests by replica {sorted(used.values())}"
    )


def config(replicas, routing):
    return {"models": [model("chat", {"replicas": replicas}) | {"routing": routing}], "routers": 2}


if __name__ == "__main__":
    small_gguf()
    counts = [int(count) for count in sys.argv[1:]] or [2, 4, 8]
    with nodes(workers=2, cpus=4) as cluster, cluster.serving(config(counts[0], "load")) as server:
        for replicas in counts:
            for routing in "prefix", "load":
                server.apply(config(replicas, routing))
                pids(server, count=replicas)
                result = asyncio.run(traffic(server, f"{replicas} {routing}"))
                print(f"{replicas} replicas, {routing}: {result}", flush=True)
