"""Entries as files, in a folder that any number of replicas share and keep within one size.

    tokenyard-kv-1/        The number is the version of this format.
      lock, size           `size` has the bytes of all entries, and `lock` guards it.
      FORMAT/PARENT/NAME   A header, and then what llama.cpp wrote.

The header has "TYKV", the version, and a CRC-32 of the file's path from FORMAT on and of its data.
A file's time of modification is that of its last use.
"""

import math
import os
import re
import struct
import tempfile
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from worker.llamacpp.prefix_cache.entry import Data, Entry

VERSION = 1
_HEADER = struct.Struct("<4sII")
_DISK_BLOCK = 4096
_PRUNED_TO = 0.9  # Of the capacity, as pruning has to look at every file.
_LOCK_PATIENCE_S = 30


class DamagedFileError(OSError):
    pass


class Folder:
    """Every method blocks, and may raise `OSError`."""

    def __init__(self, path: Path, capacity: int, kv_format: str) -> None:
        self.root = path / f"tokenyard-kv-{VERSION}"
        self.used = 0  # By all replicas, when this one last looked.
        self._capacity = capacity
        self._format = kv_format
        self._lock = FileLock(self.root / "lock", _LOCK_PATIENCE_S, mode=0o600)

    def open(self) -> None:
        """Make the folder, and prune it if its size has been lowered."""
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        with self._lock:
            self._reserve(0)

    def parents(self) -> list[int]:
        with suppress(FileNotFoundError):
            names = (path.name for path in (self.root / self._format).iterdir())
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
            raise DamagedFileError(f"{path} is damaged, or another user's")
        return data

    def touch(self, entry: Entry) -> bool:
        """False if there is no such file."""
        now = time.time_ns()  # The file system's own clock is too coarse to order blocks.
        try:
            os.utime(self._folder(entry.parent) / entry.name, ns=(now, now))
        except FileNotFoundError:
            return False
        return True

    def write(self, entry: Entry, data: Data) -> None:
        size = _HEADER.size + len(data)
        if _on_disk(size) > self._capacity * _PRUNED_TO or self.touch(entry):
            return
        folder = self._folder(entry.parent)
        self.root.mkdir(0o700, parents=True, exist_ok=True)  # Anyone may delete a cache.
        with self._lock:
            self._reserve(_on_disk(size))
            folder.parent.mkdir(0o700, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            descriptor, name = tempfile.mkstemp(".part", dir=folder)
            with suppress(OSError):  # So that others count it in full. The write tells any error.
                os.ftruncate(descriptor, size)
        partial = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines((self._header(entry, data), data))
            partial.replace(folder / entry.name)
        finally:
            partial.unlink(missing_ok=True)
        self.touch(entry)

    def _folder(self, parent: int) -> Path:
        return self.root / self._format / f"{parent:032x}"

    def _header(self, entry: Entry, data: Data) -> bytes:
        path = f"{self._format}/{entry.parent:032x}/{entry.name}"
        return _HEADER.pack(b"TYKV", VERSION, zlib.crc32(data, zlib.crc32(path.encode())))

    def _reserve(self, size: int) -> None:
        """The count errs only upwards, as when a writer dies, and pruning corrects it."""
        with open(self.root / "size", "a+b", opener=_open_privately) as counter:
            counter.seek(0)
            counted = counter.read()
            used = int(counted) if counted.isdigit() else None
            if used is None or used + size > self._capacity:
                used = self._prune(self._capacity * _PRUNED_TO - size)
            self.used = used + size
            counter.truncate(0)
            counter.write(b"%d" % self.used)

    def _prune(self, target: float) -> int:
        files = []
        for path in self.root.glob("*/*/*"):
            with suppress(FileNotFoundError):
                status = path.lstat()
                files.append((status.st_mtime_ns, _on_disk(status.st_size), path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= size
            with suppress(OSError):  # It has other files.
                path.parent.rmdir()
        return used


def _on_disk(size: int) -> int:
    """Most files have a folder to themselves."""
    return (math.ceil(size / _DISK_BLOCK) + 1) * _DISK_BLOCK


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
