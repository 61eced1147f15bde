"""parse.jsonl holds raw outputs with their right parse, model-labelled."""

import json
from pathlib import Path

import pytest

from router.types.conversation import Tool
from tests.router.parser.reading import read

LINES = Path(__file__).with_name("parse.jsonl").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("case", [*map(json.loads, LINES)], ids=lambda case: case["id"])
def test_a_case_gives_its_result_however_it_is_split(case):
    tools = [Tool(**tool["function"]) for tool in case["tools"]]
    output, expect = case["output"], case["expect"]
    calls = [(call["name"], call["arguments"]) for call in expect["tool_calls"]]
    splits = [[output[:at], output[at:]] for at in range(len(output) + 1)]
    for chunks in [[output], list(output), *splits]:
        turn = read(case["dialect"], tools, chunks, reasoning_open=case["reasoning_open"])
        assert (turn.content, turn.reasoning) == (expect["content"], expect["reasoning"])
        assert json.dumps(turn.calls) == json.dumps(calls)
