"""Entries as files.

    tokenyard-kv-1/        The number is the version of this format.
      lock, size           See `BoundedFolder`.
      FORMAT/PARENT/NAME   A header, and then what llama.cpp wrote.

The header has "TYKV", the version, and a CRC-32 of the file's path from FORMAT on and of its data.
A file's time of modification is that of its last use.
"""

import os
import re
import struct
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from worker.bounded_folder import BoundedFolder
from worker.llamacpp.prefix_cache.entry import Data, Entry

VERSION = 1
_HEADER = struct.Struct("<4sII")


class Folder:
    """Every method blocks, and may raise `OSError`."""

    def __init__(self, path: Path, capacity: int, kv_format: str) -> None:
        self.files = BoundedFolder(path / f"tokenyard-kv-{VERSION}", capacity)
        self._format = kv_format

    def parents(self) -> list[int]:
        with suppress(FileNotFoundError):
            names = (path.name for path in (self.files.root / self._format).iterdir())
            return [int(name, 16) for name in names if re.fullmatch("[0-9a-f]{32}", name)]
        return []

    def children(self, parents: Iterable[int]) -> list[Entry]:
        """Up to the first parent that has none."""
        entries: list[Entry] = []
        with suppress(FileNotFoundError):
            for parent in parents:
                names = (path.name for path in self._folder(parent).iterdir())
                entries += filter(None, (Entry.named(parent, name) for name in names))
        return entries

    def read(self, entry: Entry) -> Data:
        path = self._folder(entry.parent) / entry.name
        with path.open("rb") as file:
            ours = os.fstat(file.fileno()).st_uid == os.geteuid()
            header, data = file.read(_HEADER.size), file.read() if ours else b""
        if not ours or header != self._header(entry, data):
            path.unlink(missing_ok=True)  # So that it is written again.
            raise OSError(f"{path} is damaged, or another user's")
        return data

    def touch(self, entry: Entry) -> bool:
        """False if there is no such file."""
        return self.files.touch(self._folder(entry.parent) / entry.name)

    def write(self, entry: Entry, data: Data) -> None:
        if not self.touch(entry):
            path = self._folder(entry.parent) / entry.name
            self.files.write(path, self._header(entry, data), data)
            self.touch(entry)

    def _folder(self, parent: int) -> Path:
        return self.files.root / self._format / f"{parent:032x}"

    def _header(self, entry: Entry, data: Data) -> bytes:
        path = f"{self._format}/{entry.parent:032x}/{entry.name}"
        return _HEADER.pack(b"TYKV", VERSION, zlib.crc32(data, zlib.crc32(path.encode())))
