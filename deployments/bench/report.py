"""Results for a person or for a program."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from rich import box
from rich.table import Column, Table
from rich.text import Text

from cluster.errors import ConfigError
from deployments.bench.figures import Result, Run, Spread

_RUN = TypeAdapter(Run)
_HEADINGS = ("Ratio", "First\ntoken", "Gap", "Tokens\nin / out", "Failed")


def as_json(run: Run) -> str:
    return _RUN.dump_json(run, indent=2).decode()


def read_run(path: Path) -> Run:
    try:
        return _RUN.validate_json(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except ValidationError as error:
        raise ConfigError(f"{path} is not a run that bench saved with --save.") from error


def comparisons(runs: Sequence[Run]) -> Iterator[tuple[str, list[Result]]]:
    """The servers that took turns at each level of each workload, under a title."""
    for run in runs:
        for (name, level), results in groupby(run.results, lambda r: (r.workload, r.concurrency)):
            closed = any(load.name == name and not load.rate for load in run.workloads)
            yield name + f", {level} stream{'s' * (level > 1)}" * closed, list(results)


def as_table(title: str, results: Sequence[Result]) -> Table:
    table = Table(
        Column("Server", overflow="fold"),
        Column(results[0].measure.capitalize(), justify="right", max_width=10),
        *(Column(heading, justify="right", no_wrap=True) for heading in _HEADINGS),
        box=box.SIMPLE_HEAD,
        padding=0,
        title=Text(title),
        title_justify="left",
    )
    for result in results:
        cells = ["-"] * 5
        if figures := result.figures:
            cells = [
                number(figures.value),
                "-" if result.ratio is None else f"{result.ratio:.2f}",
                _spread(figures.first_token_ms),
                _spread(figures.between_chunks_ms),
                f"{figures.prompt_tokens} / {figures.output_tokens}",
            ]
        failed = f"{sum(result.failures.values())}/{result.requests}"
        table.add_row(Text(result.server), *cells, failed)
    return table


def _spread(spread: Spread) -> str:
    return f"{spread.median:.0f} / {'-' if spread.p99 is None else round(spread.p99)}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def failure_lines(run: Run) -> list[str]:
    return [
        f"{result.url}, {result.workload}, {result.concurrency} at once: {count} failed: {reason}"
        for result in run.results
        for reason, count in result.failures.items()
    ]
