"""Writing calls in a dialect, as its model would."""

import json
import re
from collections.abc import Sequence
from typing import Any

from router.formats.parser.dialect import (
    ID,
    JSON,
    NUMBER,
    TYPE,
    Dialect,
    Form,
    JsonCall,
    LiteralCall,
    NamedJson,
    NestedTags,
    Notation,
    TaggedCall,
)
from router.formats.parser.schema import type_of
from router.types.conversation import ToolCall

_ID_NUMBER = re.compile(r"(?<=:)[0-9]{1,6}$")
_MARKUP = re.compile("[<&\n]")


def write_calls(dialect: Dialect, calls: Sequence[ToolCall], form: Form | None = None) -> str:
    """In the dialect's first form, unless another is given."""
    form = form or dialect.forms[0]
    onward = "".join(dialect.headers.next[:1]) if form.leading else ""
    written = (_call(form, call, position) for position, call in enumerate(calls))
    return form.section_open + (onward + form.separator).join(written) + form.section_close


def _call(form: Form, call: ToolCall, position: int) -> str:
    number = found[0] if (found := _ID_NUMBER.search(call.id)) else str(position)

    def filled(framing: str) -> str:
        return framing.replace(NUMBER, number).replace(ID, call.id)

    match body := form.body:
        case JsonCall():
            text = _json_call(body, call)
        case NamedJson():
            call_id = call.id if re.fullmatch(body.id_pattern, call.id) else number
            named = call.name + (body.id_open + call_id if body.id_required else "")
            text = named + filled(body.between[0]) + call.arguments
        case TaggedCall():
            tags = (_tagged(body, *member) for member in json.loads(call.arguments).items())
            inside = "".join(tags) or body.empty
            text = call.name + filled(body.name_close) + inside + body.gap + body.end
        case NestedTags():
            inside = _elements(body, json.loads(call.arguments)) or body.gap
            text = call.name + filled(body.name_close) + inside + body.end
        case LiteralCall():
            members = (
                key + body.assign + _literal(body.notation, value)
                for key, value in json.loads(call.arguments).items()
            )
            text = call.name + body.open + f",{body.notation.space}".join(members) + body.close
    recipient = form.after_recipient and call.name + filled(form.after_recipient)
    return filled(form.open) + recipient + text + filled(form.close)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json_call(body: JsonCall, call: ToolCall) -> str:
    members = [(call.name, call.arguments)]
    if body.name_key:
        members = [(body.name_key, _json(call.name)), (body.arguments_key, call.arguments)]
    if body.id_key:
        members.insert(0 if body.id_first else 2, (body.id_key, _json(call.id)))
    written = (f"{_json(key)}:{body.space}{value}" for key, value in members)
    return "{" + f",{body.space}".join(written) + "}"


def write_value(body: TaggedCall, value: Any) -> str:
    if isinstance(value, str):
        return value.join(body.quotes) if _MARKUP.search(value) else value
    return repr(value) if type_of(value) in body.python_types else _json(value)


def _tagged(body: TaggedCall, key: str, value: Any) -> str:
    kind = type_of(value)
    if kind == "string":
        opener = body.value_open
    else:
        opener = (body.json_open or body.value_open).replace(TYPE, kind)
    padded = body.padding + write_value(body, value) + body.padding
    return body.gap + body.key_open + key + opener + padded + body.value_close


def _elements(body: NestedTags, value: Any) -> str:
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else _json(value)
    members = value.items() if isinstance(value, dict) else [(body.item, item) for item in value]
    tag = body.prefix + "<"
    written = [f"{body.gap}{tag}{key}>{_elements(body, v)}{tag}/{key}>" for key, v in members]
    return "".join(written) + (body.gap if written else "")


def _literal(notation: Notation, value: Any) -> str:
    comma = f",{notation.space}"
    if isinstance(value, list):
        return "[" + comma.join(_literal(notation, item) for item in value) + "]"
    if isinstance(value, dict):
        spell = str if notation.bare_keys else _json
        members = (f"{spell(k)}:{notation.space}{_literal(notation, v)}" for k, v in value.items())
        return "{" + comma.join(members) + "}"
    if isinstance(value, str) and notation.raw_quote:
        return notation.raw_quote + value + notation.raw_quote
    text = _json(value)
    return dict(zip(JSON.constants, notation.constants, strict=True)).get(text, text)
