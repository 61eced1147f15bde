"""One line of `tokenyard parse`."""

import json
from typing import Any

from router.api.common.body import Body, parse_body
from router.api.common.chat_tools import FunctionTool
from router.formats.events import Call, Content, Reasoning
from router.formats.parser import Parser, dialect_named
from router.types.response import text_of


class Line(Body):
    dialect: str
    output: str
    tools: list[FunctionTool] = []
    reasoning_open: bool = False


def parse_line(data: bytes, chunk: int | None) -> dict[str, Any]:
    line = parse_body(data, Line, "The line")
    tools = [tool.tool() for tool in line.tools]
    parser = Parser(dialect_named(line.dialect), tools, reasoning_open=line.reasoning_open)
    step = chunk or len(line.output) or 1
    events = []
    for start in range(0, len(line.output), step):
        events += parser.feed(line.output[start : start + step])
    events += parser.finish()
    calls = [event for event in events if isinstance(event, Call)]
    return {
        "content": text_of(events, Content),
        "reasoning": text_of(events, Reasoning),
        "tool_calls": [{"name": c.name, "arguments": json.loads(c.arguments)} for c in calls],
    }
