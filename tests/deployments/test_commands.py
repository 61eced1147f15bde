"""The commands that need no cluster."""

import json
import os

import pytest
import typer

from cluster.config.schema import Config
from cluster.version import VERSION
from deployments.certification import certify
from deployments.cli import offline
from deployments.cli.client import Client
from deployments.cli.status import status
from deployments.planning import idle_prefill_pools, lost_caches
from tests.models import SEEING_MODEL, small_folder
from tests.serving import ROOT, run

CASES = ROOT / "tests/router/parser/parse.jsonl"
DISK = {"kv_cache": {"path": "/kv"}}
VLLM = DISK | {"engine": "vllm"}
Q8_CACHE = {"engine_args": {"kv_cache_type": "q8_0"}}


@pytest.mark.parametrize("name", ["one-model.yaml", "fleet.yaml"])
def test_the_examples_are_valid(name):
    result = run("validate", ROOT / "examples" / name)
    assert (result.returncode, result.stderr) == (0, "")
    assert "warning" not in result.stdout


@pytest.mark.parametrize("key", ["chat_format", "tool_parser", "media_placement"])
def test_validate_names_the_wrong_key(tmp_path, key):
    (tmp_path / "c.yaml").write_text(f"models: [{{name: a, source: acme/a, {key}: hermez}}]")
    result = run("validate", tmp_path / "c.yaml")
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: models[0].{key}: ")
    assert result.stderr.count("\n") == 1


def chat(*pools):
    pools = [{"engine": "llamacpp"} | pool for pool in pools]
    return Config.model_validate({"models": [{"name": "chat", "source": "a/b", "pools": pools}]})


def saved(file, config):
    file.write_text(config.model_dump_json())
    return file


def test_validate_and_plan_show_roles_and_tiers(tmp_path, capsys):
    old = saved(tmp_path / "old.yaml", chat({"kv_cache": {"memory": "1GiB"}}, {"name": "b"}))
    tiers = {"kv_cache": {"memory": "1.5GB", "path": "/kv"}}
    prefill = {"name": "b", "role": "prefill", "kv_cache": {"memory": 0}} | Q8_CACHE
    new = saved(tmp_path / "new.yaml", chat(tiers, prefill))
    warning = (
        "warning: chat (b) will get no prompts, as no decoding pool can load its cache: "
        "kv_cache_type q8_0 against f16 in the pool llamacpp."
    )
    offline.validate(new)
    assert capsys.readouterr().out.splitlines()[2:] == [
        "    llamacpp: 1 replica(s), 1.5 GB of cache in memory each, 16 GiB of cache in /kv",
        "    b: 1 replica(s), prefill only, no cache in memory",
        warning,
    ]
    offline.plan(old, new)
    first, second, _gpus, *losses, last = capsys.readouterr().out.splitlines()
    assert first.endswith(": kv_cache.memory 1 GiB -> 1.5 GB, kv_cache.path unset -> /kv")
    assert "role decode -> prefill, kv_cache.memory unset -> 0, engine_args.kv_cache_type" in second
    assert [line.partition(" loses ")[0] for line in losses] == ["chat (llamacpp)", "chat (b)"]
    assert last == warning


def test_validate_takes_an_engine_auto_that_needs_a_gpu(tmp_path, capsys):
    offline.validate(saved(tmp_path / "c.yaml", chat({"engine": "auto"}, {})))
    assert "is valid" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "findings"),
    [
        ({}, {"replicas": 2}, []),
        (DISK, DISK | {"threads": 2}, []),
        (DISK, DISK | {"engine_args": {"quantization": "q8_0"}}, []),
        (DISK, DISK | {"name": "renamed"}, []),
        ({}, {"threads": 2}, ["it has no disk tier"]),
        ({}, DISK, ["its disk tier is new"]),
        (DISK, {}, ["it has no disk tier", "leaves files in /kv,"]),
        (DISK, {"kv_cache": {"path": "/new"}}, ["its disk tier moves", "leaves files in /kv,"]),
        (DISK, {"kv_cache": {"path": "/kv", "disk": "1GiB"}}, ["on disk beyond 1 GiB"]),
        (DISK, DISK | Q8_CACHE, ["kv_cache_type f16 -> q8_0"]),
        (VLLM, VLLM | {"max_sequences": 8}, []),
        (VLLM, VLLM | {"gpus": 2}, ["for other GPUs"]),
        (VLLM, VLLM | {"engine_args": {"block_size": 32}}, ["may lose"]),
        (DISK, DISK | {"source": "a/c"}, ["source a/b -> a/c"]),
        ({"kv_cache": {"disk": "1GiB"}}, {"kv_cache": {"disk": "1GiB"}, "name": "b"}, ["leaves"]),
    ],
)
def test_plan_says_when_a_cache_is_lost(old, new, findings):
    lines = lost_caches(chat(old), chat(new))
    assert len(lines) == len(findings), lines
    assert all(finding in line for finding, line in zip(findings, lines, strict=True)), lines


