"""The router's time and memory at the usual sizes, and with each of them ten times as large.

python -m tests.drills.growth [REPEATS]

The router's whole application runs in this process, on the scripted engine with one token a
message, and is called with no socket or client. Each answer is prose and then a call.
"""

import asyncio
import gc
import json
import random
import statistics
import sys
import time
import tracemalloc
from dataclasses import dataclass, replace

import psutil

from cluster.config.schema import Config
from deployments.bench.texts import words
from router.api.app import build_app
from router.service import Service
from tests.models import small_folder
from tests.scripted import LocalPool, ScriptedEngine, anyone

CHANCE = random.Random(0)


@dataclass(frozen=True)
class Sizes:
    prompt: int = 1000  # Words, in turns of 100.
    output: int = 200  # Words.
    tools: int = 8
    streams: int = 8


def tool(number):
    text = {"type": "string", "description": words(CHANCE, 8)}
    # A new schema each time, so that no cache of grammars can help.
    properties = {"text": text, f"page_{CHANCE.randrange(10**9)}": {"type": "integer"}}
    parameters = {"type": "object", "properties": properties, "required": ["text"]}
    function = {"name": f"tool_{number}", "parameters": parameters, "strict": True}
    return {"type": "function", "function": function}


def body(sizes):
    roles = ["assistant", "user"] * (sizes.prompt // 200)
    messages = [{"role": role, "content": words(CHANCE, 100)} for role in roles]
    tools = [tool(number) for number in range(sizes.tools)]
    return json.dumps({"messages": messages, "tools": tools, "stream": True}).encode()


def answer(sizes):
    call = {"name": "tool_0", "arguments": {"text": words(CHANCE, sizes.output // 2)}}
    return f"{words(CHANCE, sizes.output // 2)}<tool_call>{json.dumps(call)}</tool_call><|im_end|>"


async def post(app, data):
    inbox, called = asyncio.Queue(), False
    inbox.put_nowait({"type": "http.request", "body": data})

    async def send(message):
        nonlocal called
        assert message.get("status", 200) == 200
        called |= b'"finish_reason":"tool_calls"' in message.get("body", b"")

    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions"}
    await app(scope | {"headers": [], "query_string": b""}, inbox.get, send)
    assert called


async def start():
    engine = ScriptedEngine(context_length=65536)

    def connect(model, _):
        pool = LocalPool(weights_id=model.weights_id, slots=10 * Sizes.streams)
        pools.append(pool)
        return pool

    pools, service = [], Service("router", connect)
    model = {"name": "chat", "source": str(small_folder()), "tool_parser": "hermes"}
    service.configure(Config.model_validate({"models": [model]}))
    tokenizer = (await service.models.open(anyone(), "chat")).model.tokenizer
    engine.card = replace(engine.card, vocabulary=tokenizer.fingerprint)
    pools[0].add("replica", engine)
    app = build_app(service, None)

    def prepare(sizes):
        ids = tokenizer.encode_rendered(answer(sizes))
        engine.script = lambda _: ids
        engine.requests.clear()
        gc.collect()
        return [post(app, body(sizes)) for _ in range(sizes.streams)]

    return prepare


async def cost(prepare, sizes, repeats):
    """CPU seconds, the peak of Python's heap, and how much the whole process grew."""
    seconds, resident = [], psutil.Process().memory_info().rss
    for _ in range(repeats):
        posts, began = prepare(sizes), time.process_time()
        await asyncio.gather(*posts)
        seconds.append(time.process_time() - began)
    grown = psutil.Process().memory_info().rss - resident
    posts = prepare(sizes)
    tracemalloc.start()  # In a pass of its own, as it is slow.
    await asyncio.gather(*posts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return statistics.median(seconds), peak, grown


async def main(repeats):
    prepare, usual = await start(), Sizes()
    await asyncio.gather(*prepare(usual))
    print(f"{usual}\n\n| Ten times the | CPU, ms | Ratio | Heap, MiB | Ratio | Process grew, MiB |")
    print("| --- " * 6 + "|")
    cases = {"(usual)": usual} | {k: replace(usual, **{k: 10 * v}) for k, v in vars(usual).items()}
    first = None
    for name, sizes in cases.items():
        seconds, peak, grown = measured = await cost(prepare, sizes, repeats)
        first = first or measured
        print(
            f"| {name} | {1000 * seconds:.0f} | {seconds / first[0]:.1f} "
            f"| {peak / 2**20:.1f} | {peak / first[1]:.1f} | {grown / 2**20:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 3))
