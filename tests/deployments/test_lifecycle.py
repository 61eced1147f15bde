"""How `tokenyard serve` starts, fails and ends."""

import shutil
import sys
from contextlib import suppress

import httpx
import psutil

from deployments.environment import free_ports
from tests.conftest import SMALL_MODEL
from tests.fleet.nodes import nodes
from tests.models import small_gguf
from tests.serving import alive, run, serving, wait_for


def health(server, method="GET", path="/health"):
    """The status, or None for a refused connection. Anything but a 200 is a 503 in JSON."""
    try:
        reply = httpx.request(method, server.url + path, timeout=60)
    except httpx.TransportError:
        return None
    assert reply.status_code == 200 or (reply.status_code, "error" in reply.json()) == (503, True)
    return reply.status_code


def test_a_bare_gguf_serves_and_sigterm_to_every_process_lets_an_answer_finish(tmp_path):
    alone = shutil.copy(small_gguf(), tmp_path / "my model.gguf")
    flags = "--routers", 2, "--threads", 1, "--api-key", "operator"
    with serving(alone, *flags, ready=False) as server:
        wait_for(lambda: health(server) == 200 or server.process.poll() is not None, 400)
        server.await_line("Ready at")
        assert "ready, with q8_0 weights" in server.log
        assert "q8_0" in run("status", server.url, "--api-key", "operator").stdout
        assert httpx.get(f"{server.url}/v1/models").status_code == 401
        assert len(server.status()["routers"]) == 2
        chunks = server.client.with_options(api_key="operator").chat.completions.create(
            model="my-model",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=400,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        main = psutil.Process(server.process.pid)
        processes = [main, *main.children(recursive=True)]
        for process in processes:  # As systemd does.
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        wait_for(lambda: health(server) != 200)
        for path in "/v1/chat/completions", "/v1/messages", "/generate", "/api/chat":
            assert health(server, "POST", path) == 503
        choices = [chunk.choices[0] for chunk in chunks]
        assert "Paris" in "".join(choice.delta.content or "" for choice in choices)
        assert choices[-1].finish_reason == "length"
        wait_for(lambda: health(server) is None)
        assert server.process.wait(60) == 0
        assert not list(filter(alive, processes))


def test_check_passes_a_model_from_a_folder_with_modules_named_as_ours(tmp_path):
    for name in "cluster", "deployments", "router", "worker":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a module of the user')")
    result = run("check", SMALL_MODEL, cwd=tmp_path)
    assert (result.returncode, result.stdout.count("pass")) == (0, 6), result.stdout + result.stderr


def last_line(result):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_too_little_memory_is_one_line(tmp_path):
    config = tmp_path / "config.yaml"
    pool = "{engine: llamacpp, engine_args: {kv_tokens: 2000000000}}"
    config.write_text(f"models: [{{name: chat, source: {SMALL_MODEL}, pools: [{pool}]}}]")
    line = last_line(run("serve", config, "--port", free_ports(1)[0]))
    assert line.startswith("error: chat: ")
    assert "MiB" in line


def test_a_missing_model_is_one_line():
    line = last_line(run("serve", "./no-such-model.gguf", "--port", free_ports(1)[0]))
    assert "No file or folder" in line


def test_a_cluster_that_is_not_there_is_one_line():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    assert "Cannot join Ray" in last_line(run("serve", SMALL_MODEL, "--address", address))


def test_a_cluster_without_token_authentication_is_refused():
    with nodes(workers=0, cpus=0, token=False) as cluster:
        assert "no token authentication" in last_line(cluster.run("serve", SMALL_MODEL))


def test_the_documented_environment_turns_token_authentication_on():
    script = f'eval "$({sys.executable} -m deployments.environment)"; printenv RAY_AUTH_MODE'
    assert run(script, command=("sh", "-c")).stdout == "token\n"
