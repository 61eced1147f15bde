"""The files of the disk tier, which vLLM names and looks up, and we read and write.

vLLM's own are bare blocks that anybody may read. It takes any file of full length for good, and
never removes one to make room. Ours end in a checksum, and the least recently used make room.
"""

import struct
import threading
import time
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cluster.protocol.kv_cache import Fault
from worker.bounded_folder import BoundedFolder

_TRAILER = struct.Struct("<8sI")
_VERSION = b"TYKVvl01"


@dataclass(slots=True)
class Changes:
    """Since they were last taken. Blocks are named by the hashes that name their files."""

    present: dict[bytes, bool] = field(default_factory=dict)
    read: list[bytes] = field(default_factory=list)
    faults: Counter[Fault] = field(default_factory=Counter)


class BlockFiles:
    """Threads and processes may share `root`, and stay within `capacity` bytes together."""

    def __init__(self, root: Path, capacity: int) -> None:
        self._lock = threading.Lock()
        self._known: OrderedDict[Path, None] = OrderedDict()  # The least recently used first.
        self._changes = Changes()
        self._folder = BoundedFolder(root, capacity, self._gone)
        self._folder.open()

    @property
    def used_bytes(self) -> int:
        return self._folder.used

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
                    self._folder.write(path, block, _trailer(path, block))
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

    def _used(self, path: Path, stamp: int) -> None:
        self._folder.touch(path, stamp)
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
