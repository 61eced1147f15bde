"""Finding a dialect by its name, or by its signs in a chat template."""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points

from cluster.errors import ConfigError
from router.formats.parser.builtin import BUILTIN
from router.formats.parser.dialect import Dialect

ENTRY_POINT_GROUP = "tokenyard.dialects"


@cache
def plugins() -> tuple[Dialect, ...]:
    added = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        where = f"The entry point {entry.name} = {entry.value} in {ENTRY_POINT_GROUP}"
        try:
            dialect = entry.load()
        except Exception as error:
            raise ConfigError(
                f"{where} does not load ({error!r}). Repair or uninstall its package."
            ) from error
        if not isinstance(dialect, Dialect):
            raise ConfigError(f"{where} is not a Dialect. Repair or uninstall its package.")
        added.append(dialect)
    return tuple(added)


def dialects() -> tuple[Dialect, ...]:
    """Those of other packages come first, so that one can refine or replace a built-in dialect."""
    replaced = {dialect.name for dialect in plugins()}
    return (*plugins(), *(dialect for dialect in BUILTIN if dialect.name not in replaced))


def dialect_names() -> list[str]:
    """Every name that `dialect_named` takes, aliases included."""
    return sorted({name for dialect in dialects() for name in (dialect.name, *dialect.aliases)})


def dialect_named(name: str) -> Dialect:
    for dialect in dialects():
        if name == dialect.name or name in dialect.aliases:
            return dialect
    raise ConfigError(f"No dialect is named {name!r}. Use one of: {', '.join(dialect_names())}.")


def identify(template: str, among: Iterable[Dialect] | None = None) -> tuple[Dialect, str] | None:
    """The dialect that a chat template teaches, and the reason to think so."""
    for dialect in dialects() if among is None else among:
        for signs in dialect.signs:
            if all(sign in template for sign in signs):
                return dialect, f"the template contains {' and '.join(signs)}"
    return None
