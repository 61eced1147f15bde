"""As a conversation grows its prompt keeps its start, wherever the model's format allows it."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.formats.named import NAMED_FORMATS
from tests.router.formats.conversations import (
    BELL,
    assistant,
    for_rendering,
    named,
    render,
    result,
    ring,
    system,
    user,
)

# Each round is a call or an answer, and then perhaps a system turn after the result or the user's.
ROUNDS = st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def formats(reference_data):
    sources = json.loads((reference_data / "chat-templates.json").read_bytes())
    published = {source: name for name, source in sources.items()}
    every = {name: for_rendering(source) for source, name in published.items()}
    every |= {name: named(name) for name in NAMED_FORMATS}
    return {name: each for name, each in every.items() if each.with_tools.abilities.history}


def grown(rounds, *, reminders):
    """The conversation at each of its requests."""
    messages = [system("w0."), user("w1.")]
    for number, (calls, reminds) in enumerate(rounds, start=1):
        said, heard = f"w{number}0.", f"w{number}1."
        if calls:
            messages += assistant("", ring(said, f"call{number}")), result(heard, f"call{number}")
        else:
            messages += assistant(said), user(heard)
        messages += [system(f"w{number}2.")] * (reminds and reminders)
        yield tuple(messages)


def keeps_its_start(chat_format, conversations):
    """Through the last word that was sent. What opens the answer may be written otherwise later."""
    earlier = ""
    for messages in conversations:
        prompt = render(chat_format, *messages, tools=[BELL])
        yield prompt.startswith(earlier)
        earlier = prompt[: list(re.finditer(r"w\d+\.", prompt))[-1].end()]


@settings(max_examples=15)
@given(rounds=ROUNDS)
def test_system_turns_cost_no_prefix(formats, rounds):
    stable = 0
    for name, chat_format in formats.items():
        if all(keeps_its_start(chat_format, grown(rounds, reminders=False))):
            assert all(keeps_its_start(chat_format, grown(rounds, reminders=True))), name
            stable += 1
    assert stable > 0.8 * len(formats)


@settings(max_examples=15)
@given(rounds=ROUNDS)
def test_every_later_turn_stays_in_its_order(formats, rounds):
    *_, messages = grown(rounds, reminders=True)
    for name, chat_format in formats.items():
        prompt = render(chat_format, *messages, tools=[BELL])
        numbers = [int(number) for number in re.findall(r"w(\d\d)\.", prompt)]
        assert len(numbers) == len(messages) - 2, name
        assert numbers == sorted(numbers), name
