"""Put servers under load, in turns."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter

import aiohttp

from cluster.errors import UnavailableError
from deployments.bench.client import Failure, Server, Stream, find_server, stream
from deployments.bench.figures import Result, Round, summarize
from deployments.bench.workload import Workload

_WARM_UP_TOKENS = 8


async def measure(
    urls: Sequence[str],
    workload: Workload,
    *,
    model: str | None = None,
    api_key: str | None = None,
    patience: float = 120,
    progress: Callable[[str], None] = lambda _: None,
) -> list[Result]:
    """One result for each level and URL. A stream fails after `patience` seconds of silence."""
    async with aiohttp.ClientSession(
        # A kept connection may be closed by its server while another has its turn, and a request
        # that lost that race would count as failed.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
        timeout=aiohttp.ClientTimeout(sock_connect=min(patience, 10), sock_read=patience),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        servers = [await find_server(session, url, model) for url in urls]
        for server in servers:
            progress(f"Warming up {server.url}")
            await _warm_up(session, server, workload)
        results = []
        for level in workload.levels:
            measured: list[tuple[Server, list[Round]]] = [(server, []) for server in servers]
            for number in range(1, workload.rounds + 1):
                # The order flips each round, so that a machine's drift favours no server.
                for server, rounds in measured if number % 2 else reversed(measured):
                    progress(f"{level} at once, round {number} of {workload.rounds}: {server.url}")
                    rounds.append(await _round(session, server, workload, level, str(number)))
            results += summarize(level, measured)
        return results


async def _warm_up(session: aiohttp.ClientSession, server: Server, workload: Workload) -> None:
    level = max(workload.levels)
    short = replace(
        workload, requests=level, output_tokens=min(workload.output_tokens, _WARM_UP_TOKENS)
    )
    outcomes = (await _round(session, server, short, level, "warm-up")).outcomes
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    if len(failures) == len(outcomes):
        raise UnavailableError(f"{server.url} completed no request: {failures[0].reason}")


async def _round(
    session: aiohttp.ClientSession, server: Server, workload: Workload, level: int, name: str
) -> Round:
    """`level` clients each send their next request as soon as their last has ended."""
    numbers = iter(range(workload.requests_at(level)))
    outcomes: list[Stream | Failure] = []

    async def client() -> None:
        for number in numbers:
            body = workload.body(f"{level}/{name}/{number}")
            outcomes.append(await stream(session, server, body))

    start = perf_counter()
    await asyncio.gather(*(client() for _ in range(level)))
    return Round(perf_counter() - start, outcomes)
