"""Tokenyard's speed beside the peer's, against what we aim for on a GPU."""

from dataclasses import dataclass

from deployments.bench.report import number

THROUGHPUT_RATIO = 1.0
FIRST_TOKEN_MARGIN_MS = 3


@dataclass(frozen=True, slots=True)
class Comparison:
    measure: str
    peer: str
    ours: str
    result: str
    aim: str
    met: bool


def compare(peer, ours):
    """Each is a `Run` of `tokenyard bench` with one server, at the same levels."""
    comparisons = []
    for theirs, own in zip(peer.results, ours.results, strict=True):
        level, a, b = own.concurrency, theirs.figures, own.figures
        if (a.prompt_tokens, a.output_tokens) != (b.prompt_tokens, b.output_tokens):
            work = (f"{it.prompt_tokens} / {it.output_tokens}" for it in (a, b))
            measure = f"Tokens in / out, {level} at once"
            comparisons.append(Comparison(measure, *work, "unequal", "equal", met=False))
        comparisons.append(_throughput(level, a, b))
        if level == 1:
            comparisons.append(_first_token(a.first_token_ms.median, b.first_token_ms.median))
    return comparisons


def _throughput(level, peer, ours):
    ratio = round(ours.value / peer.value, 2)
    cells = (
        f"{number(it.value)} ({number(min(it.rounds))} to {number(max(it.rounds))})"
        for it in (peer, ours)
    )
    measure, aim = f"Tokens a second, {level} at once", f"{THROUGHPUT_RATIO:.2f} or more"
    return Comparison(measure, *cells, f"{ratio:.2f}", aim, ratio >= THROUGHPUT_RATIO)


def _first_token(peer, ours):
    later = round(ours - peer, 1)
    return Comparison(
        "Median first token at 1 stream, ms",
        f"{peer:.1f}",
        f"{ours:.1f}",
        f"{later:+.1f}",
        f"+{FIRST_TOKEN_MARGIN_MS} or less",
        later <= FIRST_TOKEN_MARGIN_MS,
    )
