"""Finding where a stretch of JSON ends, valid or not, so that markers inside it stay text."""

import re

from router.formats.parser.cursor import Cursor, Reading, Write

_NOTABLE_OUTSIDE = re.compile(r"[^ \t\r\n0-9,:.+\-Etruefalsn]")
_NOTABLE_INSIDE = re.compile(r'["\\\n]')


class Brackets:
    """Follows text from an opening bracket or quote, until that closes or the text is not JSON."""

    def __init__(self) -> None:
        self.closed = False
        self._lost = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def scan(self, text: str, position: int = 0) -> int:
        """Return how far the JSON reaches into `text`."""
        while position < len(text) and not (self.closed or self._lost):
            if self._escaped:
                self._escaped = False
                position += 1
                continue
            notable = _NOTABLE_INSIDE if self._in_string else _NOTABLE_OUTSIDE
            match = notable.search(text, position)
            if not match:
                return len(text)
            if match[0] == '"':
                self._in_string = not self._in_string
            elif match[0] == "\\" and self._in_string:
                self._escaped = True
            elif match[0] in "{[]}":
                self._depth += 1 if match[0] in "{[" else -1
            else:
                self._lost = True
                return match.start()
            position = match.end()
            self.closed = self._depth <= 0 and not self._in_string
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
