"""Finds how a template sets a turn's reasoning, answer and calls apart, and how it ends a turn."""

import re
from dataclasses import replace

from router.formats.derivation.atoms import (
    common_start,
    ends_with,
    final_marker,
    first_marker,
    from_each_marker,
    leading_space,
    same,
    starts_with,
    without_end,
    without_start,
)
from router.formats.derivation.calls import CallReader, CallSample, form_of, shown
from router.formats.derivation.samples import ANSWER, NAMES, STRINGS, THOUGHT, Samples
from router.formats.parser.dialect import MARKER, Dialect, Form, Headers, Thinking

DERIVED = "derived"
# Many models think in these tags under a template that never writes them.
_USUAL = Thinking("<think>", "</think>")


class Layout:
    """With `reader`, it includes the calls."""

    def __init__(self, samples: Samples, reader: CallReader | None) -> None:
        self._samples = samples
        self._reader = reader
        self._answer = samples.turn(content=ANSWER)
        history = self._answer.followed or self._answer.last
        self._before_answer = history.partition(ANSWER)[0]
        self._thinking = self._written_thinking() or self._prompted_thinking() or _USUAL

    def dialect(self) -> Dialect:
        last, end = self._answer_end()
        header = self._without_thinking(self._before_answer)
        prompts = (self._samples.prompt(thinking=thinking) for thinking in (True, False))
        if any(ends_with(prompt, header) for prompt in prompts):
            header = ""
        headers = Headers(answer=(header,) if header else (), required=bool(header))
        thinking = tuple(dict.fromkeys([self._thinking, _USUAL]))
        dialect = Dialect(DERIVED, (), (end,), thinking=thinking, headers=headers)
        if self._reader:
            dialect = self._with_calls(dialect, self._reader.cut(), last)
        # What also stands inside a turn cannot end one.
        if any(end in framing for framing in dialect.framing if end):
            last = self._answer.last.partition(ANSWER)[2].lstrip()
        # Framing is removed wherever it stands, so ordinary text cannot be any.
        last = last if first_marker(last) else ""
        ends = [e for e in dialect.ends_of_turn if not any(e in text for text in dialect.framing)]
        onward = tuple(dict.fromkeys(filter(None, (*dialect.headers.next, last))))
        headers = replace(dialect.headers, next=onward, last=last)
        return replace(dialect, ends_of_turn=tuple(dict.fromkeys(ends)), headers=headers)

    def _written_thinking(self) -> Thinking | None:
        samples = self._samples
        text = shown(samples.turn(content=ANSWER, reasoning=THOUGHT), THOUGHT)
        opening, found, to_answer = text.partition(ANSWER)[0].partition(THOUGHT)
        to_call = ""
        if self._reader:
            text = shown(samples.turn(*samples.calls(STRINGS), reasoning=THOUGHT), THOUGHT)
            if NAMES[0] in text and THOUGHT in text.partition(NAMES[0])[0]:
                opening, found, to_call = self._reader.before_call(text).partition(THOUGHT)
        close = self._thinking_close(opening, to_answer, to_call).strip()
        if not (found and close):
            return None
        if not opening.strip():  # The prompt has it.
            opening = self._prompted_opening(close)
        return Thinking(_trimmed(opening).rstrip(), close) if opening else None

    def _thinking_close(self, opening: str, to_answer: str, to_call: str) -> str:
        """All that ends the reasoning, whatever comes next."""
        if not to_answer.strip():
            return first_marker(to_call)
        header = self._before_answer
        if same(header, to_answer) or same(header, opening + to_answer):  # It has empty reasoning.
            return common_start(to_answer, to_call) or to_answer
        return without_end(to_answer, header)

    def _prompted_opening(self, close: str) -> str:
        header = self._samples.header
        beyond = without_start(self._samples.prompt(), header).strip()
        if beyond and not starts_with(beyond, close):
            return beyond
        # If an answer may come with no closing tag before it, nothing shows that it is one.
        if not starts_with(self._before_answer, close):
            return ""
        return next((end for end in from_each_marker(header) if header.count(end) == 1), "")

    def _prompted_thinking(self) -> Thinking | None:
        """A template that drops reasoning still shows its tags, if it can switch thinking off."""
        closed = MARKER.findall(self._samples.prompt(thinking=False) + self._before_answer)
        opened = MARKER.findall(self._samples.prompt())[-1:]
        for opening in opened if ends_with(self._samples.prompt(), "".join(opened)) else ():
            for close in closed:
                if close != opening and close.replace("/", "") == opening:
                    return Thinking(opening, close)
        return None

    def _without_thinking(self, text: str) -> str:
        """The start of a turn, without its reasoning's tags."""
        rest = without_start(text, self._thinking.open)
        if starts_with(rest, self._thinking.close):
            text = without_start(rest, self._thinking.close)
        return _trimmed(text)

    def _answer_end(self) -> tuple[str, str]:
        """What closes the answer, and what then ends the turn."""
        last, followed = (
            t.partition(ANSWER)[2] for t in (self._answer.last, self._answer.followed)
        )
        if not (last := last.strip()):
            return "", first_marker(followed)
        end = final_marker(last) or last
        return last.removesuffix(end).strip(), end

    def _with_calls(self, dialect: Dialect, sample: CallSample, last: str) -> Dialect:
        before = self._without_thinking(sample.before)
        after, end = self._call_end(sample, dialect.ends_of_turn[0])
        between, onward = sample.between, self._from_text_to_calls(before)
        if between and not (onward or first_marker(before)):
            separator = form_of(sample, before, between, after).separator
            onward = separator.rstrip() if first_marker(separator) else ""
        # Each call is a message of its own, or else all are in one, where text could be.
        is_message = bool(onward and between and onward in between)
        if onward and between and is_message:
            between, after = between.replace(onward, ""), without_end(after, last)
        form = form_of(sample, before, between, after)
        is_marked = bool(first_marker(before)) or before.startswith("<")
        follows_text = onward == "" and re.search(r"\w", before)
        forms: tuple[Form, ...]
        if is_message and onward and not first_marker(onward):
            # An answer may hold such text, so it is framing only where a call follows.
            leading = replace(form, separator=onward, leading=True, marked=False)
            forms, onward = (leading, replace(form, open=onward + form.open)), ""
        elif is_message or not (is_marked or follows_text):
            if not form.section_open:
                form = replace(form, open=leading_space(before) + form.open.lstrip())
            marked = is_marked or dialect.headers.required
            separator = "" if is_message else form.separator
            forms = (replace(form, separator=separator, leading=True, marked=marked),)
        else:
            forms = (replace(form, marked=is_marked),)
        return replace(
            dialect,
            forms=forms,
            ends_of_turn=(*dialect.ends_of_turn, end),
            headers=replace(dialect.headers, next=(onward,) if onward else ()),
            one_call=sample.between is None,
        )

    def _from_text_to_calls(self, before: str) -> str | None:
        """What comes between them, besides the calls' own opening. None if they cannot meet."""
        assert self._reader
        text = shown(self._samples.turn(*self._samples.calls(STRINGS), content=ANSWER), NAMES[0])
        if NAMES[0] not in text or ANSWER not in text.partition(NAMES[0])[0]:
            return self._to_next_message()
        opening, _, onward = self._reader.before_call(text).partition(ANSWER)
        if ends_with(opening, self._thinking.open) and first_marker(before):
            return self._to_next_message()  # The template takes such text for reasoning.
        return without_end(onward, before).strip()

    def _to_next_message(self) -> str | None:
        """What ends the reasoning, if that goes on to the header of another message."""
        close = self._thinking.close
        header = close.removeprefix(first_marker(close))
        return close if first_marker(header) and ends_with(self._samples.prompt(), header) else None

    def _call_end(self, sample: CallSample, usual: str) -> tuple[str, str]:
        """What closes the calls, and what then ends the turn."""
        after = sample.after.last
        if usual and usual in after:
            return after.partition(usual)[0], usual
        final = final_marker(after.rstrip())
        is_closer = final.replace("/", "") in sample.before or final in (sample.between or "")
        if self._answer.last.partition(ANSWER)[2].strip() and not is_closer:
            return after.rstrip().removesuffix(final), final
        return after, first_marker(without_start(sample.after.followed, after))


def _trimmed(opening: str) -> str:
    """Without leading whitespace, but for a space that parts a word from the header before it."""
    return opening if re.match(r" \w", opening) else opening.lstrip()
