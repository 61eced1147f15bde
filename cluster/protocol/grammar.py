"""What a router tells an engine in a grammar's own text, as comments."""

# The last line of a grammar that the client did not ask for. If its matcher runs into one of
# llguidance's limits, the sequence goes on unconstrained and does not fail.
BEST_EFFORT = "// best effort\n"


def is_best_effort(grammar: str | None) -> bool:
    return grammar is not None and grammar.endswith(f"\n{BEST_EFFORT}")
