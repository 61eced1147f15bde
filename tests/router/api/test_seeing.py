"""The official clients, asking SmolVLM on llama.cpp. Each new picture costs seconds."""

import anthropic
import pytest

from cluster.config.schema import ModelConfig, PoolConfig
from tests.models import SEEING_MODEL
from tests.pictures import clip_file, data_url, drawing
from tests.router.api.test_media import block, image, input_image, text, user
from worker.loading import load_engine
from worker.replica_spec import ReplicaSpec

CIRCLE, TRIANGLE = drawing("red", "circle"), drawing("blue", "triangle")
COLOUR = "What color is the shape?"
GREEDY = {"model": "chat", "temperature": 0}


@pytest.fixture
async def server(serve):
    model = ModelConfig(name="chat", source=SEEING_MODEL, context_length=1024)
    pool = PoolConfig(engine="llamacpp", threads=1, max_sequences=2)
    engine = await load_engine(ReplicaSpec.of(model, pool))
    yield await serve(engine=engine, slots=2, source=SEEING_MODEL)
    await engine.close()


async def chat(server, *parts):
    reply = await server.chat(messages=[user(*parts)], max_tokens=24, **GREEDY)
    return reply.choices[0].message.content.lower(), reply.usage.prompt_tokens


async def test_each_api_answers_about_a_picture(server):
    red, length = await chat(server, image(CIRCLE), text(COLOUR))
    blue, _ = await chat(server, text(COLOUR), image(TRIANGLE))
    _, without = await chat(server, text(COLOUR))
    assert "red" in red
    assert "blue" in blue
    assert "triangle" in (await chat(server, text("What is in this picture?"), image(TRIANGLE)))[0]
    assert length > without + 64

    create = server.client.responses.create
    asked = [user(input_image(TRIANGLE), {"type": "input_text", "text": COLOUR})]
    first = await create(input=asked, max_output_tokens=24, **GREEDY)
    second = await create(
        input="What shape is it?", previous_response_id=first.id, max_output_tokens=24, **GREEDY
    )
    assert "blue" in first.output_text.lower()
    assert "triangle" in second.output_text.lower()

    async with anthropic.AsyncAnthropic(base_url=server.url, api_key="none") as client:
        turns = [user(block(CIRCLE), text(COLOUR))]
        greedy = {"temperature": 0}
        message = await client.messages.create(
            model="chat", messages=turns, max_tokens=24, extra_body=greedy
        )
        counted = await client.messages.count_tokens(model="chat", messages=turns)
    assert "red" in message.content[0].text.lower()
    assert counted.input_tokens == length


async def test_a_clip_is_seen_in_its_order(server):
    clip = clip_file([drawing("blue", "square"), drawing("green", "circle")])
    part = {"type": "video_url", "video_url": {"url": data_url(clip, "video/mp4")}}
    first, _ = await chat(server, part, text("What shape is in the first frame?"))
    last, _ = await chat(server, part, text("What color is the last shape?"))
    assert "square" in first
    assert "green" in last
