"""Finds the kind of syntax in which a template writes a call, and how it spells that."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from router.formats.derivation.atoms import (
    common_start,
    leading_space,
    starts_with,
    trailing_space,
    without_end,
    without_start,
)
from router.formats.derivation.samples import IDS, STRINGS, TYPED, UnknownSyntaxError
from router.formats.parser.dialect import (
    JSON,
    PYTHON,
    TYPE,
    Body,
    JsonCall,
    LiteralCall,
    NamedJson,
    NestedTags,
    Notation,
    TaggedCall,
)
from router.formats.parser.schema import type_of

(_KEY, _VALUE), (_LAST_KEY, _LAST_VALUE) = STRINGS.items()
_BRACKETS = {"(": ")", "{": "}"}

# Gives the text after the name, of one call with these arguments.
AfterName = Callable[[dict[str, Any]], str]


@dataclass(frozen=True, slots=True)
class Found:
    """A call's body, and its place in a text. Tagged bodies get their `end` from what follows."""

    body: Body
    start: int
    stop: int


def find_body(text: str, name: str, after_name: AfterName) -> Found:
    """Of the first call in the text, which must have the arguments `STRINGS`."""
    key = text.find(_KEY)
    if not 0 <= key < text.find(_VALUE) < text.find(_LAST_KEY) < text.find(_LAST_VALUE):
        raise UnknownSyntaxError("does not write each of a call's keys before its value")
    objects = _objects_around(text, key)
    if len(objects) > 1 and objects[0][0] == STRINGS:
        value, start, stop = objects[1]
        return Found(_json_call(value, name, text[start:stop]), start, stop)
    start = text.rfind(name, 0, key)
    if start < 0:
        raise UnknownSyntaxError("writes no name before a call's arguments")
    if objects and objects[0][0] == STRINGS:
        between = text[start + len(name) : objects[0][1]]
        if "{" in text[:start] and between.count('"') > 1:
            raise UnknownSyntaxError("writes calls in JSON that is not valid")
        return Found(NamedJson((between,)), start, objects[0][2])
    stop = text.index(_LAST_VALUE) + len(_LAST_VALUE)
    pieces = re.split(f"{_KEY}|{_VALUE}|{_LAST_KEY}", text[start + len(name) : stop], maxsplit=4)
    to_key, to_value, onward = pieces[:3]
    if to_key in _BRACKETS:
        body, closer = _literal_call(to_key, to_value, onward, after_name)
    elif to_value == ">" and onward.endswith("</"):
        body, closer = _nested_tags(to_key, onward.removesuffix("</"), after_name)
    else:
        body, closer = _tagged_call(to_key, to_value, onward, after_name)
    if not starts_with(text[stop:], closer):
        raise UnknownSyntaxError("ends a call's last argument unlike its others")
    return Found(body, start, len(text) - len(without_start(text[stop:], closer)))


def _objects_around(text: str, place: int) -> list[tuple[Any, int, int]]:
    """The JSON objects that hold a place, the innermost first, each with its start and end."""
    found = []
    for brace in reversed(list(re.finditer("{", text[:place]))):
        with suppress(ValueError):
            value, stop = json.JSONDecoder().raw_decode(text, brace.start())
            if stop > place:
                found.append((value, brace.start(), stop))
    return found


def _json_call(members: dict[str, Any], name: str, text: str) -> JsonCall:
    space = " " if '": ' in text else ""
    if members == {name: STRINGS}:
        return JsonCall(name_key="", space=space)
    body = JsonCall("", "", space=space)
    for key, value in members.items():
        if value == name:
            body = replace(body, name_key=key)
        elif value == STRINGS:
            body = replace(body, arguments_key=key)
        elif not body.id_key and re.fullmatch(f"{'|'.join(IDS)}|[0-9]", str(value)):
            body = replace(body, id_key=key, id_first=not body.name_key)
        elif (key, value) != ("type", "function"):
            raise UnknownSyntaxError(f"writes calls with the unknown key {key!r}")
    return body


def _literal_call(
    bracket: str, to_value: str, onward: str, after_name: AfterName
) -> tuple[Body, str]:
    assign, quote = to_value[:1], to_value[1:].strip()
    if not quote:
        raise UnknownSyntaxError("writes the strings of a call without quotes")
    notation = PYTHON
    if quote not in PYTHON.quotes:
        text = after_name({_LAST_KEY: True, _KEY: {"zqinner": [False, None]}})
        true, false, null = (
            word if word in text else usual
            for word, usual in zip(PYTHON.constants, JSON.constants, strict=True)
        )
        notation = Notation(
            raw_quote=quote,
            constants=(true, false, null),
            bare_keys="{zqinner" in text,
            sorted_keys=text.find(_KEY) < text.find(_LAST_KEY),
            space=trailing_space(onward),
        )
    return LiteralCall(notation, bracket, assign, _BRACKETS[bracket]), quote + _BRACKETS[bracket]


def _nested_tags(to_key: str, prefix: str, after_name: AfterName) -> tuple[Body, str]:
    before = to_key.removesuffix(f"{prefix}<")
    item = re.search(r"<(\w+)>zqitem", after_name({_KEY: ["zqitem"]}))
    if not item:
        raise UnknownSyntaxError("names elements after their keys, but writes no list as elements")
    body = NestedTags(before.rstrip(), "", prefix, item[1], trailing_space(before))
    return body, f"{prefix}</{_LAST_KEY}>"


def _tagged_call(
    to_key: str, to_value: str, onward: str, after_name: AfterName
) -> tuple[Body, str]:
    name_close = common_start(to_key, after_name({}))
    key_open = to_key[len(name_close) :].lstrip()
    closer = without_end(onward, key_open)
    if not (key_open and closer.strip()):
        raise UnknownSyntaxError("writes a call's arguments in no known syntax")
    padding, gap = leading_space(closer), trailing_space(closer)
    body = TaggedCall(
        name_close=to_key.removesuffix(key_open).removesuffix(gap),
        key_open=key_open,
        value_open=to_value.removesuffix(padding),
        value_close=closer.strip(),
        end="",
        padding=padding,
        gap=gap,
    )
    return _with_values(body, after_name(TYPED)), closer.strip()


def _with_values(body: TaggedCall, text: str) -> TaggedCall:
    """Learns how values other than plain strings are written."""
    openers, python_types = set(), []
    for key, value in TYPED.items():
        written = text.partition(key)[2].partition(body.padding + body.value_close)[0]
        if key == "zqtext":
            opening, _, closing = written.removeprefix(body.value_open).partition(value)
            body = replace(body, quotes=(opening.strip(), closing))
        elif not isinstance(value, str):
            kind = type_of(value)
            if repr(value) != json.dumps(value) and written.endswith(repr(value)):
                python_types += [kind, "null"] if kind == "boolean" else [kind]
            opener = re.split(r"[\[{]|[Tt]rue$|-12", written)[0].removesuffix(body.padding)
            openers.add(opener.replace(kind, TYPE))
    if len(openers) > 1:
        raise UnknownSyntaxError("opens the values of a call in several ways")
    json_open = "" if body.value_open in openers else openers.pop()
    return replace(body, json_open=json_open, python_types=tuple(python_types))
