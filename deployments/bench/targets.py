"""The servers that a command line names, each with its model and its API key."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cluster.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    url: str  # Ends in /v1.
    model: str | None = None  # The first that the server lists, if None.
    api_key: str | None = field(default=None, repr=False)


def parse_targets(
    urls: Sequence[str],
    models: Sequence[str] = (),
    api_key: str | None = None,
    api_key_for: Sequence[str] = (),
) -> list[Target]:
    """Each of `urls` is `[NAME=]URL`."""
    if len(models) not in (0, 1, len(urls)):
        raise ConfigError(f"Give --model once, or once for each of the {len(urls)} URLs.")
    if api_key_for and not api_key:
        raise ConfigError("--api-key-for needs a key: give --api-key or set TOKENYARD_API_KEY.")
    targets = [_parse(url) for url in urls]
    trusted = _trusted_urls(targets, api_key_for)
    return [
        replace(
            target,
            model=models[position % len(models)] if models else None,
            api_key=api_key if target.url in trusted else None,
        )
        for position, target in enumerate(targets)
    ]


def _parse(text: str) -> Target:
    if not (parts := re.fullmatch(r"(?:(.+?)=)??(https?://(.+?))(?:/v1)?/*", text)):
        raise ConfigError(f"{text} is not a URL. Start it with http:// or https://.")
    return Target(parts[1] or parts[3], f"{parts[2]}/v1")


def _trusted_urls(targets: Sequence[Target], chosen: Sequence[str]) -> set[str]:
    """A key belongs to one server, and nothing but the user's word says which of several."""
    urls = {target.url for target in targets}
    if not chosen:
        return urls if len(urls) == 1 else set()
    trusted: set[str] = set()
    for choice in chosen:
        url = _parse(choice).url if "://" in choice else None
        if not (found := {it.url for it in targets if choice == it.name or url == it.url}):
            names = ", ".join(target.name for target in targets)
            raise ConfigError(f"--api-key-for {choice} names no server. Choose from: {names}.")
        trusted |= found
    return trusted
