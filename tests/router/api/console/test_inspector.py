"""Tokens' colours, and what a click on one shows."""

import re

import numpy as np
import pytest
from playwright.async_api import expect

from cluster.protocol.engine import Capability
from tests.models import small_gguf
from tests.router.api.conftest import small_tokenizer
from tests.router.api.console.conftest import send, visit
from tests.scripted import ScriptedEngine
from worker.llamacpp.engine import LlamaCppEngine

QUESTION = "What is the capital of France?"


@pytest.fixture
async def exact_server(serve):
    """Two runs of a quantized model differ by too much to be compared."""
    engine = LlamaCppEngine(small_gguf("f32"), context_length=512, max_sequences=1, threads=1)
    yield await serve(engine=engine, slots=1)
    await engine.close()


async def shares(locator, name):
    read = f"nodes => nodes.map(node => Number(node.style.getPropertyValue('{name}')))"
    return np.array(await locator.evaluate_all(read))


async def test_a_token_shows_what_the_model_computed_for_it(page, exact_server):
    body = {
        "messages": [{"role": "user", "content": QUESTION}],
        "temperature": 0,
        "max_tokens": 6,
        "outputs": ["confidence", "scores", "attention"],
        "top": 1,
    }
    steps = (await exact_server.http.post("/v1/inspect", json=body)).json()["tokens"]
    await visit(page, exact_server)
    await page.get_by_label("Temperature").fill("0")
    await page.get_by_label("Token limit").fill("6")
    tokens = (await send(page, QUESTION)).locator(".token")
    assert await tokens.all_text_contents() == [step["text"] for step in steps]
    doubt = [(1 - step["confidence"]) / 0.4 for step in steps]
    assert await shares(tokens, "--heat") == pytest.approx(doubt, abs=0.02)

    await tokens.first.focus()
    for key in "End", "ArrowLeft", "ArrowRight", "Enter":
        await page.keyboard.press(key)
    step = steps[-1]
    assert step["text"] == " Paris"
    chosen = page.get_by_role("region", name="Alternatives").locator(".chosen")
    await expect(chosen).to_contain_text("␣Paris")
    assert await shares(chosen, "--share") == pytest.approx([step["scores"][0]["value"]], abs=0.02)
    lens = page.get_by_role("region", name="Logit lens").get_by_role("listitem")
    await expect(lens).to_have_count(30)
    await expect(lens.first).not_to_contain_text("Paris")
    await expect(lens.last).to_contain_text("29␣Paris")

    attention = page.get_by_role("region", name="Attention")
    await expect(attention.locator(".text")).to_contain_text(re.compile(r"of France is$"))

    async def check_attention(weights):
        heats = await shares(attention.locator(".token"), "--heat")
        assert heats[1:] == pytest.approx(weights[1:] / weights[1:].max(), abs=0.02)

    await check_attention(np.mean(step["attention"], axis=(0, 1)))
    await attention.get_by_label("Layer").select_option(label="20")
    await attention.get_by_label("Head").select_option(label="3")
    await check_attention(np.array(step["attention"][20][3]))

    await page.get_by_role("tab", name="Token").press("Home")
    await page.get_by_label("Layers to inspect").fill("3, 29")
    await tokens.last.click()
    await expect(lens.locator(".layer")).to_have_text(["3", "29"])


@pytest.mark.parametrize("lacking", [Capability.CONFIDENCE, Capability.ATTENTION])
async def test_an_engine_that_cannot_inspect_is_named_as_the_cause(page, serve, lacking):
    engine = ScriptedEngine(
        vocabulary=small_tokenizer().fingerprint, capabilities=frozenset(Capability) - {lacking}
    )
    await visit(page, await serve(engine=engine))
    answer = await send(page)
    await expect(answer.get_by_role("toolbar")).to_have_text("Hello there.")
    await expect(answer.get_by_text("not coloured")).to_have_count(int(lacking == "confidence"))
    await answer.locator(".token").first.click()
    await expect(page.get_by_role("region", name="Alternatives")).to_contain_text("Hello60.7%")
    await expect(page.get_by_role("alert")).to_contain_text(re.compile(rf"lens\. .*{lacking}"))


async def test_a_key_that_may_not_inspect_is_named_as_the_cause(page, serve, keys):
    await visit(page, await serve(keys), key="plain")
    await (await send(page)).locator(".token").first.click()
    await expect(page.get_by_role("alert")).to_contain_text(re.compile(r"key.*inspect"))
