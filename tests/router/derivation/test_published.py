"""The templates of two public collections. `docs/dialects.md` explains each exception."""

import json
import os
from pathlib import Path

import pytest

from cluster.errors import ModelError
from tests.router.derivation.turns import refused_by_grammars, round_trips
from tests.router.formats.conversations import (
    BELL,
    assistant,
    render,
    result,
    ring,
    templated,
    user,
)

NO_CHAT = {
    "MiniMaxAI-MiniMax-Music3-tts",
    "Zyphra-ZONOS3-Mini-tts",
    "fireworks-ai-llama-3-firefunction-v2",
    "google-translategemma-4b-it",
    "hexgrad-Kokoro-82M-tts",
    "n4ze3m-tiny-voca-tts",
}
UNPROVEN = {"GLM-4.7", "Qwen3-ASR", "qwen1.5-chat"}
NOT_ALLOWED = {
    "Apertus-8B-Instruct",
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "DeepSeek-V3.2",
    "DeepSeek-V3.2-Exp",
    "Deepseek-V3.1",
}


@pytest.fixture(scope="module")
def formats(reference_data):
    folder = os.environ.get("TOKENYARD_TEST_TEMPLATES")
    if not folder:
        pytest.skip("TOKENYARD_TEST_TEMPLATES does not name llama.cpp's models/templates")
    sources = json.loads((reference_data / "chat-templates.json").read_text(encoding="utf-8"))
    for path in Path(folder).glob("*.jinja"):
        name = path.stem + " (llama.cpp)" * (path.stem in sources)
        sources[name] = path.read_text(encoding="utf-8")
    for name in NO_CHAT:
        with pytest.raises(ModelError, match="cannot write a user's message"):
            templated(sources.pop(name))
    return {name: templated(source) for name, source in sources.items()}


def test_calls_reasoning_and_answers_parse_back_or_the_format_says_so(formats):
    assert {name for name, each in formats.items() if each.dialect_problem} == UNPROVEN
    assert {name for name, each in formats.items() if not round_trips(each)} == UNPROVEN


def test_the_grammars_allow_a_templates_own_turns(formats):
    tokens = {"]<]minimax[>[", "<|message_sep|>\n\n"}  # Two that do not look like markers.
    calling = {
        name: each.for_tokens(tokens)
        for name, each in formats.items()
        if each.with_tools.abilities.calls and name not in UNPROVEN
    }
    refused = {name: found[0] for name, f in calling.items() if (found := refused_by_grammars(f))}
    print(f"{len(formats)} templates, of which {len(calling)} write calls that parse back")
    assert refused.keys() == NOT_ALLOWED, refused


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("qwen3", "hermes"),
        ("Qwen3.5-4B", "qwen3-xml"),
        ("seed-oss", "seed-oss"),
        ("Deepseek-V3.1", "deepseek-v3.1"),
        ("deepseek-v3", "deepseek-v3"),
        ("MiniMax-M2", "minimax-m2"),
        ("GLM-4.7-Flash", "glm4.5"),
        ("glm4-chat", "glm4"),
        ("gpt-oss", "harmony"),
        ("Kimi-K2.5", "kimi-k2"),
        ("LFM2.5-Instruct", "lfm2"),
        ("HuatuoGPT-o1-LLaMA-3.1", "llama3"),
        ("Kimi-K3", "derived"),
    ],
)
def test_a_dialect_that_has_a_name_keeps_it(formats, template, name):
    assert formats[template].dialect.name == name


def test_a_template_that_appends_to_a_list_heads_results_with_their_calls(formats):
    loop = user("Go."), assistant("", ring("east")), result("Rung.")
    prompt = render(formats["Kimi-K2-Instruct"], *loop, tools=[BELL])
    assert "Return of functions.ring_bell:0" in prompt
