"""The real Codex CLI, Claude Code and opencode, through a task of several tool calls.

The scripted engine plays the model. `make agents` installs them, and runs this on loopback alone.
"""

import asyncio
import json
import logging
import os
import re
import socket
from itertools import pairwise, takewhile

import pytest

from tests.pictures import drawing, image_file, pdf_file
from tests.router.api.conftest import END_OF_TURN, small_tokenizer
from tests.router.api.test_agent_tools import calling
from tests.router.grammar.walking import allows
from tests.scripted import ScriptedEngine
from tests.serving import ROOT

PROGRAMS = os.environ.get("TOKENYARD_TEST_AGENTS")
TASK = "Copy the number in note.txt to copy.txt."
LAST_WORDS = "The number is copied."

pytestmark = pytest.mark.skipif(not PROGRAMS, reason="make agents runs this")


def from_the_docs(language, url):
    """The set-up is that of the manual, so that the manual is known to work."""
    manual = (ROOT / "docs/agents.md").read_text("utf-8")
    (block,) = re.findall(rf"```{language}\n(.*?)```", manual, re.DOTALL)
    return block.replace("http://127.0.0.1:8000", url)


def codex(home, work, url):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(from_the_docs("toml", url))
    calls = [
        calling("exec_command", cmd="cat note.txt"),
        calling("view_image", path=str(work / "photo.png")),
        calling(
            "apply_patch", input="*** Begin Patch\n*** Add File: copy.txt\n+4711\n*** End Patch"
        ),
    ]
    flags = ["--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
    return ["codex", "exec", *flags, TASK], {}, calls


def claude(home, work, url):
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text(from_the_docs("json", url))
    calls = [
        *(calling("Read", file_path=str(work / n)) for n in ("note.txt", "photo.png", "plan.pdf")),
        calling("Write", file_path=str(work / "copy.txt"), content="4711\n"),
    ]
    return ["claude", "--permission-mode", "acceptEdits", "--print", TASK], {}, calls


def opencode(home, work, url):
    (work / "opencode.jsonc").write_text(from_the_docs("jsonc", url))
    calls = [
        *(calling("read", filePath=str(work / name)) for name in ("note.txt", "photo.png")),
        calling("write", filePath=str(work / "copy.txt"), content="4711\n"),
    ]
    return ["opencode", "run", TASK], {"OPENCODE_DISABLE_MODELS_FETCH": "1"}, calls


def shared_start(earlier, later):
    pairs = zip(earlier, later, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


@pytest.mark.parametrize("agent", [codex, claude, opencode])
async def test_an_agent_finishes_its_task_and_reuses_its_prompt(serve, tmp_path, caplog, agent):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "these programs call home"
    caplog.set_level(logging.INFO, "tokenyard.requests")
    home, work, tokenizer = tmp_path / "home", tmp_path / "work", small_tokenizer()
    home.mkdir()
    work.mkdir()
    (work / "note.txt").write_text("The number is 4711.\n")
    (work / "photo.png").write_bytes(image_file(drawing()))
    (work / "plan.pdf").write_bytes(pdf_file("Leave at six"))
    engine = ScriptedEngine(vocabulary=tokenizer.fingerprint, context_length=131_072)
    server = await serve(engine=engine, aliases="*")
    command, variables, calls = agent(home, work, server.url)
    answers, turns = [*calls, LAST_WORDS], []

    def play(request):
        if not request.grammar or len(turns) == len(answers):  # A side task, such as a title.
            return [*tokenizer.encode_rendered("Copying"), END_OF_TURN]
        turns.append(request)
        return [*tokenizer.encode_rendered(answers[len(turns) - 1]), END_OF_TURN]

    engine.script = play
    path = f"{PROGRAMS}:{os.environ['PATH']}"
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=work,
        env={"PATH": path, "HOME": str(home), "TOKENYARD_API_KEY": "none", **variables},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        printed, _ = await asyncio.wait_for(process.communicate(), 240)
    finally:
        if process.returncode is None:
            process.kill()

    assert (process.returncode, printed.decode().strip().endswith(LAST_WORDS)) == (0, True)
    assert (work / "copy.txt").read_text() == "4711\n"
    logged = [json.loads(r.message) for r in caplog.records if r.name == "tokenyard.requests"]
    assert {line["status"] for line in logged if line["method"] == "POST"} == {200}
    assert all(allows(turn.grammar, answer) for turn, answer in zip(turns, answers, strict=True))
    last = b"".join(map(tokenizer.bytes_of, turns[-1].prompt)).decode()
    assert "The number is 4711." in last
    assert agent is not claude or "Leave at six" in last
    reused = [shared_start(a.prompt, b.prompt) / len(a.prompt) for a, b in pairwise(turns)]
    print(f"{agent.__name__}: {len(turns[0].prompt)} tokens, least reuse {min(reused):.1%}")
    assert min(reused) >= 0.95
