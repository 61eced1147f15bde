"""A replica drained under long streams, by a reload that replaces it with another."""

import asyncio
import time
from itertools import pairwise
from time import perf_counter

import psutil

from cluster.control.metric_definitions import FAILOVERS, HANDOVERS, KV_FAULTS, KV_LOADED_TOKENS
from tests.drills.kv_cache.report import Counters, print_table
from tests.drills.kv_cache.traffic import config, connect, prompt, send
from tests.serving import alive, serving

STREAMS, TOKENS = 8, 2000
OUTPUT_TOKENS = 512  # Enough to outlast the start of the new replica.
_PATIENCE_S = 180


def configured(**changes):
    context = TOKENS + OUTPUT_TOKENS + 256
    pool = {"threads": 1, "replicas": 1, "engine_args": {"kv_tokens": STREAMS * context}}
    return config(context, pool | changes)


def run():
    bodies = [prompt(number, TOKENS, OUTPUT_TOKENS) for number in range(STREAMS)]
    with serving(configured()) as server:
        # With their prompts cached, the streams begin together, and none ends before the drain.
        send(server.url, [body | {"max_tokens": 1} for body in bodies])
        counters = Counters(server)
        answers, draining, gone = asyncio.run(drain_under(server, bodies))
        counters.read()
    show(answers, draining, gone, counters)


async def drain_under(server, bodies):
    (old,) = server.replicas()
    async with connect(server.url) as client:
        streams = await client.begin(bodies)
        (draining, gone), _, *answers = await asyncio.gather(
            asyncio.to_thread(watch, server, old),
            # This restarts the pool, and changes nothing that the streams use.
            asyncio.to_thread(server.apply, configured(max_adapters=1)),
            *streams,
        )
    return answers, draining, gone


def watch(server, replica):
    """When it was last seen ready and first seen gone: an upper bound of its drain."""
    process, deadline = psutil.Process(replica["pid"]), perf_counter() + _PATIENCE_S
    ready_at = asked = perf_counter()
    while replica["id"] in (each["id"] for each in server.replicas()):
        ready_at = asked
        assert asked < deadline, "the replica was not drained"
        time.sleep(0.1)
        asked = perf_counter()
    while alive(process):
        assert perf_counter() < deadline, "the replica did not end"
        time.sleep(0.02)
    return ready_at, perf_counter()


def show(answers, draining, gone, counters):
    running = [answer for answer in answers if answer.chunks[-1] > draining]
    # A chunk has one token or more.
    held = sum(it.prompt_tokens + sum(at < draining for at in it.chunks) for it in running)
    gaps = [pair for answer in answers for pair in pairwise(answer.chunks)]
    before = max((end - start for start, end in gaps if end <= draining), default=0)
    after = max((end - start for start, end in gaps if end > draining), default=0)
    whole = sum(answer.tokens == OUTPUT_TOKENS for answer in answers)
    print_table(
        ("from draining to gone, s", f"{gone - draining:.2f}"),
        ("streams running at the drain", f"{len(running)} of {STREAMS}"),
        ("whole answers", f"{whole} of {STREAMS}"),
        ("longest pause before the drain, s", f"{before:.2f}"),
        ("longest pause from then on, s", f"{after:.2f}"),
        ("handovers", counters.rise(HANDOVERS).total()),
        ("failovers", counters.rise(FAILOVERS).total()),
        ("tokens that the streams had, at least", f"{held:,}"),
        # What the new replica copied as it started is loaded from its memory.
        ("tokens loaded", counters.describe(KV_LOADED_TOKENS, "source")),
        ("faults", counters.describe(KV_FAULTS, "kind")),
    )
