"""A tenant's rates, cap on sequences and ceiling on tokens, as its clients meet them."""

import asyncio

import anthropic
import openai
import pytest

from router.api.limit_headers import CEILING_HEADER, duration
from tests.router.api.conftest import HELLO, until
from tests.scripted import counting

KEYS = """
keys:
  - {key: none, tenant: red}
  - {key: red-too, tenant: red}
  - {key: blue, tenant: blue}
"""


def as_key(key):
    return {"extra_headers": {"authorization": f"Bearer {key}"}}


@pytest.fixture
def limited(serve, tmp_path):
    async def start(tenant, **limits):
        (path := tmp_path / "keys.yaml").write_text(f"{KEYS}tenants:\n  red: {tenant}\n")
        return await serve({"keys_file": str(path), "limits": limits})

    return start


async def test_keys_share_their_tenants_rate_and_replies_say_what_is_left(limited):
    server = await limited("{requests_per_minute: 1, tokens_per_minute: 2000000}")
    create = server.client.chat.completions.with_raw_response.create
    headers = (await create(model="chat", messages=HELLO)).headers
    assert headers["x-ratelimit-limit-requests"] == "1"
    assert headers["x-ratelimit-remaining-requests"] == "0"
    assert headers["x-ratelimit-limit-tokens"] == "2000000"
    with pytest.raises(openai.RateLimitError, match="The tenant red") as refused:
        await server.chat(**as_key("red-too"))
    assert {"retry-after", "x-ratelimit-reset-requests"} <= set(refused.value.response.headers)
    other = await create(model="chat", messages=HELLO, **as_key("blue"))
    assert not [name for name in other.headers if name.startswith("x-ratelimit")]


def test_durations_are_written_as_openai_writes_them():
    written = [duration(seconds) for seconds in (0, 0.12, 1, 59.9996, 360, 3602.5)]
    assert written == ["0s", "120ms", "1s", "1m0s", "6m0s", "1h0m2.5s"]


@pytest.mark.parametrize(
    ("asked", "tokens", "header"), [(None, 5, "5"), (32_000, 5, "5"), (5, 5, None), (3, 3, None)]
)
async def test_the_ceiling_ends_an_answer_and_says_so(limited, asked, tokens, header):
    server = await limited("{max_tokens: 5}")
    server.engine.script = counting
    create = server.client.chat.completions.with_raw_response.create
    raw = await create(model="chat", messages=HELLO, max_tokens=asked)
    reply = raw.parse()
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (tokens, "length")
    assert raw.headers.get(CEILING_HEADER) == header


async def test_the_other_apis_name_the_ceiling_in_their_own_words(limited):
    server = await limited("{max_tokens: 5}")
    server.engine.script = counting
    async with anthropic.AsyncAnthropic(base_url=server.url, api_key="none") as client:
        message = await client.messages.create(model="chat", messages=HELLO, max_tokens=900)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 5)
    response = await server.client.responses.create(model="chat", input="Hi")
    assert response.incomplete_details.reason == "max_output_tokens"


async def test_a_sequence_past_the_cap_waits_while_other_tenants_run(limited):
    server = await limited("{max_sequences: 1}", max_queue=1)
    server.engine.hangs_after = 1
    first = await server.chat(stream=True)
    await until(lambda: server.engine.steps)
    rivals = [asyncio.create_task(server.chat(**as_key("red-too"))) for _ in range(2)]
    (refused,), (waiting,) = await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
    assert "limit of 1 sequences" in refused.exception().message
    server.engine.hangs_after = None
    await server.chat(**as_key("blue"))
    assert (len(server.engine.requests), waiting.done()) == (2, False)
    await first.close()
    assert (await waiting).choices[0].finish_reason == "stop"


async def test_a_wait_at_the_cap_times_out_unless_the_answer_has_begun(limited):
    server = await limited("{max_sequences: 1}", queue_timeout_s=0.01)
    server.engine.step_s = 0.01
    assert len((await server.chat(n=3)).choices) == 3
    server.engine.hangs_after = server.engine.steps + 1
    async with await server.chat(stream=True):
        with pytest.raises(openai.RateLimitError, match="limit of 1 sequences"):
            await server.chat()


async def test_limits_follow_the_file_and_a_tenant_with_no_key_is_reported(
    limited, quick_keys, tmp_path
):
    server = await limited("")
    (tmp_path / "keys.yaml").write_text(
        KEYS + "tenants: {red: {max_tokens: 1}, bleu: {max_tokens: 1}}\n"
    )
    await until(lambda: "limits for bleu" in (server.service.keys.problem or ""))
    assert (await server.chat()).usage.completion_tokens == 1
