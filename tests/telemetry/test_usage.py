"""A request's tokens are the same in its reply, rate and fair share, the metrics and the log."""

import json
from dataclasses import replace

import pytest

from cluster.protocol.engine import Finish, TokenBatch
from router.api.common.chat_request import ChatRequest
from router.api.openai.handlers import create_chat_completion
from router.fleet.admission import Admission
from router.tenants.rates import Rates
from tests.router.api.conftest import HELLO, until
from tests.scripted import ScriptedEngine, anyone, counting
from tests.telemetry.conftest import Scrape

PROMPT = [1000] * 1000


@pytest.fixture
def charged(monkeypatch):
    """What has been spent of rates, and of fair shares."""
    rate, share, charge = [], [], Admission.charge
    monkeypatch.setattr(Rates, "token_spender", lambda *_: rate.append)
    monkeypatch.setattr(Admission, "charge", lambda *call: share.append(call[-1]) or charge(*call))
    return lambda: (sum(rate), sum(share))


async def counted(server, lines, charged, **fields):
    reply = await server.client.completions.create(**{"model": "chat", "prompt": PROMPT} | fields)
    await until(lines)
    (entry,), seen, usage = lines(), Scrape(await server.http.get("/metrics")), reply.usage
    tokens = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
    kinds = "prompt", "cached", "generated"
    assert tuple(entry[f"{kind}_tokens"] for kind in kinds) == tokens
    assert tuple(seen(f"{kind}_tokens_total") for kind in kinds) == tokens
    assert charged() == (usage.total_tokens, usage.total_tokens)
    return tokens


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"n": 4, "max_tokens": 1}, (1000, 0, 4)),
        ({"best_of": 3, "max_tokens": 2}, (1000, 0, 6)),
        ({"prompt": [PROMPT, PROMPT], "n": 2, "max_tokens": 1}, (2000, 0, 4)),
    ],
)
async def test_a_prompt_counts_once_for_all_its_choices(server, lines, charged, fields, tokens):
    server.engine.script = counting
    assert await counted(server, lines, charged, **fields) == tokens


async def test_a_failover_counts_nothing_twice(server, lines, charged):
    server.engine.dies_after = 3
    served = await server.service.models.open(anyone(), None)
    ((name, balancer),) = served.admission.pools.items()
    spare = ScriptedEngine(vocabulary=server.tokenizer.fingerprint)
    server.engine.script = lambda request: balancer.pool.add(name, spare) and counting(request)
    assert await counted(server, lines, charged, max_tokens=10) == (1000, 0, 10)
    assert len(spare.requests[0].generated) == 3


async def test_media_counts_once_and_tokens_past_a_stop_do_not(server, lines, charged):
    ids, cached = tuple(server.tokenizer.encode_rendered("one two three four")), [96, 32]

    async def generate(_):
        batch = TokenBatch(ids, finish=Finish.LENGTH, media_tokens=64)
        yield replace(batch, cached_tokens=cached.pop())

    server.engine.generate = generate
    assert await counted(server, lines, charged, n=2, stop=" two") == (1064, 32, 4)


async def test_a_handler_needs_no_connection(server):
    context, events = anyone(), []
    context.usage.subscribe(events.append)
    body = ChatRequest(messages=HELLO)
    reply = json.loads((await create_chat_completion(server.service.inference, context, body)).body)
    assert reply["choices"][0]["message"]["content"] == "Hello there."
    assert sum(event.total for event in events) == reply["usage"]["total_tokens"]
