"""From timed streams to the figures that are reported."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Self

from deployments.bench.client import Failure, Server, Stream


@dataclass(frozen=True, slots=True)
class Round:
    """One server at one level, once."""

    seconds: float
    outcomes: Sequence[Stream | Failure]


@dataclass(frozen=True, slots=True)
class Spread:
    median: float
    p99: float

    @classmethod
    def in_milliseconds(cls, seconds: Sequence[float]) -> Self:
        ordered = sorted(seconds) or [0.0]
        return cls(1000 * median(ordered), 1000 * ordered[math.ceil(0.99 * len(ordered)) - 1])


@dataclass(frozen=True, slots=True)
class Figures:
    tokens_per_second: float  # The median of the rounds.
    rounds: tuple[float, ...]
    first_token_ms: Spread
    # Each stream's mean. A chunk may hold several tokens, so single gaps would not compare.
    between_tokens_ms: Spread
    # The gaps as a reader sees them, where a stall shows that a mean would hide.
    between_chunks_ms: Spread


@dataclass(frozen=True, slots=True)
class Result:
    url: str
    model: str
    concurrency: int
    requests: int
    failures: dict[str, int]  # By reason.
    # None after any failure: a server that drops work would look faster for it.
    figures: Figures | None
    ratio: float | None  # Of tokens a second, to the first server's.


def summarize(level: int, measured: Sequence[tuple[Server, Sequence[Round]]]) -> list[Result]:
    results: list[Result] = []
    for server, rounds in measured:
        outcomes = [outcome for round_ in rounds for outcome in round_.outcomes]
        failures = Counter(it.reason for it in outcomes if isinstance(it, Failure))
        figures = None if failures else _figures(rounds)
        first = results[0].figures if results else figures
        ratio = figures.tokens_per_second / first.tokens_per_second if figures and first else None
        results.append(
            Result(server.url, server.model, level, len(outcomes), dict(failures), figures, ratio)
        )
    return results


def _figures(rounds: Sequence[Round]) -> Figures:
    rates: list[float] = []
    streams: list[Stream] = []
    for round_ in rounds:
        complete = [it for it in round_.outcomes if isinstance(it, Stream)]
        rates.append(sum(it.tokens for it in complete) / round_.seconds)
        streams += complete
    return Figures(
        tokens_per_second=median(rates),
        rounds=tuple(rates),
        first_token_ms=Spread.in_milliseconds([it.arrivals[0] for it in streams]),
        between_tokens_ms=Spread.in_milliseconds(
            [(it.arrivals[-1] - it.arrivals[0]) / (it.tokens - 1) for it in streams]
        ),
        between_chunks_ms=Spread.in_milliseconds(
            [later - earlier for it in streams for earlier, later in pairwise(it.arrivals)]
        ),
    )
