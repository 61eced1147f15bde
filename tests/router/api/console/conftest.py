"""The console in headless Chromium."""

import shutil

import pytest
from playwright.async_api import async_playwright, expect

# With these, Chromium makes no request of its own.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>&lt; **a**'

expect.set_options(timeout=60_000)


@pytest.fixture
async def page():
    """A test fails if its page throws, or breaks its own security policy."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    faults = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = await browser.new_page(viewport={"width": 1280, "height": 800})
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
        yield page
        await browser.close()
    assert not faults


async def visit(page, server, key=None):
    await page.goto(f"{server.url}/console")
    if key:
        await give_key(page, key)
    await expect(page.get_by_label("Model", exact=True)).to_have_value("chat")


async def give_key(page, key):
    await page.get_by_label("API key").fill(key)
    await page.keyboard.press("Enter")


async def begin(page, text):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


async def send(page, text="Hello"):
    """Send a message, and return its answer once that has ended."""
    await begin(page, text)
    await expect(page.locator(".answer[aria-busy]")).to_have_count(0)
    return page.locator(".answer").last


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys.yaml").write_text(
        "keys: [{key: boss, tenant: ops, operator: true}, {key: plain, tenant: red}]"
    )
    return {"keys_file": str(tmp_path / "keys.yaml")}
