"""Requests of the kinds that users of other servers have reported. The cases are model-labelled."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import zstandard

from cluster.config.schema import ModelConfig
from tests.models import small_folder
from tests.router.api.conftest import load
from tests.scripted import ScriptedEngine

LINES = Path(__file__).with_name("requests.jsonl").read_bytes().splitlines()
CASES = {case["id"]: case for case in map(json.loads, LINES)}

IN_PROMPT = {
    "a-blocks-glued": ["ferries\nKeep", "12\n3 people"],
    "r-blocks-glued": ["main.py\nutil.py"],
    "a-result-glued": ["17\n25\n4"],
    "billing-block": ["<|im_start|>system\nYou help with code."],
    "namespace-tool": ["files__list_dir", "File tools."],
    "custom-tool-text": ["run_sql", "list_dir"],
    "custom-tool-grammar": ["set_colour", "start:"],
    "custom-tool-chat": ["run_sql"],
    "hosted-declared-web": ["list_dir"],
    "hosted-declared-image": ["list_dir"],
    "summary-detailed": ["src folder"],
    "verbosity-low": ["src folder"],
    "chat-store": ["Hello"],
    "chat-allowed-tools": ["list_dir"],
    "a-tool-reference": ["You can now call the tool open_file"],
    "a-doc-text": ["title: Hours\nThe shop opens at nine.\n</document>\nWhen"],
    "a-doc-content": ["The ferry leaves at six."],
    "a-doc-pdf": ["Page 1\nThe"],
    "c-thinking-part": ["assistant\nHello."],
}


def of_kind(*kinds):
    return [name for name, case in CASES.items() if case["kind"].startswith(kinds)]


CONSTRAINED = of_kind("guided", "schema")
LATE_SYSTEMS = {"late-system-messages": "qwen3.5", "late-system-deepseek": "Deepseek-V3.1"}
TYPED = {"typed-think": ("</think>", 0), "typed-tool-response": ("</tool_response>", 1)}


async def send(server, name):
    reply = await server.http.post(CASES[name]["route"], json=CASES[name]["body"])
    assert reply.status_code == 200, reply.text


@pytest.fixture
def template(reference_data, tmp_path):
    def write(name):
        sources = json.loads((reference_data / "chat-templates.json").read_bytes())
        (file := tmp_path / "published.jinja").write_text(sources[name], "utf-8")
        return str(file)

    return write


def test_every_case_has_a_test():
    tested = {*IN_PROMPT, *CONSTRAINED, *LATE_SYSTEMS, *TYPED, *of_kind("phone"), "body-zstd"}
    assert tested == CASES.keys()


async def test_the_model_gets_what_was_sent(serve):
    server = await serve(aliases="m")
    for name, texts in IN_PROMPT.items():
        await send(server, name)
        assert all(text in server.prompt for text in texts), (name, server.prompt)


async def test_the_engine_gets_a_grammar(serve):
    server = await serve(aliases="m")
    for name in CONSTRAINED:
        await send(server, name)
        assert server.request.grammar, name


async def test_a_compressed_body(serve):
    server, case = await serve(aliases="m"), CASES["body-zstd"]
    body = zstandard.compress(json.dumps(case["body"]).encode())
    await server.http.post(case["route"], content=body, headers={"content-encoding": "zstd"})
    assert "Name a river." in server.prompt


@pytest.mark.parametrize("name", LATE_SYSTEMS)
async def test_a_late_system_turn_stays_in_its_place(serve, template, name):
    server = await serve(aliases="m", chat_format=template(LATE_SYSTEMS[name]))
    await send(server, name)
    words = ("RESULT0", "REMINDER0", "RESULT1", "REMINDER1")
    places = [server.prompt.index(word) for word in words]
    assert places == sorted(places)


@pytest.mark.parametrize("name", TYPED)
async def test_a_typed_marker_stays_text(serve, template, tmp_path, name):
    marker, written_by_the_template = TYPED[name]
    folder = tmp_path / "model"
    shutil.copytree(small_folder(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens([tokenizers.AddedToken(marker, special=False, normalized=False)])
    backend.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 50_000}))
    model = {"source": str(folder), "aliases": "m", "chat_format": template("qwen3")}
    tokenizer = load(ModelConfig(name="chat", **model).model_dump_json()).tokenizer
    server = await serve(engine=ScriptedEngine(vocabulary=tokenizer.fingerprint), **model)
    server.tokenizer = tokenizer
    await send(server, name)
    assert server.request.prompt.count(tokenizer.added[marker]) == written_by_the_template
    assert server.prompt.count(marker) == written_by_the_template + 1


@pytest.mark.parametrize("name", of_kind("phone"))
async def test_a_phones_photo_is_scaled_down(seeing, name):
    server = await seeing(aliases="m")
    await send(server, name)
    (frame,) = server.request.media[0].media.frames
    assert 4_000_000 < frame.width * frame.height <= 2048**2
