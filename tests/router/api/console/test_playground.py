"""Conversations in the playground, against the scripted engine."""

import json

from playwright.async_api import expect

from tests.router.api.conftest import WEATHER, until
from tests.router.api.console.conftest import HOSTILE, begin, send, visit
from tests.router.api.test_tools import LIMA, OSLO
from tests.router.grammar.walking import allows
from tests.scripted import ScriptedEngine, counting


async def test_reasoning_calls_and_results_go_round(page, server):
    server.say(f"<think>Two cities.</think>Let me look.\n{OSLO}\n{LIMA}")
    await visit(page, server)
    await page.get_by_label("Tools, as JSON").fill(json.dumps(WEATHER["function"]))
    answer = await send(page, "Weather?")
    await expect(answer.locator(".reasoning .text")).to_have_text("Two cities.")
    await expect(answer.locator(".content")).to_have_text("Let me look.")
    await expect(answer.locator(".call .text")).to_contain_text(["Oslo", "Lima"])
    await expect(answer.get_by_role("toolbar")).to_contain_text(OSLO)

    await begin(page, "Too early")
    await expect(page.get_by_role("alert")).to_contain_text("results of the calls")
    await page.get_by_label("Message").clear()
    server.say("Cold and warm.")
    results = page.get_by_label("Result of get_weather")
    await results.first.fill("3 degrees")
    await results.last.fill("24 degrees")
    await page.get_by_role("button", name="Send results").click()
    await expect(page.locator(".answer").last).to_contain_text("Cold and warm.")
    places = [server.prompt.index(text) for text in ("Oslo", "Lima", "3 degrees", "24 degrees")]
    assert places == sorted(places)

    await page.get_by_role("tab", name="Prompt").click()
    await expect(page.locator(".prompt")).to_contain_text("24 degrees")
    assert await page.locator(".prompt").text_content() == server.prompt
    await page.get_by_role("button", name="Prompt").first.click()
    await expect(page.locator(".prompt")).not_to_contain_text("24 degrees")
    await page.get_by_label("Message").fill("And tomorrow?")
    await expect(page.locator(".prompt")).to_contain_text("And tomorrow?")


async def test_every_text_stays_text(page, server):
    text = f"{HOSTILE} 鱻🦜\u2028data: [DONE]"
    call = json.dumps({"name": "get_weather", "arguments": {"city": HOSTILE}})
    await visit(page, server)
    server.say(text)
    answer = await send(page, HOSTILE)
    assert await answer.get_by_role("toolbar").text_content() == text
    await expect(page.locator(".question")).to_have_text(HOSTILE)

    await page.get_by_role("button", name="Add an example tool").click()
    server.say(f"<think>{text}</think>{text}<tool_call>{call}</tool_call>")
    answer = await send(page)
    assert await answer.locator(".reasoning .text").text_content() == text
    assert await answer.locator(".content").text_content() == text
    assert json.loads(await answer.locator(".call .text").text_content()) == {"city": HOSTILE}
    await answer.get_by_role("button", name="Prompt").click()
    await expect(page.locator(".prompt")).to_contain_text(HOSTILE)
    await expect(page.locator("main img, main script")).to_have_count(0)


async def test_settings_reach_the_engine_and_bad_ones_lose_no_message(page, server):
    await visit(page, server)
    for label, bad, cause, good in [
        ("Tools, as JSON", "[{", "not valid JSON", ""),
        ("Tools, as JSON", '{"name": "a b"}', "tools[0].function.name", ""),
        ("Temperature", "7", "Temperature: ", "0.25"),
        ("Seed", str(2**60), "would round", "7"),
    ]:
        await page.get_by_label(label).fill(bad)
        await send(page, "Keep me")
        await expect(page.get_by_role("alert").filter(has_text=cause)).to_be_visible()
        await expect(page.get_by_label("Message")).to_have_value("Keep me")
        await page.get_by_label(label).fill(good)
    await page.get_by_label("System prompt").fill("Be brief.")
    await page.get_by_label("Token limit").fill("2")
    await page.get_by_label("Colour tokens").uncheck()
    answer = await send(page, "Keep me")
    await expect(answer.locator(".content")).to_have_text("Hello there")
    await expect(answer).to_contain_text("cut at the token limit")
    await expect(page.get_by_role("alert")).to_have_count(0)
    (request,) = server.engine.requests
    assert (request.sampling.temperature, request.sampling.seed) == (0.25, 7)
    assert (request.logprobs, request.confidence) == (None, False)
    assert "Be brief." in server.prompt
    assert server.prompt.count("Keep me") == 1


