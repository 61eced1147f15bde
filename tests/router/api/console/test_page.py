"""The page as a whole: what it loads, its keys, and its view of the cluster."""

import re

import pytest
from playwright.async_api import expect

from router.status import ClusterSnapshot, Group, Process
from tests.router.api import conftest
from tests.router.api.console.conftest import HOSTILE, begin, give_key, send, visit


async def test_it_stands_alone_and_cannot_parse_markup(page, server):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    await visit(page, server)
    await expect(page.get_by_role("figure")).to_have_count(4)
    paths = {url.removeprefix(server.url) for url in urls}
    modules = {path for path in paths if re.fullmatch(r"/console/\w+\.js", path)}
    assert paths - modules == {"/console", "/v1/models", "/status", "/metrics"}
    policy = (await server.http.get("/console")).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy
    assert policy != (await server.http.get("/console")).headers["content-security-policy"]
    slip = "() => { try { document.body.innerHTML = '<b>'; } catch (error) { return error.name; } }"
    assert await page.evaluate(slip) == "TypeError"


async def test_it_asks_for_a_key_and_shows_what_the_key_allows(page, serve, keys):
    server = await serve(keys)
    await page.goto(f"{server.url}/console")
    await give_key(page, "wrong")
    await expect(page.get_by_role("alert")).to_have_text("This API key is not valid.")
    await give_key(page, "ключ")
    await expect(page.get_by_role("alert")).to_contain_text("ASCII")

    await give_key(page, " Bearer plain ")
    await expect(page.get_by_text("need an operator's key")).to_be_visible()
    await expect(await send(page)).to_contain_text("Hello there.")

    await page.get_by_role("button", name="Forget key").click()
    await give_key(page, "boss")
    await expect(page.get_by_role("article", name="chat")).to_contain_text("ready")
    await page.reload()
    await expect(page.get_by_role("figure")).to_have_count(4)


@pytest.mark.parametrize("mid_answer", [False, True])
async def test_the_next_key_inherits_nothing_of_a_revoked_one(
    page, serve, keys, quick_keys, tmp_path, mid_answer
):
    server = await serve(keys)
    await visit(page, server, "plain")
    await page.get_by_label("System prompt").fill("private rules")
    await send(page, "private question")
    if mid_answer:
        server.engine.hangs_after = server.engine.steps + 1
        await begin(page, "private again")
        await conftest.until(lambda: server.engine.steps == server.engine.hangs_after)
    (tmp_path / "keys.yaml").write_text("keys: [{key: boss, tenant: ops}]")
    await conftest.until(lambda: len(server.service.keys.file.keys) == 1)
    if not mid_answer:
        await begin(page, "private again")
    await expect(page.locator("#gate-problem")).to_contain_text(re.compile("revoked|not valid"))

    server.engine.hangs_after = None
    await give_key(page, "boss")
    await expect(page.get_by_label("Message")).to_be_visible()
    await expect(page.get_by_label("Message")).to_have_value("")
    await expect(await send(page)).to_contain_text("Hello there.")
    assert "private" not in server.prompt + await page.content()


async def test_a_page_of_another_origin_can_call_only_if_it_is_allowed(page, serve):
    site = await serve()
    closed, allowing = await serve(), await serve({"allowed_origins": site.url})
    await page.goto(f"{site.url}/health")
    call = """([url, options]) => fetch(`${url}/v1/completions`,
        {method: "POST", body: '{"prompt": "Hi", "stream": true}', ...options}
    ).then((reply) => reply.headers.get("x-accel-buffering"))"""
    await page.evaluate(call, [closed.url, {"mode": "no-cors"}])
    assert not closed.engine.requests
    preflighted = {"headers": {"authorization": "Bearer none", "content-type": "application/json"}}
    assert await page.evaluate(call, [allowing.url, preflighted]) == "no"


async def test_the_cluster_is_live(page, server, monkeypatch):
    def snapshot(state, **more):
        group = Group((Process("replica-1", state, "c95306845a91c79a", 41),), target=2, **more)
        pool = server.service.config.models[0].pools[0].label
        monkeypatch.setattr(
            conftest, "ClusterSnapshot", lambda: ClusterSnapshot({("chat", pool): group})
        )

    snapshot("ready")
    await visit(page, server)
    model = page.get_by_role("article", name="chat")
    await expect(model).to_contain_text("1 of 2 ready")
    await expect(model.locator("[data-state=degraded]")).to_have_count(2)
    (balancer,) = server.service.models.entries["chat"].served.admission.pools.values()
    balancer.pool.last_loss = "replica-2 at noon"
    await expect(model).to_contain_text("Lost replica-2 at noon.")
    await expect(model.get_by_role("listitem")).to_have_text("replica-1readynode c9530684 · pid 41")
    snapshot("draining", note=HOSTILE)
    await expect(model.get_by_role("listitem")).to_contain_text("draining")
    await expect(model).to_contain_text(HOSTILE)

    await page.context.set_offline(True)
    await expect(page.locator("#pulse")).to_have_text("The server cannot be reached.")
    await expect(page.locator(".stale")).to_have_count(2)
    await page.context.set_offline(False)
    await expect(page.locator(".stale")).to_have_count(0)


