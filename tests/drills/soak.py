"""Load with disconnects, watching memory: python -m tests.drills.soak [MINUTES]"""

import asyncio
import random
import sys
import time
from collections import Counter

import aiohttp
import psutil

from tests.fleet.nodes import nodes
from tests.fleet.test_cluster import model
from tests.models import small_gguf

CLIENTS = {"chat": 3, "busy": 12}  # More than the slots, so that some leave from the queue.


async def client(http, name, chance, deadline, totals):
    while time.monotonic() < deadline:
        words = " ".join(str(chance.random())[2:5] for _ in range(chance.randint(1, 8)))
        body = {"model": name, "messages": [{"role": "user", "content": words}], "ignore_eos": True}
        leaves = chance.random() < 0.5
        # A sequence that outlived its client would hold its slot for a long time.
        body |= {"max_tokens": 900 if leaves else 10, "stream": chance.random() < 0.7}
        try:
            async with asyncio.timeout(chance.uniform(0, 1.5) if leaves else 120):
                async with http.post("/v1/chat/completions", json=body) as reply:
                    await reply.read()
            totals[name, reply.status] += 1
        except TimeoutError:
            totals[name, "left" if leaves else "STUCK"] += 1


async def soak(server, minutes):
    status, totals = server.status(), Counter()
    processes = {r["model"]: psutil.Process(r["pid"]) for r in status["replicas"]}
    processes["router"] = psutil.Process(status["routers"][0]["pid"])
    deadline = time.monotonic() + 60 * minutes

    async def watch():
        for minute in range(1, minutes + 1):
            await asyncio.sleep(60)
            sizes = {name: round(p.memory_info().rss / 2**20, 1) for name, p in processes.items()}
            print(f"minute {minute}: MiB {sizes}", flush=True)

    async with aiohttp.ClientSession(server.url) as http:
        names = [name for name, count in CLIENTS.items() for _ in range(count)]
        clients = (client(http, n, random.Random(i), deadline, totals) for i, n in enumerate(names))
        await asyncio.gather(watch(), *clients)
    await asyncio.sleep(1)
    held = sum(m["running"] + m["waiting"] for m in server.status()["models"])
    print(dict(totals))
    print(f"held: {held}; the real replica then uses {processes['chat'].cpu_percent(2)}% of a core")
    return bool(held) or any(outcome not in (200, "left") for _, outcome in totals)


if __name__ == "__main__":
    small_gguf()
    models = [
        # A memory tier that fills would look like a leak.
        model("chat", {"max_sequences": 2, "kv_cache": {"memory": 0}}),
        model("busy", {"name": "scripted", "max_sequences": 8}),
    ]
    with nodes(workers=1, cpus=2) as cluster, cluster.serving({"models": models}) as server:
        sys.exit(asyncio.run(soak(server, int(sys.argv[1]) if sys.argv[1:] else 10)))
