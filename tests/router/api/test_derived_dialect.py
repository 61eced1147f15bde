"""A template in markers that no model has, through the whole router."""

import json

import openai
import pytest

from tests.router.api.conftest import WEATHER, joined
from tests.router.derivation.templates import template
from tests.router.grammar.walking import allows


@pytest.fixture
def with_template(serve, tmp_path):
    def start(source):
        (path := tmp_path / "new.jinja").write_text(source)
        return serve(chat_format=str(path))

    return start


async def test_reasoning_answers_and_calls_come_apart(with_template):
    server = await with_template(template("messages with a recipient"))
    thinking = "for=qb<|qc|>Look it up.<|qa|><|from|>assistant<|body|>"
    call = 'for=get_weather<|qc|><qe name="get_weather"><qf name="city">Oslo</qf></qe>'
    server.say(thinking + call)
    message = (await server.chat(tools=[WEATHER], tool_choice="required")).choices[0].message
    assert message.reasoning_content == "Look it up."
    assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Oslo"}
    assert allows(server.request.grammar, thinking + call)
    server.say(thinking + "for=qd<|qc|>It rains.")
    chunks = await server.stream()
    assert (joined(chunks, "reasoning_content"), joined(chunks)) == ("Look it up.", "It rains.")


async def test_a_failed_proof_shows_in_the_status_and_refuses_only_tools(with_template):
    server = await with_template(template("tags round keys").replace("</qa>", ""))
    assert (await server.chat()).choices[0].message.content == "Hello there."
    with pytest.raises(openai.BadRequestError, match=r"closes a call\. Set tool_parser"):
        await server.chat(tools=[WEATHER])
    (model,) = (await server.http.get("/status")).json()["models"]
    assert "no tag that closes a call" in model["dialect_problem"]
