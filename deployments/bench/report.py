"""Results for a person or for a program."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from rich import box
from rich.table import Column, Table
from rich.text import Text

from deployments.bench.figures import Result
from deployments.bench.workload import Workload

_HEADINGS = ("Streams", "tok/s", "Ratio", "First\ntoken", "Between\ntokens", "Failed")


def as_json(workload: Workload, results: Sequence[Result]) -> str:
    document = {"workload": asdict(workload), "results": [asdict(result) for result in results]}
    return json.dumps(document, indent=2)


def as_table(results: Sequence[Result]) -> Table:
    table = Table(
        Column("Server", overflow="fold"),
        *(Column(heading, justify="right", no_wrap=True) for heading in _HEADINGS),
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
        caption="Times in ms: median / p99",
    )
    for result in results:
        cells = ["-"] * 4
        if figures := result.figures:
            first, between = figures.first_token_ms, figures.between_tokens_ms
            cells = [
                f"{figures.tokens_per_second:,.1f}",
                "-" if result.ratio is None else f"{result.ratio:.2f}",
                f"{first.median:.0f} / {first.p99:.0f}",
                f"{between.median:.1f} / {between.p99:.1f}",
            ]
        server = Text(result.url.partition("://")[2].removesuffix("/v1"))
        failed = f"{sum(result.failures.values())}/{result.requests}"
        table.add_row(server, str(result.concurrency), *cells, failed)
    return table


def failure_lines(results: Sequence[Result]) -> list[str]:
    return [
        f"{result.url}, {result.concurrency} at once: {count} failed: {reason}"
        for result in results
        for reason, count in result.failures.items()
    ]
