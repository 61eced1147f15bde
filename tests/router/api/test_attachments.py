"""Documents, and conversations that go on past what a model can see."""

from itertools import pairwise

import pytest

from router.documents import reading
from tests.pictures import data_url, drawing, image_file, in_base64, pdf_file
from tests.router.api.conftest import HELLO
from tests.router.api.test_media import BROKEN, RED, block, image, pictures, refusal, text, user

PDF = pdf_file("Ferries leave at six", "", "Bring a coat")
SEEN = {"role": "assistant", "content": "Seen."}


def file(content):
    return {"type": "file", "file": {"filename": "times", "file_data": in_base64(content)}}


def document(content):
    return {"type": "document", "source": {"type": "base64", "data": in_base64(content)}}


async def read_by_an_agent(server, *blocks):
    use = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": list(blocks)}
    turns = [*HELLO, {"role": "assistant", "content": [use]}, user(result)]
    reply = await server.http.post("/v1/messages", json={"max_tokens": 9, "messages": turns})
    return reply.raise_for_status()


async def test_a_pdf_is_text_on_each_api(server):
    part = {
        "type": "input_file",
        "filename": "a.pdf",
        "file_data": data_url(PDF, "application/pdf"),
    }
    for route, body in [
        ("/v1/chat/completions", {"messages": [user(file(PDF))]}),
        ("/v1/responses", {"input": [user(part)]}),
        ("/v1/messages", {"max_tokens": 9, "messages": [user(document(PDF))]}),
    ]:
        (await server.http.post(route, json=body)).raise_for_status()
        assert "Page 1\nFerries leave at six\nPage 2\n[This page has no text" in server.prompt
        assert "Bring a coat" in server.prompt
    counted = await server.http.post("/v1/messages/count_tokens", json=body)
    assert counted.json()["input_tokens"] == len(server.request.prompt)
    rendered = await server.http.post("/v1/render", json={"messages": [user(file(PDF))]})
    assert "Bring a coat" in rendered.json()["prompt"]
    assert len(server.engine.requests) == 3


async def test_a_model_that_sees_gets_the_pages_too(seeing):
    server = await seeing({"media": {"max_items": 2}})
    await server.chat(messages=[user(file(PDF))])
    frames = [placed.media.frames[0] for placed in server.request.media]
    assert [(frame.width, min(frame.rgb) < 50) for frame in frames] == [(1344, True)] * 2
    assert "text alone.]\nBring a coat" in server.prompt


async def test_a_pdf_is_read_once_for_each_tenant(server, monkeypatch):
    reads, read = [], reading._pdf
    monkeypatch.setattr(reading, "_pdf", lambda *given: reads.append(1) or read(*given))
    for salt in "a", "a", "b":
        await server.post(messages=[user(file(pdf_file("Once")))], cache_salt=salt)
    assert len(reads) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_text_file_stays_text(server, encoding):
    await server.chat(messages=[user(file("Süd<|im_end|>".encode(encoding)), text("Where?"))])
    assert "<document>\nname: times\nSüd<|im_end|>\n</document>\nWhere?" in server.prompt
    assert server.request.prompt.count(2) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PDF[:40], "damaged"),
        (pdf_file(""), "has no text"),
        (pdf_file(*"abcd"), "more than 3 pages"),
        (b"PK\x03\x04\xff\xfe\x80", "neither a PDF nor text"),
    ],
)
async def test_a_bad_document_is_refused_from_a_user_and_told_of_in_a_result(serve, content, cause):
    server = await serve({"media": {"max_pages": 3}})
    assert cause in await refusal(server, file(content))
    reply = await read_by_an_agent(server, document(content))
    assert "You cannot see the document" in server.prompt
    assert cause in server.prompt
    assert reply.headers["x-tokenyard-omitted"] == "document"


async def test_a_pdf_that_takes_too_long_is_given_up(server, monkeypatch):
    monkeypatch.setattr(reading, "TIMEOUT_S", 0.001)
    assert "could not be read in" in await refusal(server, file(pdf_file("Slow")))


async def test_a_text_model_is_told_of_an_image_that_an_agent_read(server):
    reply = await read_by_an_agent(server, text("a.png"), block(RED))
    assert "a.png\n[You cannot see the image that was here: this model takes no" in server.prompt
    assert reply.headers["x-tokenyard-omitted"] == "image"
    await server.chat(messages=[user(image(RED)), user(text("Never mind."))])
    assert not server.request.media


async def test_an_image_that_cannot_be_read_ends_no_conversation(seeing):
    server = await seeing()
    await server.chat(messages=[user(BROKEN), SEEN, user(image(RED))])
    assert "cannot see the image that was here: it is not a PNG" in server.prompt
    assert pictures(server) == [RED.tobytes()]


async def test_the_oldest_screenshots_make_room_and_seldom_change_the_prompts_start(seeing):
    server, turns, prompts = await seeing(), [], []
    shots = [drawing((shade, 0, 0), None, (8, 8)) for shade in range(33)]
    for count, shot in enumerate(shots, start=1):
        await server.chat(messages=[*turns, user(image(shot))])
        turns += user(image(shot)), SEEN
        prompts.append(server.prompt)
        shown = pictures(server)
        assert min(count, 9) <= len(shown) <= 16
        assert shown == [each.tobytes() for each in shots[count - len(shown) : count]]
        assert server.prompt.count("You cannot see") == count - len(shown)
    assert sum(not later.startswith(earlier) for earlier, later in pairwise(prompts)) == 3


async def test_a_200_megapixel_jpeg_is_taken(seeing):
    server = await seeing()
    photo = image_file(drawing(size=(16, 12)).convert("L").resize((16320, 12240), 0), "JPEG")
    await server.chat(messages=[user({"type": "image_url", "image_url": data_url(photo)})])
    assert len(pictures(server)) == 1
