"""The grammar of a turn with `tool_choice: auto` and nothing strict: any text, and whole calls."""

from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

from router.formats.parser import Dialect, Form
from router.grammar.calls import CallRules, marker_of, marker_pattern
from router.grammar.lark import (
    ANY_TEXT,
    GAP,
    Grammar,
    Lexeme,
    Piece,
    all_of,
    containing,
    one_of,
    phrase_pattern,
    quoted,
    regex,
    sequence,
)

# A marker between these is a word in a sentence, and opens no call.
_BEFORE_MENTION = regex("[ `'\"(]")
_AFTER_MENTION = regex("[`'\",.)]| [a-z]")


class FreeTurn:
    """`special` has the ids of the tokens that no pattern matches, but that text may hold."""

    def __init__(
        self, grammar: Grammar, dialect: Dialect, calls: CallRules, special: Collection[int]
    ) -> None:
        self._grammar = grammar
        self._dialect = dialect
        self._calls = calls
        self._special = special
        self._marked = [form for form in dialect.forms if form.marked and not form.leading]
        self._signs = [
            *dialect.headers.next,
            *(trigger for form in self._marked for trigger in form.triggers),
        ]
        signs = [containing(*map(marker_pattern, self._signs))] if self._signs else []
        self._text = grammar.lexeme(all_of(ANY_TEXT, but=signs))

    def rule(self, *, reasoning_open: bool) -> str:
        grammar, dialect = self._grammar, self._dialect
        message = grammar.reserve()
        options = [*self._leading_calls(message), self._answer(message)]
        thoughts = []
        for tags in dialect.thinking:
            opening = [regex(GAP), *grammar.framing(tags.open)]
            options += self._reasoning(opening, tags.close, message)
            if reasoning_open:
                thoughts += self._reasoning([], tags.close, message)
        options += [f"{grammar.join(*grammar.spaced(n))} {message}" for n in dialect.headers.next]
        if dialect.headers.last:
            options.append(grammar.join(*grammar.spaced(dialect.headers.last)))
        grammar.define(message, " | ".join(options))
        return grammar.rule(*thoughts) if thoughts else message

    def _reasoning(self, opening: list[Piece], close: str, message: str) -> list[str]:
        """It is free, drafts of calls included, and the turn may end in it."""
        grammar = self._grammar
        text = all_of(ANY_TEXT, but=[containing(quoted(close))])
        token = self._tokens(but=[close])
        closers = [[*way, regex(GAP)] for way in self._spellings(close)]
        ends = [grammar.join(text, *way) for way in closers]
        rest = grammar.rule(grammar.join(text), *(f"{end} {message}" for end in ends))
        options = [grammar.join(*opening, text)]
        options += [grammar.join(*opening, text, *way, message) for way in closers]
        if token:
            start = grammar.join(*opening, text, token)
            options.append(f"{start} ({grammar.join(text, token)})* {rest}")
        return options

    def _leading_calls(self, message: str) -> list[str]:
        grammar = self._grammar
        options = []
        for form in self._dialect.forms:
            if form in self._marked:
                continue
            after = f"{self._calls.more(form)} {message}?"
            if form.marked:
                opening = grammar.join(*grammar.spaced(form.opening))
                options.append(f"{opening} {self._calls.any(form)} {after}")
            else:
                calls = [grammar.join(*head, rest) for head, rest in self._unmarked_calls(form)]
                options.append(f"{grammar.rule(*calls)} {after}")
        return options

    def _unmarked_calls(self, form: Form) -> list[tuple[list[Piece], str]]:
        """Each tool's call, cut where it stops being text that an answer could start with."""
        # Where an empty line is the answer's header, a name after it is text.
        is_header = any(header.isspace() for header in self._dialect.headers.answer)
        lead = [regex(r"(\n\n)?" if is_header else GAP), *self._grammar.spaced(form.opening)]
        return [([*lead, *call.head], call.rest) for call in self._calls.of(form)]

    def _any_head(self, form: Form) -> Lexeme:
        """The text with which a call starts. What all tools share is written once, to save work."""
        heads = [
            list(takewhile(lambda piece: isinstance(piece, Lexeme), head))
            for head, _ in self._unmarked_calls(form)
        ]
        alike = takewhile(lambda pieces: len(set(pieces)) == 1, zip(*heads, strict=False))
        shared = min(len(list(alike)), len(heads[0]) - 1)
        return sequence([*heads[0][:shared], one_of(sequence(head[shared:]) for head in heads)])

    def _answer(self, message: str) -> str:
        grammar, dialect = self._grammar, self._dialect
        token = self._tokens(but=self._signs)
        steps = self._steps(self._text, token)
        end = grammar.rule(*self._ends(self._text, message))
        prose = f"({grammar.rule(*steps)})* {end}" if steps else end
        headers = dialect.headers
        # Here the header's place is also that of a tool's name, and other text has no meaning.
        if headers.required or (headers.next and any(map(str.strip, headers.answer))):
            starts = [grammar.join(*grammar.spaced(header)) for header in headers.answer]
            starts += (
                f"{grammar.join(*grammar.spaced(form.opening))} {self._call(form)}"
                for form in self._marked
            )
            return f"{grammar.rule(*starts)} {prose}"
        heads = [self._any_head(form) for form in dialect.forms if not form.marked]
        thinking = [tags.open for tags in dialect.thinking]
        heads += [regex(GAP + phrase_pattern(tag)) for tag in thinking]
        but = [sequence([one_of(heads), ANY_TEXT])] if heads else []
        first = grammar.lexeme(all_of(self._text, but=but))
        steps = self._steps(first, self._tokens(but=[*self._signs, *thinking]))
        if token:
            steps.append(grammar.join(all_of(first, but=[regex(GAP)]), token))
        options = self._ends(first, message)
        return grammar.rule(*options, *([f"{grammar.rule(*steps)} {prose}"] if steps else []))

    def _call(self, form: Form) -> str:
        """From after its opening."""
        return f"{self._calls.any(form)} {self._calls.more(form)}"

    def _steps(self, text: Lexeme, token: str) -> list[str]:
        """Text, and then something after which text goes on."""
        grammar = self._grammar
        steps = [grammar.join(text, token)] if token else []
        for form in self._marked:
            call = self._call(form)
            for opening in dict.fromkeys(filter(None, (form.opening, form.open))):
                steps += [grammar.join(text, *way, call) for way in self._spellings(opening)]
        in_sentence = all_of(text, sequence([ANY_TEXT, _BEFORE_MENTION]))
        markers = (marker_of(t) for form in self._marked for t in form.triggers)
        for marker in dict.fromkeys(filter(None, markers)):
            after = grammar.join(_AFTER_MENTION)
            steps += [grammar.join(in_sentence, *way, after) for way in self._spellings(marker)]
        return steps

    def _ends(self, text: Lexeme, message: str) -> list[str]:
        """Text that ends the turn, or leads to another message."""
        grammar = self._grammar
        onward = (grammar.spaced(framing.lstrip()) for framing in self._dialect.headers.next)
        ends = [[], *filter(None, [grammar.spaced(self._dialect.headers.last)])]
        return [
            *(grammar.join(text, *end) for end in ends),
            *(grammar.join(text, *way, message) for way in onward),
        ]

    def _spellings(self, framing: str) -> list[list[Piece]]:
        return self._grammar.spellings(framing, self._grammar.spaced)

    def _tokens(self, *, but: Iterable[str]) -> str:
        """Any special token but the first in each of these framings. Empty if there is none."""
        firsts = {self._grammar.first_token(framing) for framing in but}
        return _token_ranges(sorted(set(self._special) - firsts))


def _token_ranges(ids: Sequence[int]) -> str:
    ranges: list[list[int]] = []
    for token in ids:
        if ranges and ranges[-1][1] == token - 1:
            ranges[-1][1] = token
        else:
            ranges.append([token, token])
    return f"<[{','.join(f'{low}-{high}' for low, high in ranges)}]>" if ranges else ""
