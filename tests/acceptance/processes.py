"""Child processes that leave nothing running, and so nothing on the GPU."""

import signal
import subprocess
from contextlib import contextmanager, suppress
from uuid import uuid4

import psutil

GRACE_S = 20
LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
_MARK = "TOKENYARD_ACCEPT_PROCESS_"


@contextmanager
def running(command, log, env, **options):
    """Afterwards the process gets Ctrl-C, and whatever is left of it and its children is killed."""
    # Servers start sessions of their own, and an orphan has no parent to be found by. But each
    # inherits its environment.
    mark = _MARK + uuid4().hex
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=subprocess.STDOUT, env=env | {mark: "1"}, **options
        )
    try:
        yield process
    finally:
        left = set()
        if process.poll() is None:
            # Those that set their title, as Ray's and vLLM's do, may have overwritten the mark.
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(process.pid)
                left = {root, *root.children(recursive=True)}
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
        _kill(left | set(_marked(mark)))
        process.wait()


def remote_addresses(pid):
    """Those that a process and its children are connected to."""
    root, addresses = psutil.Process(pid), set()
    for process in root, *root.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            addresses |= {it.raddr.ip for it in process.net_connections() if it.raddr}
    return addresses


def _marked(mark):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if mark in process.environ():
                yield from (process, *process.children(recursive=True))


def _kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)