async def test_a_pool_shows_its_role_and_tiers_and_only_models_can_be_chosen(page, serve):
    server = await serve(pools=[{"engine": "llamacpp"}, {"engine": "llamacpp", "role": "prefill"}])
    status = (await server.http.get("/status")).json()
    decoding, prefill = status["models"][0]["pools"]
    decoding["cached_tokens"] = {"engine": 4096, "memory": 0, "disk": 1_250_048}
    prefill["cached_tokens"] = None
    await page.route("**/status", lambda route: route.fulfill(json=status))
    await visit(page, server)
    pools = page.locator(".pool")
    await expect(pools.first).to_contain_text("4,096 in the engine · 1,250,048 on disk")
    await expect(pools.first).not_to_contain_text("prefill")
    await expect(pools.last).to_contain_text("llamacpp · prefill only")
    await expect(pools.last).not_to_contain_text("Cached")
    await expect(page.locator("#model option")).to_have_text(["chat"])


async def test_the_charts_show_traffic(page, server):
    await visit(page, server)
    await expect(page.get_by_role("figure")).to_have_count(4)
    await expect(page.get_by_text("peak")).to_have_count(0)
    server.engine.step_s = 0.01
    await server.chat()
    for title in "Tokens a second", "Time to first token", "Time between tokens":
        await expect(page.get_by_role("figure", name=title)).to_contain_text(re.compile(r"peak \d"))
    server.engine.hangs_after = server.engine.steps + 1
    async with await server.chat(stream=True):
        await expect(page.get_by_role("figure", name="Sequences")).to_contain_text("1 running")


def exposition(tokens, fast, slow):
    """Two series of each metric, of which one has labels that look like syntax."""
    lines = ["# TYPE tokenyard_generated_tokens_total counter"]
    for labels in 'model="a"', r'model="b le=\"9\"} 7"':
        lines.append(f"tokenyard_generated_tokens_total{{{labels}}} {tokens:e}")
        for bound, count in [("0.1", fast), ("0.2", fast + slow), ("+Inf", fast + slow)]:
            name = "tokenyard_time_to_first_token_seconds_bucket"
            lines.append(f'{name}{{{labels},le="{bound}"}} {count}')
    return "\n".join(lines)


async def test_rates_and_quantiles_are_of_what_came_between_readings(page, server):
    text = exposition(1000, fast=500, slow=0)
    await page.route("**/metrics", lambda route: route.fulfill(body=text))
    await page.clock.install(time=0)
    await page.clock.pause_at(1)
    await visit(page, server)
    await expect(page.get_by_role("figure")).to_have_count(4)
    text = exposition(1050, fast=502, slow=8)
    await page.clock.run_for(2000)
    await expect(page.get_by_role("figure").first).to_contain_text("50 generated")
    first_token = page.get_by_role("figure", name="Time to first token")
    await expect(first_token).to_contain_text("138 ms median194 ms p95")

    text = exposition(0, fast=0, slow=0)  # The server has restarted.
    await page.clock.run_for(2000)
    await expect(page.get_by_role("figure").first).to_contain_text("– generated")
    await expect(first_token).to_contain_text("– median")


async def test_a_narrow_screen_needs_no_scrolling_sideways(page, server):
    await page.set_viewport_size({"width": 320, "height": 640})
    server.say("x" * 400)
    await visit(page, server)
    answer = await send(page, "y" * 400)
    await answer.get_by_role("button", name="Prompt").click()
    await expect(page.locator(".prompt")).to_be_in_viewport()
    for selector in "html", "#transcript", "#prompt":
        assert await page.locator(selector).evaluate("n => n.scrollWidth <= n.clientWidth")


async def test_a_plain_key_sees_the_true_state_within_a_poll_on_a_phone(page, serve, keys):
    await page.set_viewport_size({"width": 320, "height": 640})
    await visit(page, await serve(keys), "plain")
    pulse = page.locator("#pulse")
    await expect(pulse).to_have_text("connected")
    await page.get_by_label("Tool choice").scroll_into_view_if_needed()
    await page.context.set_offline(True)
    await expect(pulse).to_contain_text("cannot be reached", timeout=10_000)
    await expect(pulse).to_be_in_viewport()
    await page.route("**/v1/models", lambda route: route.fulfill(status=404, body="No route"))
    await page.context.set_offline(False)
    await expect(pulse).to_contain_text("is starting", timeout=10_000)


async def test_a_change_to_the_key_shows_without_a_reload(page, serve, keys, quick_keys, tmp_path):
    (file := tmp_path / "keys.yaml").write_text("keys: [{key: plain, tenant: red, models: []}]")
    server = await serve(keys)
    await page.goto(f"{server.url}/console")
    await give_key(page, "plain")
    await expect(page.get_by_text("This API key may use no model.")).to_be_visible()
    await expect((await send(page)).get_by_role("alert")).to_have_text(
        "This API key may use no model."
    )
    file.write_text("keys: [{key: plain, tenant: red, operator: true}]")
    await expect(page.get_by_role("article", name="chat")).to_be_visible(timeout=10_000)
    file.write_text("keys: [{key: other, tenant: red}]")
    await expect(page.get_by_label("API key")).to_be_visible(timeout=10_000)
