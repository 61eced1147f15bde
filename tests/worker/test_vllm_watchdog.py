"""The watchdog on a small tree of real processes. test_vllm_start.py has it on vLLM's."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

OWNER = """
import os, subprocess, sys
subprocess.Popen([sys.executable, "-c", sys.argv[1], str(os.getpid())])
sys.stdin.read()
"""
# Both ignore SIGTERM, as a hung process does.
CORE = """
import os, signal, subprocess, sys, time
from worker.vllm.watchdog import watch_over_this_process
signal.signal(signal.SIGTERM, signal.SIG_IGN)
worker = subprocess.Popen(["sleep", "120"])
watchdog = watch_over_this_process(int(sys.argv[1]))
print(os.getpid(), worker.pid, watchdog.pid, flush=True)
time.sleep(120)
"""


def survivors(processes, patience_s=60):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + patience_s
    while (left := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        process.kill()
    return left


@pytest.mark.parametrize("victim", ["owner", "core"])
def test_stopped_processes_end_with_their_parent(victim):
    command = [sys.executable, "-c", OWNER, CORE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        core, worker, watchdog = map(psutil.Process, map(int, owner.stdout.readline().split()))
        # It has listed the workers once it has gone to sleep between two polls.
        naps = 0
        while naps < 10:
            naps = naps + 1 if watchdog.status() == psutil.STATUS_SLEEPING else 0
            time.sleep(0.1)
        core.suspend()
        worker.suspend()
        (owner if victim == "owner" else core).kill()
        assert not survivors([core, worker, watchdog])
