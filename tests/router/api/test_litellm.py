"""LiteLLM's proxy, with the example's settings, in front of the real small model."""

import asyncio
import json
import os
from pathlib import Path

import anthropic
import httpx
import openai
import pytest

from deployments.environment import free_ports
from tests.router.api.conftest import WEATHER, joined

EXAMPLE = Path(__file__).parents[3] / "examples" / "litellm.yaml"
LITELLM = os.environ.get("TOKENYARD_TEST_LITELLM")
MASTER_KEY = "sk-gateway-test-0123456789abcdef"
OFFLINE = {
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

pytestmark = pytest.mark.skipif(
    not LITELLM, reason="TOKENYARD_TEST_LITELLM does not name the litellm command"
)


@pytest.fixture
async def gateway(real_server, tmp_path):
    keys, config, (port,) = tmp_path / "keys.yaml", tmp_path / "litellm.yaml", free_ports(1)
    keys.write_text("keys: [{key: gateway-secret, tenant: gateway}]")
    service = real_server.service
    service.configure(service.config.model_copy(update={"keys_file": str(keys)}))
    config.write_text(EXAMPLE.read_text().replace("http://127.0.0.1:8000", real_server.url))
    env = OFFLINE | {"TOKENYARD_API_KEY": "gateway-secret", "LITELLM_MASTER_KEY": MASTER_KEY}
    flags = ["--config", config, "--host", "127.0.0.1", "--port", str(port)]
    proxy = await asyncio.create_subprocess_exec(LITELLM, *flags, env=env, cwd=tmp_path)
    try:
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
            while not await answers(http):
                assert proxy.returncode is None
                await asyncio.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        if proxy.returncode is None:
            proxy.terminate()
        await proxy.wait()


async def answers(http):
    try:
        return (await http.get("/health/liveliness")).is_success
    except httpx.ConnectError:
        return False


async def test_through_the_gateway(gateway):
    async with openai.AsyncOpenAI(base_url=gateway, api_key=MASTER_KEY, max_retries=0) as client:
        await check_chat(client.chat.completions)
        await check_tool_call(client.chat.completions)
    async with anthropic.AsyncAnthropic(base_url=gateway, api_key=MASTER_KEY) as client:
        await check_messages(client.messages)


async def check_chat(chat):
    fields = {"model": "small", "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    whole = await chat.create(**fields)
    stream = await chat.create(**fields, stream=True, stream_options={"include_usage": True})
    chunks = [chunk async for chunk in stream]
    assert "Paris" in whole.choices[0].message.content
    assert joined(chunks) == whole.choices[0].message.content
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    with pytest.raises(openai.BadRequestError, match="ContextWindowExceededError"):
        await chat.create(model="small", messages=[{"role": "user", "content": " word" * 3000}])


async def check_tool_call(chat):
    city = {"city": {"enum": ["Oslo", "Lima"]}}
    schema = {"type": "object", "properties": city, "required": ["city"]}
    function = {"name": "get_weather", "parameters": schema | {"additionalProperties": False}}
    fields = {"model": "small", "temperature": 0, "max_tokens": 60}
    messages = [{"role": "user", "content": "How warm is Oslo?"}]
    calling = fields | {
        "messages": messages,
        "tools": [{"type": "function", "function": function | {"strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
    }
    whole = await chat.create(**calling)
    async with chat.stream(**calling) as stream:
        streamed = await stream.get_final_completion()
    for choice in whole.choices[0], streamed.choices[0]:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    said = whole.choices[0].message
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "17 degrees"}
    answer = await chat.create(
        **fields, messages=[*messages, said, result], tools=[WEATHER], tool_choice="none"
    )
    assert answer.choices[0].message.content


async def check_messages(messages):
    fields = {"max_tokens": 20, "stop_sequences": ["."], "extra_body": {"temperature": 0}}
    async with messages.stream(model="small-messages", messages=QUESTION, **fields) as stream:
        message = await stream.get_final_message()
    assert message.content[0].text.endswith("Paris")
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ".")
