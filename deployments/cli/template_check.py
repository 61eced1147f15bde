"""`tokenyard check` on chat templates alone: what was derived, and whether it parses back."""

import json
from collections.abc import Iterator

from cluster.errors import ConfigError
from deployments.cli.status import print_table
from deployments.cli.target import config_of
from router.formats.parser import Dialect, write_calls
from router.formats.selection import ChatFormat, select_format
from router.models.metadata import Metadata
from router.models.model import Model
from router.types.conversation import ToolCall

_CALL = ToolCall("a1b2c3d4e", "get_weather", '{"city": "Paris", "hourly": true}')
# A template on its own has no tokenizer to name them.
_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def check_templates(target: str, only: str | None) -> bool:
    """Says whether all hold."""
    formats = list(_formats(target, only))
    for name, chat_format in formats:
        _report(name, chat_format)
    return all(
        not each.dialect_problem and all(held for _, held in each.proof) for _, each in formats
    )


def _formats(target: str, only: str | None) -> Iterator[tuple[str, ChatFormat]]:
    if target.lower().endswith(".jinja"):
        yield target, select_format(Metadata("", special_tokens=_SPECIAL_TOKENS), target)
        return
    configs = [model for model in config_of(target).models if only in (None, *model.names)]
    models = [model for model in map(Model.load, configs) if model.format]
    if not models:
        raise ConfigError(f"{only or target} is no model with a chat format in {target}.")
    for model in models:
        yield model.config.name, model.chat_format


def _report(name: str, chat_format: ChatFormat) -> None:
    dialect = chat_format.dialect
    print(f"{name}: format {chat_format.name} ({chat_format.reason})")
    if chat_format.dialect_problem:
        print(f"{name} refuses requests with tools. {chat_format.dialect_problem}")
    else:
        print(f"{name}: tool calls as {dialect.name} ({chat_format.dialect_reason})")
    for part, text in _spellings(dialect, reasons=chat_format.can_reason):
        print(f"  {part:12} {json.dumps(text, ensure_ascii=False)}")
    print()
    if chat_format.proof:
        rows = ((subject, "pass" if held else "FAIL") for subject, held in chat_format.proof)
        print_table(("the template's own turn", "parses back"), rows)


def _spellings(dialect: Dialect, *, reasons: bool) -> Iterator[tuple[str, str]]:
    if reasons:
        yield from (("reasoning", f"{tags.open}...{tags.close}") for tags in dialect.thinking[:1])
    yield "answer", f"{''.join(dialect.headers.answer[:1])}...{dialect.headers.last}"
    for form in [form for form in dialect.forms if form.forced]:
        yield "call", write_calls(dialect, [_CALL], form)
    yield from (("end of turn", end) for end in dialect.ends_of_turn)
