"""`tokenyard serve`."""

from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

import typer

from cluster.errors import ConfigError


def _count(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(min=1, help=text, show_default=False)
    return option


def serve(
    target: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|CONFIG.yaml",
            help="A Hub repo, repo:glob for a GGUF in one, a folder, a .gguf file or a config.",
        ),
    ],
    name: Annotated[str | None, typer.Option(help="The model's name in the API.")] = None,
    engine: Annotated[
        Literal["auto", "vllm", "llamacpp"] | None,
        typer.Option(help="auto, the default, takes vLLM where there is a GPU."),
    ] = None,
    replicas: Annotated[int | None, _count("Copies of the model.")] = None,
    threads: Annotated[int | None, _count("CPU threads for each replica.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="GPUs for each replica.")] = None,
    max_sequences: Annotated[int | None, _count("Sequences that a replica runs at once.")] = None,
    context_length: Annotated[int | None, _count("Tokens of prompt plus answer.")] = None,
    chat_format: Annotated[
        str | None, typer.Option(help="A format's name or a .jinja file.")
    ] = None,
    tool_parser: Annotated[str | None, typer.Option(help="A dialect's name.")] = None,
    routers: Annotated[int | None, _count("Router processes.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster to join, in place of an embedded one.")
    ] = None,
    detach: Annotated[
        bool,
        typer.Option("--detach", help="With --address: exit when ready, and leave it serving."),
    ] = False,
) -> None:
    """Serve one model, or the models of a configuration file."""
    from deployments.cli.launch import Launch
    from deployments.cli.target import config_of, is_config_file
    from deployments.serve.logs import showing_requests

    if detach and address is None:
        raise ConfigError("--detach needs --address: an embedded cluster ends with this command.")
    read = partial(
        config_of,
        target,
        routers,
        name=name,
        engine=engine,
        replicas=replicas,
        threads=threads,
        gpus=gpus,
        max_sequences=max_sequences,
        context_length=context_length,
        chat_format=chat_format,
        tool_parser=tool_parser,
    )
    launch = Launch(host, port, address)
    with suppress(KeyboardInterrupt), launch.serving(read(), detach=detach):
        if detach:
            launch.show_example()
            return
        with showing_requests():
            launch.show_example()
            launch.attend(read if is_config_file(target) else None)
