"""The console's list of open requests."""

import openai
import pytest
from playwright.async_api import expect

from tests.router.api.console.conftest import HOSTILE, give_key, visit


async def test_an_operator_sees_a_request_as_text_and_stops_it(page, serve, keys):
    server = await serve(keys)
    server.engine.hangs_after, server.client.api_key = 1, "plain"
    stream = await server.chat(stream=True, user=HOSTILE)
    await visit(page, server, "plain")
    await expect(page.get_by_text("need an operator's key")).to_be_visible()
    await expect(page.get_by_role("button", name="Requests")).to_be_hidden()

    await page.get_by_role("button", name="Forget key").click()
    await give_key(page, "boss")
    await page.get_by_role("button", name="Requests").click()
    row = page.get_by_role("row").filter(has_text="running")
    await expect(row).to_contain_text(HOSTILE)
    page.once("dialog", lambda question: question.accept())
    await row.get_by_role("button", name="Stop").click()
    with pytest.raises(openai.APIError, match="An operator stopped"):
        [chunk async for chunk in stream]
    await expect(page.get_by_text("0 open requests.")).to_be_visible()
    await expect(row).to_have_count(0)
