"""The server's configuration and the requests that all rows share."""

import asyncio
from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass
from random import Random
from time import perf_counter

import aiohttp

from deployments.bench import texts
from deployments.bench.client import Failure, Server, stream
from tests.models import small_gguf

MODEL = "chat"
TEMPLATE_TOKENS = 50  # About what the chat template and `texts.story` add to a prompt's words.
TURN_WORDS = 16
_DEADLINE_S = 300
# Sampled, as a greedy answer repeats itself, and the figures would then be of speculation.
_SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.0}


def config(context_length, *pools):
    model = {"name": MODEL, "source": str(small_gguf()), "context_length": context_length}
    return {"models": [model | {"pools": [{"engine": "llamacpp"} | pool for pool in pools]}]}


def conversation(name, opening_tokens, output_tokens, turns=1):
    """A request for each turn. The history is written here, so that all servers get the same."""
    rng, bodies = Random(name), []
    messages = [{"role": "user", "content": texts.story(rng, opening_tokens - TEMPLATE_TOKENS)}]
    for _ in range(turns):
        bodies.append(
            {
                "messages": messages,
                "max_tokens": output_tokens,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
                **_SAMPLING,
            }
        )
        messages = [
            *messages,
            {"role": "assistant", "content": texts.words(rng, output_tokens)},
            {"role": "user", "content": texts.words(rng, TURN_WORDS)},
        ]
    return bodies


def prompt(name, tokens, output_tokens):
    return conversation(name, tokens, output_tokens)[0]


@dataclass(frozen=True)
class Answer:
    """Times are those of `perf_counter`, so that answers can be laid beside other events."""

    sent: float
    chunks: list[float]
    prompt_tokens: int
    cached_tokens: int
    tokens: int

    @property
    def first_token_s(self):
        return self.chunks[0] - self.sent


class Client:
    def __init__(self, session, url):
        self._session, self._server = session, Server(url, f"{url}/v1", MODEL)

    async def ask(self, body, on_text=lambda: None):
        """An answer that is not whole ends the drill, as no figure would mean anything."""
        sent = perf_counter()
        got = await stream(self._session, self._server, body, on_text)
        assert not isinstance(got, Failure), got.reason
        chunks = [sent + arrival for arrival in got.arrivals]
        return Answer(sent, chunks, got.prompt_tokens, got.cached_tokens, got.tokens)

    async def ask_all(self, bodies, at_once):
        waiting, answers = deque(bodies), []

        async def ask_next():
            while waiting:
                answers.append(await self.ask(waiting.popleft()))

        await asyncio.gather(*(ask_next() for _ in range(at_once)))
        return answers

    async def begin(self, bodies):
        """A task for each answer, once all of them have had a token."""
        events = [asyncio.Event() for _ in bodies]
        tasks = []
        for body, began in zip(bodies, events, strict=True):
            tasks.append(asyncio.create_task(self.ask(body, began.set)))
            tasks[-1].add_done_callback(lambda _, began=began: began.set())
        for began in events:
            await began.wait()
        return tasks


@asynccontextmanager
async def connect(url):
    # llama-server closes a connection after a stream without saying so.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.timeout(_DEADLINE_S):
        yield Client(session, url)


def send(url, bodies, at_once=1):
    async def run():
        async with connect(url) as client:
            return await client.ask_all(bodies, at_once)

    return asyncio.run(run())


def warm_up(url, at_once=1, tokens=256):
    """A server's first requests pay for what it loads and measures lazily."""
    send(url, [prompt(f"warm-up {number}", tokens, 8) for number in range(at_once)], at_once)
