"""Finding where a stretch of JSON ends, valid or not, so that markers inside it stay text."""

import re

from router.formats.parser.cursor import Cursor, Reading, Write

_NOTABLE_OUTSIDE = re.compile(r"[^ \t\r\n0-9,:.+\-Etruefalsn]")
_NOTABLE_OUTSIDE_PYTHON = re.compile(r"[^ \t\r\n0-9,:.+\-EtruefalsnTFNo]")
_NOTABLE_INSIDE = {quote: re.compile(rf"[{quote}\\\n]") for quote in "\"'"}


class Brackets:
    """Follows text from an opening bracket or quote, until that closes or the text is not JSON."""

    def __init__(self, *, or_python: bool = False) -> None:
        self._quotes = "\"'" if or_python else '"'
        self._outside = _NOTABLE_OUTSIDE_PYTHON if or_python else _NOTABLE_OUTSIDE
        self.closed = False
        self._lost = False
        self._depth = 0
        self._quote = ""  # That of the string which is open.
        self._escaped = False

    def scan(self, text: str, position: int = 0) -> int:
        """Return how far the JSON reaches into `text`."""
        while position < len(text) and not (self.closed or self._lost):
            if self._escaped:
                self._escaped = False
                position += 1
                continue
            notable = _NOTABLE_INSIDE[self._quote] if self._quote else self._outside
            match = notable.search(text, position)
            if not match:
                return len(text)
            if match[0] in self._quotes:
                self._quote = "" if self._quote else match[0]
            elif match[0] == "\\" and self._quote:
                self._escaped = True
            elif match[0] in "{[]}":
                self._depth += 1 if match[0] in "{[" else -1
            else:
                self._lost = True
                return match.start()
            position = match.end()
            self.closed = self._depth <= 0 and not self._quote
        return position

    def copy(self, cursor: Cursor, write: Write) -> Reading[None]:
        while True:
            start = cursor.position
            cursor.position = self.scan(cursor.text, start)
            if start < cursor.position:
                write(cursor.text[start : cursor.position])
            if self.closed or self._lost or cursor.ended:
                return
            yield
