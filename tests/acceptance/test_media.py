"""Pictures and a clip from the official clients, through the router, to SmolVLM on vLLM."""

from importlib.util import find_spec

import httpx
import openai
import pytest

from tests.deployments.test_serve import vllm_pool
from tests.models import SEEING_MODEL
from tests.pictures import clip_file, data_url, drawing, image_file, in_base64, wav_file
from tests.serving import serving

pytestmark = pytest.mark.skipif(find_spec("vllm") is None, reason="vllm is not installed")

RED, BLUE = (image_file(drawing(colour)) for colour in ("red", "blue"))
QUESTION = "What color is the circle?"
GREEDY = {"model": "chat", "temperature": 0}


@pytest.fixture(scope="module", params=["vllm"])
def server(request):
    one_tile = {"mm_processor_kwargs": {"size": {"longest_edge": 512}}, "skip_mm_profiling": True}
    pool = {"engine": request.param, "max_sequences": 2} | vllm_pool(**one_tile)
    model = {"name": "chat", "source": SEEING_MODEL, "context_length": 512, "pools": [pool]}
    with serving({"models": [model]}) as started:
        yield started


def chat(server, *parts, text=QUESTION):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
    reply = server.client.chat.completions.create(messages=messages, max_tokens=12, **GREEDY)
    return reply.choices[0].message.content.lower(), reply.usage


def image(file):
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def test_chat_tells_pictures_apart_and_counts_their_tokens(server):
    (red, usage), (blue, _) = chat(server, image(RED)), chat(server, image(BLUE))
    assert ("red" in red, "blue" in blue) == (True, True), (red, blue)
    assert usage.prompt_tokens > chat(server)[1].prompt_tokens + 64
    again, usage = chat(server, image(RED))
    assert "red" in again
    assert usage.prompt_tokens_details.cached_tokens >= 64


def test_responses_sees_a_picture(server):
    parts = [
        {"type": "input_image", "image_url": data_url(BLUE), "detail": "auto"},
        {"type": "input_text", "text": QUESTION},
    ]
    reply = server.client.responses.create(
        input=[{"role": "user", "content": parts}], max_output_tokens=16, store=False, **GREEDY
    )
    assert "blue" in reply.output_text.lower()


def test_messages_sees_a_picture(server):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(RED)}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 12, **GREEDY}
    reply = httpx.post(f"{server.url}/v1/messages", json=body, timeout=120).raise_for_status()
    assert "red" in reply.json()["content"][0]["text"].lower()


def test_a_clip_is_seen(server):
    clip = clip_file([drawing("green"), drawing("green")])
    part = {"type": "video_url", "video_url": {"url": data_url(clip, "video/mp4")}}
    assert "green" in chat(server, part)[0]


def test_a_sound_is_refused_by_a_model_that_only_sees(server):
    part = {"type": "input_audio", "input_audio": {"data": in_base64(wav_file()), "format": "wav"}}
    with pytest.raises(openai.BadRequestError, match="audio"):
        chat(server, part)
