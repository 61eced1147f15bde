"""The router alone: a scripted engine behind real Serve, against the same on Serve's defaults.

python -m tests.drills.router [--rounds N] [--output-tokens N] [--save RUN.json]
"""

import argparse
import asyncio
import random
import secrets
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from cluster.protocol.engine import Finish, TokenBatch
from deployments import environment
from deployments.bench import texts
from deployments.bench.command import publish
from deployments.bench.measure import measure
from deployments.bench.targets import Target
from deployments.bench.workload import Workload
from tests.conftest import SMALL_MODEL
from tests.scripted import ScriptedEngine
from worker.supervision import CoalescePolicy

STREAMS, STEP_S = 64, 0.005
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}


class WithTool(Workload):
    """A tool on offer makes the parser look for a call in all of the answer."""

    def conversation(self, name):
        return [body | {"tools": [TOOL]} for body in super().conversation(name)]


class ClockedEngine(ScriptedEngine):
    """Has a token for each stream every step, and like a real engine waits for no reader."""

    def __init__(self, ids, per_message, **settings):
        super().__init__(**settings)
        self._ids, self._per_message = ids, per_message

    async def generate(self, request):
        began, sent = time.monotonic(), 0
        while sent < request.max_tokens:
            await asyncio.sleep(began + (sent + 1) * STEP_S - time.monotonic())
            ready = max(int((time.monotonic() - began) / STEP_S), sent + 1)
            end = min(ready, sent + self._per_message, request.max_tokens)
            self.steps += 1
            finish = Finish.LENGTH if end == request.max_tokens else None
            yield TokenBatch(self._ids[sent:end], finish=finish)
            sent = end


async def load(spec):
    from cluster.models.files import fetch
    from router.models.loader import read_text_side

    tokenizer, _ = read_text_side(fetch(spec.source, spec.revision, weights=False))
    ids = tuple(tokenizer.encode(texts.words(random.Random(0), 2048)))
    tuned = spec.pool == "tuned"
    # A step so short is a GPU's, so messages are coalesced as a GPU's replica does it.
    coalescing = replace(spec, engine="vllm").coalescing()
    type(spec).coalescing = lambda *_, **__: coalescing if tuned else CoalescePolicy()
    return ClockedEngine(ids, len(ids) if tuned else 1, vocabulary=tokenizer.fingerprint)


def serve(pool):
    """`tokenyard serve` with the engine above. All that keeps Ray on loopback stays."""
    from deployments import runtime
    from deployments.cli import main

    embedded, start = environment.embedded, runtime.start_serve

    def on_defaults(folder):
        switches = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "0", "RAY_SERVE_ENABLE_HA_PROXY": "0"}
        return embedded(folder) | switches

    def start_with_engine(*address, **settings):
        # Not sooner: Ray reads its environment when it is imported.
        from deployments.serve import applications
        from tests.drills import router

        applications.load_engine = router.load
        start(*address, **settings)

    if pool == "defaults":
        environment.embedded = on_defaults
    runtime.start_serve = start_with_engine
    main()


def compare():
    from tests.serving import serving

    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--save", type=Path)
    given = parser.parse_args()
    workload = WithTool(
        "router alone",
        levels=(STREAMS,),
        prompt_words=128,
        output_tokens=given.output_tokens,
        seed=secrets.randbits(32),
    )
    with ExitStack() as stack:
        targets = []
        for name, pool in ("Serve's defaults", "defaults"), ("Tokenyard", "tuned"):
            pools = [{"name": pool, "engine": "llamacpp", "max_sequences": STREAMS}]
            config = {"models": [{"name": "chat", "source": SMALL_MODEL, "pools": pools}]}
            command = sys.executable, "-m", "tests.drills.router", pool
            server = stack.enter_context(serving(config | {"routers": 1}, command=command))
            targets.append(Target(name, f"{server.url}/v1"))
        run = asyncio.run(measure(targets, [workload], given.rounds))
    return publish([run], save=given.save)


if __name__ == "__main__":
    if sys.argv[2:3] == ["serve"]:
        serve(sys.argv.pop(1))
    else:
        sys.exit(not compare())
