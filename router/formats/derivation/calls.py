"""Finds the framing round a template's calls, by comparing the first of two with the second."""

import re
from dataclasses import dataclass, replace
from typing import Any

from router.formats.derivation.atoms import common_end, common_start, leading_space, without_start
from router.formats.derivation.bodies import Found, find_body
from router.formats.derivation.samples import IDS, NAMES, STRINGS, Samples, Turn, UnknownSyntaxError
from router.formats.parser.dialect import ID, NUMBER, Body, Form, NamedJson, NestedTags, TaggedCall

# A digit with the character on each side of it.
_DIGIT = re.compile(r"([^\w.])([0-9])(?=([^\w.]))")


@dataclass(frozen=True, slots=True)
class CallSample:
    """A turn of two calls, cut at their bodies."""

    body: Body
    before: str
    between: str | None  # None if the template takes one call a turn.
    after: Turn
    after_recipient: str
    without_arguments: str  # What follows the name of a call that has none.


def shown(turn: Turn, word: str) -> str:
    """Some templates write calls or reasoning only once a result follows."""
    return turn.last if word in turn.last else turn.followed


class CallReader:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._turn = samples.turn(*samples.calls(STRINGS, STRINGS))
        self._text = shown(self._turn, NAMES[0])
        self._counters = _counters(self._text)
        self._written: dict[str, str] = {}

    def cut(self) -> CallSample:
        first = self._find(self._text, 0)
        before, after_recipient = self._lead(self._text, first, NAMES[0])
        rests = [
            text[self._find(text, 0).stop :] if NAMES[0] in text else ""
            for text in (self._text, self._turn.followed)
        ]
        between = None
        if self._samples.abilities.parallel_calls:
            between = self._lead(rests[0], self._find(rests[0], 1), NAMES[1])[0]
            rests = [rest and rest[self._find(rest, 1).stop :] for rest in rests]
        body = first.body
        if isinstance(body, NamedJson):
            body = NamedJson((self._general(body.between[0]),))
        elif isinstance(body, TaggedCall | NestedTags):
            body = replace(body, name_close=self._general(body.name_close))
        after = Turn(*map(self._general, rests))
        empty = self._general(self._after_name({}))
        return CallSample(body, before, between, after, after_recipient, empty)

    def before_call(self, text: str) -> str:
        """What a turn has ahead of its first call's body, and of its recipient."""
        return self._lead(text, self._find(text, 0), NAMES[0])[0]

    def _find(self, text: str, number: int) -> Found:
        # Only the first call's syntax is kept, and so its samples serve the second too.
        if number:
            text = _DIGIT.sub(self._as_first, text)
        return find_body(text, NAMES[number], self._after_name)

    def _as_first(self, digit: re.Match[str]) -> str:
        is_counter = (digit[1], digit[3]) in self._counters
        return digit[1] + str(int(digit[2]) - 1) if is_counter else digit[0]

    def _lead(self, text: str, found: Found, name: str) -> tuple[str, str]:
        before, _, after_recipient = text[: found.start].partition(name)
        return self._general(before), self._general(after_recipient)

    def _after_name(self, arguments: dict[str, Any]) -> str:
        if (key := repr(arguments)) not in self._written:
            text = shown(self._samples.turn(*self._samples.calls(arguments)), NAMES[0])
            recipients = self._text.partition(next(iter(STRINGS)))[0].count(NAMES[0]) - 1
            self._written[key] = text.split(NAMES[0], recipients + 1)[-1]
        return self._written[key]

    def _general(self, framing: str) -> str:
        """With placeholders for what differs from call to call."""

        def placeholder(digit: re.Match[str]) -> str:
            return digit[1] + NUMBER if (digit[1], digit[3]) in self._counters else digit[0]

        return _DIGIT.sub(placeholder, re.sub("|".join(IDS), ID, framing))


def _counters(text: str) -> set[tuple[str, str]]:
    """The characters round each digit that counts the calls."""
    digits: dict[tuple[str, str], str] = {}
    for before, digit, after in _DIGIT.findall(text):
        digits[before, after] = digits.get((before, after), "") + digit
    return {place for place, seen in digits.items() if seen in ("01", "12")}


def form_of(sample: CallSample, before: str, between: str | None, after: str) -> Form:
    """What two calls share is the call's own framing, and the rest is their section's."""
    after = after.rstrip()
    if between is None:
        close, call_open, separator = after, before, ""
    else:
        close = common_start(between, after)
        if isinstance(sample.body, NestedTags):
            close = close.removesuffix(sample.body.prefix).rstrip()
        call_open = common_end(between[len(close) :], before)
        separator = between[len(close) :].removesuffix(call_open)
    form = Form(
        sample.body,
        call_open,
        close,
        section_open=before.removesuffix(common_end(before, call_open) if between else before),
        separator=separator,
        section_close=without_start(after, close),
        after_recipient=sample.after_recipient,
    )
    if not form.section_open.strip():
        form = replace(form, section_open="", open=before if between is None else call_open)
    return _with_end(form, sample.without_arguments)


def _with_end(form: Form, without_arguments: str) -> Form:
    """The first line of what closes a call in tags is the end of its arguments."""
    body = form.body
    if not isinstance(body, TaggedCall | NestedTags):
        return form
    layout = leading_space(form.close)
    end = layout + form.close.lstrip().partition("\n")[0]
    if end.strip() in ("", form.open):
        raise UnknownSyntaxError("has no tag that closes a call")
    body = replace(body, end=end.removeprefix(body.gap))
    if isinstance(body, TaggedCall):
        empty = leading_space(without_arguments.removeprefix(body.name_close))
        body = replace(body, empty=empty.removesuffix(layout))
    return replace(form, body=body, close=form.close.removeprefix(end))
