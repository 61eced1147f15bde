"""The readers' side of a readers-writer lock, which the standard library lacks."""

import threading


class SharedLock:
    """Holds a lock for as long as any thread is inside. The writer takes that lock itself."""

    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock
        self._guard = threading.Lock()
        self._readers = 0

    def __enter__(self) -> None:
        with self._guard:
            if not self._readers:
                self._lock.acquire()
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._guard:
            self._readers -= 1
            if not self._readers:
                self._lock.release()
