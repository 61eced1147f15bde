"""Starts an embedded Ray, or joins a running one, and starts Serve on it."""

import ctypes
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from cluster.errors import ConfigError
from deployments import environment, haproxy
from deployments.resolution import Hardware

# It holds only the blocks of KV cache that are on their way between replicas.
_OBJECT_STORE_BYTES = 256 * 1024 * 1024
_PR_SET_CHILD_SUBREAPER = 36
_TOKEN_REMEDY = (
    "Give every node the token of `ray get-auth-token --generate` in ~/.ray/auth_token, and run "
    '`eval "$(python -m deployments.environment)"` before its `ray start`.'
)


def check_port(host: str, port: int) -> None:
    """HAProxy would share a taken port, or retry it without a word."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise ConfigError(
            f"Cannot listen on {host}:{port} ({cause.lower()}): choose another --port or --host."
        ) from None


@contextmanager
def private_machine() -> Iterator[Path]:
    """Set this process up to start Ray on loopback, and afterwards end all that it started."""
    # Ray's sockets live here, and a socket's path is limited to about a hundred bytes.
    folder = Path(tempfile.mkdtemp(prefix="ty", dir="/tmp"))
    os.environ.update(environment.embedded(folder) | haproxy.variables())
    os.environ[haproxy.IGNORES_SIGTERM] = "1"
    if sys.platform == "linux":
        # A process whose parent dies, such as a lost proxy's HAProxy, stays ours to end.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    keep_logs = False
    try:
        yield folder
    except Exception:
        keep_logs = True
        raise
    finally:
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        _end_descendants()
        if not keep_logs:
            shutil.rmtree(folder, ignore_errors=True)
        signal.signal(signal.SIGINT, handler)


def start_embedded() -> None:
    from deployments import ray_internals

    with sigterm_blocked():
        # No replica reserves CPUs here, and Ray would start an idle worker for each.
        ray_internals.start_on_loopback(num_cpus=0, object_store_memory=_OBJECT_STORE_BYTES)


@contextmanager
def sigterm_blocked() -> Iterator[None]:
    """Processes that start in here never get a SIGTERM, and nor do their descendants.

    systemd sends it to every process of a service, and open requests need them all. A blocked
    signal stays blocked across `exec`, and under the handlers that Ray's processes install.
    """
    handler = signal.getsignal(signal.SIGTERM)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        # Ray installs a handler of its own, which would exit without cleaning up.
        signal.signal(signal.SIGTERM, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def join(address: str) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    os.environ["RAY_AUTH_MODE"] = "token"
    from ray.exceptions import AuthenticationError

    from deployments import ray_internals

    remedy = "Give the head's HOST:PORT, and run this on one of the cluster's nodes."
    try:
        if address != "auto":
            # Ray itself would go on trying for minutes.
            head = urlsplit(f"//{address}")
            if head.port is None:
                raise ValueError("it has no port")
            socket.create_connection((head.hostname, head.port), timeout=5).close()
        if ray_internals.answers_without_token(address):
            raise ConfigError(
                f"The Ray at {address} has no token authentication, so anyone who can reach a "
                f"replica could run code there. {_TOKEN_REMEDY}"
            )
        with sigterm_blocked():
            ray_internals.connect(address)
    except AuthenticationError:
        raise ConfigError(
            f"Cannot join Ray at {address}: its token is missing here, or wrong. {_TOKEN_REMEDY}"
        ) from None
    except (OSError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"Cannot join Ray at {address} ({cause}). {remedy}") from None


def start_serve(host: str, port: int, embedded: bool) -> None:
    from ray import serve

    from deployments import ray_internals

    logging.getLogger("ray.serve").disabled = True
    http = {"host": host, "port": port}
    if embedded:
        ray_internals.start_serve_without_waiting(http)
    else:
        serve.start(proxy_location="EveryNode", http_options=http)


def spans_machines() -> bool:
    return len({node["NodeManagerAddress"] for node in _nodes()}) > 1


def _nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def hardware(embedded: bool) -> Hardware:
    from deployments.serve.names import ROLE

    if any(ROLE in node["Labels"] for node in _nodes()):
        # Which pods happen to be up says nothing of those that a new pool will get.
        return Hardware(False, cores=0, gpus=0, pods=True)
    nodes = [node["Resources"] for node in _nodes()]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if not embedded:
        return Hardware(False, int(max(node.get("CPU", 0) for node in nodes)), gpus)
    return Hardware(True, usable_cores(), gpus)


def usable_cores() -> int:
    from deployments import ray_internals

    # Two threads on one core slow each other down.
    limits = [ray_internals.cpu_count(), psutil.cpu_count(logical=False) or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, min(limits))


def _end_descendants() -> None:
    import ray

    # Listed before too: off Linux, the children of a process that has gone are no longer ours.
    processes = psutil.Process().children(recursive=True)
    ray.shutdown()
    processes += psutil.Process().children(recursive=True)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)
