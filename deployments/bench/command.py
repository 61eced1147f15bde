"""`tokenyard bench`. Its heavy imports wait until it runs, so that `--help` is quick."""

from typing import Annotated

import typer
from typer import Argument, Option

from cluster.errors import TokenyardError
from deployments.bench.workload import Workload

_DEFAULT = Workload()


def bench(
    urls: Annotated[list[str], Argument(metavar="URL...", help="Ratios are to the first.")],
    concurrency: Annotated[
        list[int],
        Option("--concurrency", "-c", min=1, max=4096, help="Streams at once. Repeat for more."),
    ] = list(_DEFAULT.levels),  # noqa: B006
    requests: Annotated[
        int | None,
        Option(min=1, max=100_000, help="A round.", show_default="2 a stream, at least 4"),
    ] = None,
    rounds: Annotated[int, Option(min=1, max=100)] = _DEFAULT.rounds,
    prompt_words: Annotated[int, Option(min=1, max=1_000_000)] = _DEFAULT.prompt_words,
    output_tokens: Annotated[int, Option(min=2)] = _DEFAULT.output_tokens,
    temperature: Annotated[float, Option(min=0, max=2, help="0 is greedy.")] = _DEFAULT.temperature,
    seed: Annotated[int, Option(help="For prompts. A new one avoids warm caches.")] = _DEFAULT.seed,
    model: Annotated[str | None, Option(show_default="the first listed")] = None,
    api_key: Annotated[str | None, Option(envvar="TOKENYARD_API_KEY", help="For each URL.")] = None,
    timeout: Annotated[float, Option(min=0.1, help="Seconds a stream may be silent.")] = 120,
    json: Annotated[bool, Option("--json", help="Print JSON in place of a table.")] = False,
) -> None:
    """Measure the speed of OpenAI-compatible servers, side by side."""
    import asyncio

    from rich.console import Console

    from deployments.bench import report
    from deployments.bench.measure import measure

    def progress(line: str) -> None:
        if Console(stderr=True).is_terminal:
            typer.echo(line, err=True)

    try:
        levels = tuple(dict.fromkeys(concurrency))
        load = Workload(levels, requests, rounds, prompt_words, output_tokens, temperature, seed)
        results = asyncio.run(
            measure(urls, load, model=model, api_key=api_key, patience=timeout, progress=progress)
        )
    except TokenyardError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from error
    if json:
        typer.echo(report.as_json(load, results))
    else:
        Console().print(report.as_table(results))
    if failures := report.failure_lines(results):
        typer.echo("\n".join(failures), err=True)
        raise typer.Exit(1)
