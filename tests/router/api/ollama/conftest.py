"""The official client, which is always given the address of a test's own server."""

from contextlib import AsyncExitStack

import ollama
import pytest

THINKER = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ reasoning_effort }}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture
async def connect(serve):
    """It needs `serve` so that clients close before their servers do."""
    async with AsyncExitStack() as stack:

        def client(server, key="none"):
            made = ollama.AsyncClient(server.url, headers={"authorization": f"Bearer {key}"})
            stack.push_async_callback(made.close)
            return made

        yield client


@pytest.fixture
def client(connect, server):
    return connect(server)


@pytest.fixture
async def thinker(serve, tmp_path):
    (template := tmp_path / "thinker.jinja").write_text(THINKER)
    return await serve(chat_format=str(template))


async def streamed(asking):
    return [piece async for piece in await asking]


async def refused(asking, status=400):
    with pytest.raises(ollama.ResponseError) as caught:
        await asking
    assert caught.value.status_code == status
    return caught.value.error
