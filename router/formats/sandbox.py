"""Jinja, set up as transformers sets it up, since that is what chat templates are written for."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which no model was trained on.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


# Unlike transformers', it lets a template change its lists, as llama.cpp does and the templates in
# GGUF files expect. So each rendering must get data of its own.
_SANDBOX = SandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _tojson
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)


def compile_template(source: str) -> Template:
    return _SANDBOX.from_string(source)