@pytest.mark.parametrize(
    ("prefill", "cause"),
    [
        ({"engine": "vllm"}, "engine vllm against llamacpp"),
        ({"source": "a/c"}, "source a/c against a/b"),
        ({"engine_args": {"quantization": "q4_0"}}, "quantization q4_0 against q8_0"),
    ],
)
def test_a_prefill_pool_needs_one_decoding_pool_of_its_format(prefill, cause):
    (warning,) = idle_prefill_pools(chat({}, prefill | {"role": "prefill"}))
    assert cause in warning
    assert not idle_prefill_pools(chat({}, prefill | {"name": "b"}, prefill | {"role": "prefill"}))


def test_status_shows_roles_and_cached_tokens(monkeypatch, capsys):
    tiers = {"engine": 64, "memory": 128, "disk": 0}
    pools = [
        {"name": "cpu", "role": "decode", "state": "ready", "cached_tokens": tiers},
        {"name": "long", "role": "prefill", "state": "asleep", "cached_tokens": None},
    ]
    report = {"router": "r", "routers": [], "replicas": [], "problems": []}
    report["models"] = [{"name": "chat", "pools": pools}]
    monkeypatch.setattr(Client, "json", lambda *_: report)
    with pytest.raises(typer.Exit):
        status()
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [row for row in rows if row.startswith(("chat cpu", "chat long"))] == [
        "chat cpu decode - - - ready - - - -",
        "chat long prefill - - - asleep - - - -",
        "chat cpu 64 128 0",
    ]


def test_render_prints_the_prompt():
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "a<|im_end|>"}]
    result = run("render", small_folder(), "-", input=json.dumps({"messages": messages}))
    assert result.stdout == (
        "<|im_start|>system\nS<|im_end|>\n"
        "<|im_start|>user\na<|im_end|><|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("flags", [(), ("--chunk", 3)])
def test_parse_gives_every_case(flags):
    printed = run("parse", CASES, *flags).stdout
    expected = [json.loads(line)["expect"] for line in CASES.read_bytes().splitlines()]
    assert [json.loads(line) for line in printed.split("\n") if line] == expected


def test_parse_names_a_bad_line():
    result = run("parse", "-", input='{"dialect": "qwen", "output": "Hi"}\n\n{"output": "Hi"}\n')
    assert (result.returncode, result.stderr) == (
        1,
        "error: Standard input, line 3: dialect is required.\n",
    )


def test_every_check_fails_a_server_that_gets_it_wrong():
    class Careless:
        def json(self, route, body):
            choice = {"message": {"content": "Paris<|im_end|>"}, "finish_reason": "length"}
            usage = {"prompt_tokens": 5, "completion_tokens": 5, "total_tokens": 5}
            return {"choices": [choice], "usage": usage}

        def events(self, route, body):
            return [{"choices": [{"delta": {"content": "Lyon"}}], "usage": None}]

    assert [result.passed for result in certify(Careless(), "chat")] == [False] * 6


def test_render_shows_an_image_as_its_placeholder_and_fetches_none():
    image = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/cat.png"}}
    content = [image, {"type": "text", "text": "What is this?"}]
    request = json.dumps({"messages": [{"role": "user", "content": content}]})
    result = run("render", SEEING_MODEL, "-", input=request)
    assert result.stdout == "<|im_start|>User:<image>What is this?<end_of_utterance>\nAssistant:"


def test_version():
    assert run("--version").stdout == f"tokenyard {VERSION}\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_in_any_encoding_print_as_utf8_in_an_ascii_locale(tmp_path, encoding):
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    options = {"env": os.environ | ascii_locale, "encoding": "utf-8"}
    lines, request = tmp_path / "outputs.jsonl", tmp_path / "request.json"
    lines.write_text('{"dialect": "qwen", "output": "東京 ਊ"}\r\n' * 2, encoding)
    printed = run("parse", lines, **options).stdout.splitlines()
    assert [json.loads(line)["content"] for line in printed] == ["東京 ਊ"] * 2
    request.write_text('{"messages": [{"role": "user", "content": "東京"}]}', encoding)
    assert "user\n東京<|im_end|>" in run("render", small_folder(), request, **options).stdout


@pytest.mark.parametrize("command", [("parse",), ("render", "acme/model")])
def test_an_error_names_its_file(tmp_path, command):
    (file := tmp_path / "broken.json").write_text("{")
    error = run(*command, file).stderr
    assert error.startswith(f"error: {file}")
    assert "not valid JSON" in error
    assert "body" not in error
