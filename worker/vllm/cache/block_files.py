"""The files of the disk tier, which vLLM names and looks up, and we read and write.

vLLM's own are bare blocks that anybody may read. It takes any file of full length for good, and
never removes one to make room. Ours end in a checksum, and the least recently used make room.
"""

import fcntl
import os
import struct
import tempfile
import threading
import time
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from cluster.protocol.kv_cache import Fault

_TRAILER = struct.Struct("<8sI")
_VERSION = b"TYKVvl01"
_FOLDER_BYTES = 4096  # vLLM gives nearly every file a folder of its own.
_FILL_AFTER_EVICTION = 0.9  # Evicting lists every file, so it makes room for many.


@dataclass(slots=True)
class Changes:
    """Since they were last taken. Blocks are named by the hashes that name their files."""

    present: dict[bytes, bool] = field(default_factory=dict)
    read: list[bytes] = field(default_factory=list)
    faults: Counter[Fault] = field(default_factory=Counter)


class BlockFiles:
    """Threads and processes may share `root`, and stay within `capacity` bytes together."""

    def __init__(self, root: Path, capacity: int) -> None:
        self._root = root
        self._capacity = capacity
        self._lock = threading.Lock()
        self._known: OrderedDict[Path, None] = OrderedDict()  # The least recently used first.
        self._changes = Changes()
        root.mkdir(0o700, parents=True, exist_ok=True)
        if root.stat().st_uid != os.getuid():
            raise PermissionError(f"{root} belongs to another user")
        root.chmod(0o700)
        with self._usage() as usage:
            self.used_bytes = self._evict(capacity)
            _write_number(usage, self.used_bytes)

    def take_changes(self) -> Changes:
        with self._lock:
            changes, self._changes = self._changes, Changes()
        return changes

    def store(
        self, paths: Sequence[str], view: memoryview, offsets: Sequence[int], size: int, *_: object
    ) -> int:
        """In place of vLLM's `batch_store_block`. It returns how many files are new."""
        written = 0
        for path, block, stamp in _blocks(paths, view, offsets, size):
            try:
                if not path.exists():
                    self._write(path, block)
                    written += 1
            except OSError:
                self._fault("write")
                raise
            self._used(path, stamp)
        self._forget_evicted()
        return written

    def load(
        self, paths: Sequence[str], view: memoryview, offsets: Sequence[int], size: int, *_: object
    ) -> None:
        """In place of vLLM's `batch_load_block`."""
        for done, (path, block, stamp) in enumerate(_blocks(paths, view, offsets, size)):
            try:
                _read(path, block)
            except OSError as error:
                self._fault("load" if isinstance(error, FileNotFoundError) else "read")
                self._gone(path)
                # vLLM keeps this many blocks, and computes the rest.
                error.num_succeeded = done  # type: ignore[attr-defined]
                raise
            self._used(path, stamp)
            with self._lock:
                self._changes.read.append(_hash(path))

    def _write(self, path: Path, block: memoryview) -> None:
        descriptor, temporary = self._reserve(path.parent, len(block) + _TRAILER.size)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(block)
                file.write(_trailer(path, block))
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    def _reserve(self, folder: Path, size: int) -> tuple[int, Path]:
        """A file that has its full size at once, so that another writer's count includes it."""
        cost = size + _FOLDER_BYTES
        if cost > self._capacity:
            raise OSError(f"a block of {size} bytes is larger than kv_cache.disk")
        with self._usage() as usage:
            used = _read_number(usage)
            if used is None or used + cost > self._capacity:
                used = self._evict(int(self._capacity * _FILL_AFTER_EVICTION) - cost)
            self.used_bytes = used + cost
            _write_number(usage, self.used_bytes)
            folder.mkdir(0o700, parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(".tmp", dir=folder)
            with suppress(OSError):  # Then so does the write, which cleans up.
                os.ftruncate(descriptor, size)
        return descriptor, Path(name)

    @contextmanager
    def _usage(self) -> Iterator[int]:
        """The file that counts the bytes of all writers, locked."""
        descriptor = os.open(self._root / "usage", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def _evict(self, target: int) -> int:
        """Return the bytes that are left. Files of other models and of dead writers count too."""
        files = []
        for path in self._root.rglob("*"):
            if path.suffix in (".bin", ".tmp"):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime_ns, status.st_size + _FOLDER_BYTES, path))
        used = sum(cost for _, cost, _ in files)
        for _, cost, path in sorted(files):
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= cost
            self._gone(path)
            with suppress(OSError):  # Not empty.
                path.parent.rmdir()
                path.parent.parent.rmdir()
        return used

    def _used(self, path: Path, stamp: int) -> None:
        with suppress(OSError):  # Evicted meanwhile.
            os.utime(path, ns=(stamp, stamp))
        with self._lock:
            self._known[path] = None
            self._known.move_to_end(path)
            self._changes.present[_hash(path)] = True

    def _gone(self, path: Path) -> None:
        with self._lock:
            if path in self._known:
                del self._known[path]
                self._changes.present[_hash(path)] = False

    def _forget_evicted(self) -> None:
        """Other replicas evict too, and also the oldest first."""
        while True:
            with self._lock:
                oldest = next(iter(self._known), None)
            if oldest is None or oldest.exists():
                return
            self._gone(oldest)

    def _fault(self, fault: Fault) -> None:
        with self._lock:
            self._changes.faults[fault] += 1


def _blocks(
    paths: Sequence[str], view: memoryview, offsets: Sequence[int], size: int
) -> Iterator[tuple[Path, memoryview, int]]:
    """Each with a time of use. A later block is of no use without the earlier, so it goes first."""
    flat, now = view.cast("B"), time.time_ns()
    for number, (path, offset) in enumerate(zip(paths, offsets, strict=True)):
        yield Path(path), flat[offset : offset + size], now - 1000 * number


def _read(path: Path, block: memoryview) -> None:
    with path.open("rb") as file:
        whole = file.readinto(block) == len(block)
        trailer = file.read(_TRAILER.size + 1)
    if not whole or trailer != _trailer(path, block):
        path.unlink(missing_ok=True)
        raise OSError(f"{path} was damaged, and is removed")


def _trailer(path: Path, block: memoryview) -> bytes:
    """The checksum covers the format, group and hash in the path, so a moved file fails it."""
    place = "/".join(path.parts[-5:]).encode()
    return _TRAILER.pack(_VERSION, zlib.crc32(block, zlib.crc32(place)))


def _hash(path: Path) -> bytes:
    return bytes.fromhex(path.stem)


def _read_number(descriptor: int) -> int | None:
    text = os.pread(descriptor, 20, 0)
    return int(text) if text.isdigit() else None


def _write_number(descriptor: int, number: int) -> None:
    os.pwrite(descriptor, b"%020d" % number, 0)
