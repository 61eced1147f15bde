"""Stands in for KubeRay: a `ray start` for each pod, on loopback, under a process of its own."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import yaml

from deployments.environment import free_ports
from tests.serving import ROOT, wait_for


class Pods:
    def __init__(self, process, redis):
        self._process, self._redis = process, redis
        private = json.loads(process.stdout.readline())
        self.folder = Path(private["folder"])
        self._gcs, self._dashboard, self._port, self._worker_port = free_ports(4)
        self.url = f"http://127.0.0.1:{self._port}"
        self._api = f"http://127.0.0.1:{self._dashboard}/api/serve/applications/"
        self._headers = {"authorization": f"Bearer {private['token']}"}

    def start_head(self, group):
        flags = ["--head", f"--port={self._gcs}", f"--dashboard-port={self._dashboard}"]
        flags += [f"--ray-client-server-port={free_ports(1)[0]}", "--redis-password=hunter2"]
        env = {"RAY_REDIS_ADDRESS": f"127.0.0.1:{self._redis.port}", "REDIS_PASSWORD": "hunter2"}
        self._start(group, flags, env)
        wait_for(self._answers, 300)

    def start_worker(self, group):
        return self._start(group, ["--block", f"--address=127.0.0.1:{self._gcs}"], {})

    def apply(self, service):
        config = yaml.safe_load(service["serveConfigV2"])
        config["http_options"] |= {"host": "127.0.0.1", "port": self._port}
        httpx.put(self._api, json=config, headers=self._headers, timeout=120).raise_for_status()

    def applications(self):
        reply = httpx.get(self._api, headers=self._headers, timeout=60)
        return reply.raise_for_status().json()["applications"]

    def _answers(self):
        try:
            return self.applications() == {}
        except httpx.HTTPError:
            return False

    def _start(self, group, flags, env):
        labels = ",".join(f"{name}={value}" for name, value in group["labels"].items())
        flags += [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
        flags += [f"--labels={labels}", "--node-ip-address=127.0.0.1"]
        flags += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        container = group["template"]["spec"]["containers"][0]
        env |= {each["name"]: each["value"] for each in container["env"] if "value" in each}
        # Requests enter at the head. The workers' HAProxies share another port.
        env["RAY_SERVE_WORKER_PROXY_HTTP_PORT"] = str(self._worker_port)
        env["SERVE_SOCKET_REUSE_PORT_ENABLED"] = "1"
        print(json.dumps([flags, env]), file=self._process.stdin, flush=True)
        return psutil.Process(int(self._process.stdout.readline()))


@contextmanager
def pods(redis):
    command, pipe = [sys.executable, "-m", "tests.chart.pods"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT) as process:
        yield Pods(process, redis)


def main():
    from deployments.runtime import private_machine

    ray = Path(sys.executable).with_name("ray")
    with private_machine() as folder:
        print(
            json.dumps({"folder": str(folder), "token": os.environ["RAY_AUTH_TOKEN"]}), flush=True
        )
        for line in sys.stdin:
            flags, env = json.loads(line)
            # The settings that keep Ray on this machine win over the pod's.
            node = subprocess.Popen([ray, "start", *flags], env=env | os.environ, stdout=sys.stderr)
            print(node.pid, flush=True)


if __name__ == "__main__":
    main()
