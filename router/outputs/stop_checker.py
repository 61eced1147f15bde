"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Iterable


class StopChecker:
    """Passes text on, holding back only a tail that could still grow into a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(stop for stop in stops if stop)
        self._held = ""
        self.hit: str | None = None  # The stop string that was found.

    def feed(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        # The stop that ends first wins, so that the result does not depend on the pieces.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.hit, self._held = text[start:end], ""
            return text[:start]
        safe = min(_near_miss(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _near_miss(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts; its end if there is none."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
