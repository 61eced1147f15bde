"""A real redis-server of the test's own, on loopback."""

import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from deployments.environment import free_ports
from tests.serving import wait_for


class RedisServer:
    def __init__(self, folder):
        self.folder, self.port = folder, free_ports(1)[0]
        self.url = f"redis://:hunter2@127.0.0.1:{self.port}/0"

    def start(self):
        flags = ["--bind", "127.0.0.1", "--port", self.port, "--requirepass", "hunter2"]
        flags += ["--dir", self.folder, "--appendonly", "yes", "--appendfsync", "no", "--save", ""]
        self.process = subprocess.Popen(
            ["redis-server", *map(str, flags)], stdout=subprocess.DEVNULL
        )
        wait_for(self._answers, 30)

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "redis-server did not start"
        try:
            with socket.create_connection(("127.0.0.1", self.port)) as connection:
                connection.sendall(b"AUTH hunter2\r\nPING\r\n")
                lines = connection.makefile("rb")
                return [lines.readline(), lines.readline()] == [b"+OK\r\n", b"+PONG\r\n"]
        except OSError:
            return False


@contextmanager
def redis_server(folder):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    server = RedisServer(folder)
    server.start()
    try:
        yield server
    finally:
        server.stop()
