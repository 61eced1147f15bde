"""Where a deployment's own log lines go."""

import logging
from logging.handlers import WatchedFileHandler
from pathlib import Path

from filelock import FileLock

REQUEST_LOG_BYTES = 128 * 1024 * 1024


def log_with_serve() -> None:
    """Send them where Serve sends its own: to this replica's log file."""
    for package in "cluster", "deployments", "router", "worker":
        logging.getLogger(package).parent = logging.getLogger("ray.serve")


class SharedLog(WatchedFileHandler):
    """A file of bare lines that all routers of a node append to. One full file is kept as `.1`."""

    def __init__(self, path: Path, max_bytes: int = REQUEST_LOG_BYTES) -> None:
        super().__init__(path)
        self._path = path
        self._max_bytes = max_bytes

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
            if self.stream and self.stream.tell() > self._max_bytes:
                with FileLock(f"{self._path}.lock"):
                    if self._path.exists() and self._path.stat().st_size > self._max_bytes:
                        self._path.replace(f"{self._path}.1")
        except OSError:  # A full disk must fail no request.
            self.handleError(record)


def keep_request_log(logger: logging.Logger) -> None:
    logger.addHandler(SharedLog(request_log_path()))
    logger.setLevel(logging.INFO)
    logger.propagate = False


def request_log_path() -> Path:
    from deployments import ray_internals  # The command line imports this module before Ray.

    folder = ray_internals.serve_logs_folder()
    folder.mkdir(exist_ok=True)
    return folder / "requests.jsonl"
