"""Chooses a template's dialect: a plugin's, the derived one, or one that its instructions teach."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from router.formats.derivation.atoms import same
from router.formats.derivation.calls import CallReader
from router.formats.derivation.layout import DERIVED, Layout
from router.formats.derivation.proof import Example, examples
from router.formats.derivation.samples import TYPED, Samples, UnknownSyntaxError
from router.formats.parser import (
    Dialect,
    Form,
    JsonCall,
    NamedJson,
    dialect_named,
    write_calls,
)
from router.formats.parser.dialect import MARKER
from router.formats.parser.registry import dialects, identify, plugins
from router.formats.turns import Abilities
from router.types.conversation import Conversation

_JSON_LIST = re.compile(rf"{MARKER.pattern} followed by a JSON (?:list|array)")


@dataclass(frozen=True, slots=True)
class DialectChoice:
    dialect: Dialect
    reason: str
    problem: str = ""  # Why calls cannot be read, with the remedy. Then tools are refused.
    proof: tuple[tuple[str, bool], ...] = ()  # Each turn that was parsed back, and if it held.


def choose_dialect(
    source: str,
    write: Callable[[Conversation], str],
    abilities: Abilities,
    configured: Dialect | None = None,
) -> DialectChoice:
    samples = Samples(write, abilities)
    turns = list(examples(samples))
    if named := (configured, "tool_parser names it") if configured else identify(source, plugins()):
        dialect, reason = _with_turns(named[0], samples, turns), named[1]
        proof = _proof(dialect, turns)
        if unread := _first_unread(proof):
            reason += f", though it does not read {unread} as the template writes that"
        return DialectChoice(dialect, reason, proof=proof)
    try:
        dialect, reason = _derived(samples, source, turns)
        proof = _proof(dialect, turns)
        if unread := _first_unread(proof):
            raise UnknownSyntaxError(f"writes {unread} in a way that does not parse back")
    except UnknownSyntaxError as error:
        dialect = _with_turns(Dialect("none", (), ()), samples, turns)
        guess = f", perhaps {found[0].name}" if (found := identify(source)) else ""
        problem = (
            f"The chat template {error}. Set tool_parser to the model's dialect{guess}, "
            "or chat_format to a corrected template."
        )
        return DialectChoice(dialect, "the proof failed", problem, _proof(dialect, turns))
    return DialectChoice(dialect, reason, proof=proof)


def _with_turns(named: Dialect, samples: Samples, turns: Sequence[Example]) -> Dialect:
    """With the template's own reasoning and answers, if it does not read those as it is."""
    answers = [turn for turn in turns if not turn.expected.calls]
    if all(turn.holds_in(named) for turn in answers):
        return named
    adapted = _named_in(Layout(samples, None).dialect(), named, named.forms)
    return adapted if all(turn.holds_in(adapted) for turn in answers) else named


def _first_unread(proof: Sequence[tuple[str, bool]]) -> str:
    return next((subject for subject, held in proof if not held), "")


def _proof(dialect: Dialect, turns: Sequence[Example]) -> tuple[tuple[str, bool], ...]:
    return tuple((turn.subject, turn.holds_in(dialect)) for turn in turns)


def _derived(samples: Samples, source: str, turns: Sequence[Example]) -> tuple[Dialect, str]:
    if not samples.abilities.calls:
        taught, reason = _taught(samples, source)
        return _named_in(Layout(samples, None).dialect(), taught, taught.forms), reason
    derived = Layout(samples, CallReader(samples)).dialect()
    if samples.abilities.ids == "numbered":
        derived = replace(derived, id_format="functions.{name}:{number}")
    reason = "derived from the template's own calls"
    for named in dialects():
        if forms := _known_forms(derived, named, samples, turns):
            return _named_in(derived, named, forms), reason
    # The instructions may ask for another syntax than the history has, with no marker of its own.
    found = identify(samples.instructions())
    if found and not (found[0].headers.answer or any(form.marked for form in found[0].forms)):
        return _named_in(derived, found[0], (*derived.forms, *found[0].forms)), reason
    return derived, reason


def _taught(samples: Samples, source: str) -> tuple[Dialect, str]:
    """The dialect of a template that writes no calls."""
    if not samples.abilities.tools:
        # GLM-4 is known by its opening tokens, which templates that have no tools share.
        found = identify(source, (named for named in dialects() if named.name != "glm4"))
        return found or (dialect_named("hermes"), "the template has no tools of its own")
    if asked := _JSON_LIST.search(samples.instructions()):
        form = Form(JsonCall(), section_open=f"{asked[1]}[", separator=", ", section_close="]")
        return Dialect(DERIVED, (form,), ()), f"the template asks for {asked[0]}"
    if found := identify(source):
        return found
    raise UnknownSyntaxError("lists tools, but does not show how they are called")


def _known_forms(
    derived: Dialect, named: Dialect, samples: Samples, turns: Sequence[Example]
) -> tuple[Form, ...]:
    """If a named dialect reads the template's calls, its forms, with the template's spelling."""
    own, calls = derived.forms[0], samples.calls(TYPED | {"zqnull": None}, {})
    for twin in named.forms:
        if not (type(twin.body) is type(own.body) and same(twin.opening, own.opening)):
            continue
        if not all(turn.holds_in(_named_in(derived, named, (twin,))) for turn in turns):
            continue
        if isinstance(own.body, NamedJson) and isinstance(twin.body, NamedJson):
            ways = dict.fromkeys(own.body.between + twin.body.between)
            own = replace(own, body=NamedJson(tuple(ways)))
        if write_calls(derived, calls) == write_calls(named, calls, twin):
            own = twin
        # A model orders the fields of a message's header as it likes.
        return tuple(
            own if form is twin else replace(form, forced=form.leading and form.marked)
            for form in named.forms
        )
    return ()


def _named_in(derived: Dialect, named: Dialect, forms: tuple[Form, ...]) -> Dialect:
    """A named dialect, in the turns of this template."""
    ends = tuple(dict.fromkeys(filter(None, derived.ends_of_turn + named.ends_of_turn)))
    if named.headers.answer:
        one_call = derived.one_call if derived.forms else named.one_call
        return replace(named, forms=forms, ends_of_turn=ends, one_call=one_call)
    thinking = {tags.open: tags for tags in derived.thinking + named.thinking}
    return replace(
        named,
        forms=forms,
        ends_of_turn=ends,
        thinking=tuple(thinking.values()),
        headers=derived.headers,
        one_call=derived.one_call or named.one_call,
    )
