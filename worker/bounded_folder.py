"""A private folder of files, which any number of processes share and keep within one size."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

_DISK_BLOCK = 4096
_PRUNED_TO = 0.9  # Of the capacity, as pruning has to look at every file.
_LOCK_PATIENCE_S = 30


class BoundedFolder:
    """Files lie in its subfolders, and the least recently used make room.

    The file `size` counts their bytes, and `lock` guards it. Every method blocks, is for any
    thread, and may raise `OSError`.
    """

    def __init__(
        self, root: Path, capacity: int, on_removal: Callable[[Path], None] = lambda _: None
    ) -> None:
        self.root = root
        self.used = 0  # By all processes, when this one last looked.
        self._capacity = capacity
        self._on_removal = on_removal
        self._lock = FileLock(root / "lock", _LOCK_PATIENCE_S, mode=0o600)

    def open(self) -> None:
        """Make the folder, and prune it if its size has been lowered."""
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        if self.root.stat().st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        self.root.chmod(0o700)
        with self._lock:
            self._reserve(0)

    def touch(self, path: Path, now_ns: int | None = None) -> bool:
        """Note a use. False if there is no such file."""
        now_ns = now_ns or time.time_ns()  # The file system's own clock is too coarse.
        try:
            os.utime(path, ns=(now_ns, now_ns))
        except FileNotFoundError:
            return False
        return True

    def write(self, path: Path, *parts: bytes | bytearray | memoryview) -> None:
        """Readers find all of the file, or none."""
        size = sum(map(len, parts))
        if _on_disk(size) > self._capacity:
            raise OSError(f"a block of {size} bytes is larger than kv_cache.disk")
        self.root.mkdir(0o700, parents=True, exist_ok=True)  # Anyone may delete a cache.
        with self._lock:
            self._reserve(_on_disk(size))
            for folder in reversed(self._folders_above(path)):
                folder.mkdir(0o700, exist_ok=True)
            descriptor, name = tempfile.mkstemp(".part", dir=path.parent)
            with suppress(OSError):  # So that others count it in full. The write tells any error.
                os.ftruncate(descriptor, size)
        partial = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines(parts)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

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
        files = sorted(self._files())
        used = sum(size for _, size, _ in files)
        for _, size, path in files:
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= size
            self._on_removal(path)
            with suppress(OSError):  # It has other files.
                for folder in self._folders_above(path):
                    folder.rmdir()
        return used

    def _files(self) -> Iterable[tuple[int, int, Path]]:
        for folder, _, names in os.walk(self.root):
            for path in (Path(folder, name) for name in names if Path(folder) != self.root):
                with suppress(FileNotFoundError):
                    status = path.lstat()
                    yield status.st_mtime_ns, _on_disk(status.st_size), path

    def _folders_above(self, path: Path) -> list[Path]:
        return list(path.parents[: len(path.relative_to(self.root).parts) - 1])


def _on_disk(size: int) -> int:
    """Most files have a folder to themselves."""
    return (math.ceil(size / _DISK_BLOCK) + 1) * _DISK_BLOCK


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
