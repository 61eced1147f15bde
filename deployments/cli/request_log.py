"""Shows the routers' request log on the terminal."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from deployments.runtime import sigterm_blocked
from deployments.serve.logs import request_log_path


@contextmanager
def showing_requests() -> Iterator[None]:
    """Copy this node's request log to standard output, whose reader can so hold up no router."""
    path = request_log_path()
    path.touch()
    ends_with_us = [f"--pid={os.getpid()}"] if sys.platform == "linux" else []
    command = ["tail", "-F", f"-c+{path.stat().st_size + 1}", *ends_with_us, str(path)]
    with sigterm_blocked():  # The requests that finish during a drain are logged too.
        tail = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        tail.kill()
        tail.wait()
