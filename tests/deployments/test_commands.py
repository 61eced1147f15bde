"""The commands that need no cluster."""

import json
import os

import pytest

from cluster.version import VERSION
from deployments.certification import certify
from tests.models import SEEING_MODEL, small_folder
from tests.serving import ROOT, run

CASES = ROOT / "tests/router/parser/parse.jsonl"


@pytest.mark.parametrize("name", ["one-model.yaml", "fleet.yaml"])
def test_the_examples_are_valid(name):
    result = run("validate", ROOT / "examples" / name)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("key", ["chat_format", "tool_parser", "media_placement"])
def test_validate_names_the_wrong_key(tmp_path, key):
    (tmp_path / "c.yaml").write_text(f"models: [{{name: a, source: acme/a, {key}: hermez}}]")
    result = run("validate", tmp_path / "c.yaml")
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: models[0].{key}: ")
    assert result.stderr.count("\n") == 1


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
