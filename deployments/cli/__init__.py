"""The `tokenyard` command. Each command imports what it needs when it runs."""

import sys

import typer

from cluster.errors import TokenyardError
from deployments.bench.command import bench
from deployments.cli.check import check
from deployments.cli.offline import parse, plan, render, validate
from deployments.cli.serve import serve
from deployments.cli.status import status

app = typer.Typer(
    help="Serve language models from one endpoint, on CPUs or GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in serve, validate, render, parse, check, status, plan, bench:
    app.command()(command)


def main() -> None:
    try:
        app()
    except TokenyardError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
