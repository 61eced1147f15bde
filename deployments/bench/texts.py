"""The words of the workloads."""

import json
from random import Random
from typing import Any

# Common words, which most tokenizers keep as one token each.
_WORDS = (  # noqa: SIM905
    "river stone light market window garden paper winter music table horse mountain letter city "
    "bread island engine forest silver doctor bridge summer animal school coffee number village "
    "ocean story clock field train house water green small early quiet build carry find keep open"
).split()

# Each tool, with what it does and the name of its text.
_TOOLS = {
    "add_note": ("Add a private note to a ticket.", "note"),
    "send_reply": ("Send a message to the customer who opened a ticket.", "message"),
    "rename_ticket": ("Give a ticket a new title.", "title"),
    "close_ticket": ("Close a ticket, and record why.", "reason"),
}


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _parameters(field: str) -> dict[str, Any]:
    return _object(ticket={"type": "integer"}, **{field: {"type": "string"}})


_CALLS = [
    _object(name={"const": name}, arguments=_parameters(field))
    for name, (_, field) in _TOOLS.items()
]
CALL_FORMAT = {"type": "json_schema", "json_schema": {"name": "call", "schema": {"anyOf": _CALLS}}}


def words(rng: Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


def story(rng: Random, count: int) -> str:
    """It begins with a number, so that a prefix cache cannot help."""
    return f"{rng.randrange(10**9)}. Write a long story with these words: {words(rng, count)}"


def job(rng: Random, count: int) -> tuple[str, str]:
    """A request that holds a text of `count` words, and the call that carries it out."""
    name, ticket, text = rng.choice(list(_TOOLS)), rng.randrange(100, 1000), words(rng, count)
    field = _TOOLS[name][1]
    call = {"name": name, "arguments": {"ticket": ticket, field: text}}
    return f'Ticket {ticket}: call {name} with the {field} "{text}"', json.dumps(call)


def agent_brief(rng: Random, count: int) -> str:
    """Reference text of `count` words, and the tools."""
    tools = "\n".join(
        json.dumps({"name": name, "description": purpose, "parameters": _parameters(field)})
        for name, (purpose, field) in _TOOLS.items()
    )
    return (
        f"You work at a help desk.\n\nHandbook:\n{words(rng, count)}\n\nTools:\n{tools}\n\n"
        "Answer each request with one call on one line, and copy its text exactly."
    )