async def test_an_answer_that_breaks_off_says_so_and_joins_no_history(page, serve):
    server = await serve({"limits": {"wake_timeout_s": 0.1}})
    await visit(page, server)
    server.engine.dies_after = 2
    answer = await send(page, "First")
    await expect(answer.get_by_role("alert")).to_be_visible()
    await expect(answer).to_contain_text("Hello")

    chunk = {"choices": [{"delta": {"content": "Half an"}}]}
    await page.route("**/completions", lambda r: r.fulfill(body=f"data: {json.dumps(chunk)}\n\n"))
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator(".answer")).to_contain_text("ended before the answer did")
    await expect(page.get_by_label("Message")).to_have_value("First")
    await page.get_by_role("tab", name="Prompt").click()
    await expect(page.locator(".prompt")).to_contain_text("First")
    await expect(page.locator(".prompt")).not_to_contain_text("Half an")


async def test_stopping_ends_the_work_and_a_new_chat_forgets(page, server):
    await visit(page, server)
    for button in "Stop", "New chat":
        server.engine.script, server.engine.hangs_after = counting, server.engine.steps + 5
        await begin(page, "Count")
        await expect(page.locator(".answer[aria-busy] .token").first).to_be_visible()
        await page.get_by_role("button", name=button).click()
        await until(lambda: not server.engine.running)
        await expect(page.get_by_text("You stopped")).to_have_count(int(button == "Stop"))
    assert server.prompt.count("Count") == 2
    server.engine.hangs_after = None
    server.say("Afresh.")
    await expect(await send(page)).to_contain_text("Afresh.")
    assert "Count" not in server.prompt


async def test_a_double_click_on_send_stops_nothing(page, server):
    await visit(page, server)
    server.engine.step_s = 0.1
    await page.get_by_label("Message").fill("Hello")
    await page.get_by_role("button", name="Send").dblclick(delay=30)
    await expect(page.locator(".answer footer")).to_contain_text("4 tokens")
    await expect(page.get_by_text("You stopped")).to_have_count(0)


async def test_a_reply_stopped_inside_a_call_joins_the_history_as_shown(page, server):
    await visit(page, server)
    await page.get_by_role("button", name="Add an example tool").click()
    server.say(f"Looking.{OSLO}")
    server.engine.hangs_after = 14
    await begin(page, "Weather?")
    await expect(page.locator(".strip .token")).to_have_count(14)
    await page.get_by_role("button", name="Stop").click()
    shown = await page.locator(".strip").text_content()
    server.engine.hangs_after = None
    await send(page, "Go on")
    assert "<tool_call>" in shown
    assert f"assistant\n{shown}<|im_end|>" in server.prompt


async def test_a_tool_in_anthropics_shape_can_be_forced(page, server):
    await visit(page, server)
    tool = {"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}
    await page.get_by_label("Tools, as JSON").fill(json.dumps([tool]))
    await page.get_by_label("Tool choice").select_option(label="Call get_weather")
    await send(page)
    assert '"city"' in server.prompt
    assert not allows(server.request.grammar, "Hello")
    await page.get_by_label("Tool choice").select_option(label="None")
    await send(page)
    assert "get_weather" not in server.prompt


async def test_an_answer_that_failed_over_names_both_replicas(page, server):
    await visit(page, server)
    server.engine.dies_after = 2
    await begin(page, "Hello")
    await until(lambda: server.engine.dead)
    (balancer,) = server.service.models.entries["chat"].served.admission.pools.values()
    balancer.pool.add("replica-2", ScriptedEngine(server.engine.script), server.engine.card)
    await expect(page.locator(".answer footer")).to_contain_text("replica-1, then replica-2")
