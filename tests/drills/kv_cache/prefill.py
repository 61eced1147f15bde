"""Long prompts beside running streams: a prefill and a decoding replica, or two plain ones."""

import asyncio
from dataclasses import dataclass
from itertools import count, pairwise
from statistics import median
from time import perf_counter

from cluster.control.metric_definitions import KV_FAULTS, KV_LOADED_TOKENS, REMOTE_PREFILLS
from deployments.bench.figures import Spread
from tests.drills.kv_cache.report import Counters, print_table
from tests.drills.kv_cache.traffic import Answer, config, connect, prompt, warm_up
from tests.serving import serving, wait_for

STREAMS, STREAM_PROMPT_TOKENS, STREAM_TOKENS = 8, 64, 128
PROMPTS, PROMPT_TOKENS, OUTPUT_TOKENS = 4, 2000, 8
INTERVAL_S = 7  # More than one thread needs for a prompt, so that they do not queue.
_LEAD_S = 2  # For the streams to begin.
FLEETS = {
    "two plain": [{"replicas": 2}],
    "prefill, decode": [{"replicas": 1}, {"replicas": 1, "role": "prefill"}],
}


@dataclass(frozen=True)
class Traffic:
    streams: list[Answer]
    prompts: list[Answer]
    start: float
    end: float


def run():
    columns = {name: measure(pools) for name, pools in FLEETS.items()}
    first, second = columns.values()
    rows = [("", *columns, "ratio")]
    for name, value in first.items():
        if isinstance(value, str):
            rows.append((name, value, second[name], ""))
        else:
            ratio = second[name] / value
            rows.append((name, f"{value:,.1f}", f"{second[name]:,.1f}", f"{ratio:.2f}"))
    print_table(*rows)


def measure(pools):
    common = {"threads": 1, "engine_args": {"kv_tokens": 16384}}
    with serving(config(4096, *(common | pool for pool in pools))) as server:
        wait_for(lambda: len(server.replicas()) == 2)
        warm_up(server.url, at_once=2, tokens=640)  # Long enough for a prefill pool.
        counters = Counters(server)
        traffic = asyncio.run(load(server.url))
        counters.read()
    return figures(traffic) | {
        "remote prefills": counters.describe(REMOTE_PREFILLS, "outcome"),
        "tokens loaded": counters.describe(KV_LOADED_TOKENS, "source"),
        "faults": counters.describe(KV_FAULTS, "kind"),
    }


async def load(url):
    """The long prompts keep to a schedule, so that both fleets get the same work."""
    streams, numbers, done = [], count(), asyncio.Event()

    async def keep_streaming():
        while not done.is_set():
            body = prompt(f"stream {next(numbers)}", STREAM_PROMPT_TOKENS, STREAM_TOKENS)
            streams.append(await client.ask(body))

    async def arrive(number):
        await asyncio.sleep(number * INTERVAL_S)
        return await client.ask(prompt(f"long {number}", PROMPT_TOKENS, OUTPUT_TOKENS))

    async with connect(url) as client, asyncio.TaskGroup() as tasks:
        for _ in range(STREAMS):
            tasks.create_task(keep_streaming())
        await asyncio.sleep(_LEAD_S)
        start = perf_counter()
        _, *prompts = await asyncio.gather(
            asyncio.sleep(PROMPTS * INTERVAL_S), *map(arrive, range(PROMPTS))
        )
        end = perf_counter()
        done.set()
    return Traffic(streams, prompts, start, end)


def figures(traffic):
    def counts(moment):
        return traffic.start <= moment <= traffic.end

    gaps = [b - a for it in traffic.streams for a, b in pairwise(it.chunks) if counts(b)]
    spread, seconds = Spread.in_milliseconds(gaps), traffic.end - traffic.start
    assert spread.p99, "the streams had too few chunks for a 99th percentile"
    # A stream that began or ended outside the period counts by its share of chunks within.
    tokens = sum(it.tokens * sum(map(counts, it.chunks)) / len(it.chunks) for it in traffic.streams)
    waits = [answer.first_token_s for answer in traffic.prompts]
    return {
        "p99 gap, ms": spread.p99,
        "median gap, ms": spread.median,
        "longest gap, ms": 1000 * max(gaps),
        "long prompts' median first token, ms": 1000 * median(waits),
        "streams' tokens a second": tokens / seconds,
        "long prompts' tokens a second": sum(it.prompt_tokens for it in traffic.prompts) / seconds,
    }
