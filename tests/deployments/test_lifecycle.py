"""How `tokenyard serve` starts, fails and ends."""

import shutil
import signal

from deployments.environment import free_ports
from tests.conftest import SMALL_MODEL
from tests.models import small_gguf
from tests.serving import run, serving


def test_a_bare_gguf_serves_and_sigterm_lets_an_answer_finish(tmp_path):
    alone = shutil.copy(small_gguf(), tmp_path / "my model.gguf")
    with serving(alone, "--routers", 2, "--threads", 1) as server:
        assert len(server.status()["routers"]) == 2
        chunks = server.client.chat.completions.create(
            model="my-model",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=400,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        server.process.send_signal(signal.SIGTERM)
        choices = [chunk.choices[0] for chunk in chunks]
        assert "Paris" in "".join(choice.delta.content or "" for choice in choices)
        assert choices[-1].finish_reason == "length"
        assert server.process.wait(60) == 0


def test_check_starts_a_model_and_passes_it():
    result = run("check", SMALL_MODEL)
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
