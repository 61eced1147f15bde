import re

import pytest

from cluster.errors import ConfigError
from router.formats.parser import (
    call_id,
    dialect_named,
    dialect_names,
    identify,
    reasoning_is_open,
    registry,
)
from router.types.conversation import Tool
from tests.router.formats.conversations import BELL, CHATML, render, templated, user
from tests.router.parser.reading import DIALECTS, read
from tests.router.parser.writing import write_calls

PLUGIN = """
from router.formats.parser import Dialect, Form, NamedJson

ACME = Dialect(
    "acme",
    forms=(Form(NamedJson(between=("<args>",)), open="<call>", close="</call>"),),
    ends_of_turn=("<|done|>",),
    signs=(("<call>", "<args>"),),
)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(target):
        (tmp_path / "acme_dialect.py").write_text(PLUGIN)
        info = tmp_path / "acme-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[tokenyard.dialects]\nacme = {target}\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry.plugins.cache_clear()

    yield install
    registry.plugins.cache_clear()


def test_a_package_adds_a_dialect(install):
    install("acme_dialect:ACME")
    assert "acme" in dialect_names()
    assert templated("{# <tool_call> <call> <args> #}" + CHATML).dialect.name == "acme"
    prompt = render(templated(CHATML, "acme"), user("Hi"), tools=[BELL])
    assert '<call>tool_name<args>{"parameter": "value"}</call>' in prompt
    assert read("acme", [Tool("f")], '<call>f<args>{"a": 1}</call>').calls == [("f", {"a": 1})]


@pytest.mark.parametrize("target", ["acme_dialect:MISSING", "acme_dialect:Form"])
def test_a_bad_entry_point_is_named(install, target):
    install(target)
    with pytest.raises(ConfigError, match=target):
        dialect_names()


def test_names():
    assert dialect_named("qwen") is dialect_named("hermes")
    with pytest.raises(ConfigError, match=r"'qwen9'.*gemma4.*hermes"):
        dialect_named("qwen9")


# What the templates of these have besides a call.
_ALSO = {
    "deepseek-v3": "<｜Assistant｜> dictionary of argument name",
    "llama3": "dictionary of argument name",
    "glm4": "[gMASK]<sop>",
    "pythonic": "[func_name1(a=1)] dictionary of argument name",
    "chatml-function-calling": "functions.<function_name>:",
}


@pytest.mark.parametrize("name", DIALECTS)
def test_each_dialect_is_told_from_the_others(name):
    dialect, reason = identify(write_calls(name, [("f", {"a": 1})] * 2) + _ALSO.get(name, ""))
    assert dialect.name == name
    assert reason.startswith("the template contains ")


def test_a_template_without_tools_has_no_dialect():
    assert identify("<|im_start|>{{ message.content }}<|im_end|>") is None


@pytest.mark.parametrize(
    ("name", "prompt", "is_open"),
    [
        ("hermes", "assistant\n<think>\n", True),
        ("hermes", "assistant\n<think>\n\n</think>\n\n", False),
        ("hermes", "user\nWhat is <think>?<|im_end|>\n<|im_start|>assistant\n", False),
        ("gemma4", "<|turn>model\n<|channel>thought\n", True),
        ("gemma4", "<|turn>model\n<|channel>thought\n<channel|>", False),
        ("harmony", "<|start|>assistant", False),
    ],
)
def test_the_prompts_end_says_whether_reasoning_is_open(name, prompt, is_open):
    assert reasoning_is_open(dialect_named(name), prompt) == is_open


def test_call_ids_have_the_familys_shape():
    assert call_id(dialect_named("kimi-k2"), "f{x}", 3) == "functions.f{x}:3"
    assert re.fullmatch("[A-Za-z0-9]{9}", call_id(dialect_named("mistral"), "f", 0))
    assert len({call_id(dialect_named("hermes"), "f", 0) for _ in range(2)}) == 2


def test_markers_are_the_framings_tokens():
    assert {"[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[/THINK]"} <= dialect_named("mistral").markers
    assert {'<|"|>', "<|tool_call>", "<channel|>"} <= dialect_named("gemma4").markers
    assert "｜DSML｜" in dialect_named("deepseek-v3.2").markers
