"""When a model's tokenizer and format are loaded, and whom that holds up."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from cluster.config.schema import Config
from router.models.model import Model
from tests.router.api.conftest import until


def reload(server, *others, **changes):
    chat = server.service.config.models[0].model_dump() | changes
    server.service.configure(Config.model_validate({"models": [chat, *others]}))


async def test_slow_downloads_hold_up_no_other_model(server, monkeypatch):
    await server.chat()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(5))  # As under Serve.
    began, done = [], threading.Event()
    monkeypatch.setattr(Model, "load", lambda config: began.append(config) or done.wait(60))
    try:
        reload(server, *({"name": f"slow-{n}", "source": f"acme/{n}"} for n in range(8)))
        await until(lambda: len(began) == 8)
        assert (await server.chat()).choices[0].message.content == "Hello there."
    finally:
        reload(server)
        done.set()


async def test_only_an_edit_of_its_text_loads_a_model_again(server, monkeypatch):
    await server.chat()
    admission, loads, load = server.service.fleet.admissions["chat"], [], Model.load
    monkeypatch.setattr(Model, "load", lambda config: loads.append(config) or load(config))
    reload(server, aliases=["other"], pools=[{"replicas": {"min": 1, "max": 4}}])
    assert (await server.chat(model="other")).model == "chat"
    assert not loads
    reload(server, chat_format="alpaca")
    await server.chat()
    assert "### Instruction" in server.prompt
    assert (len(loads), server.service.fleet.admissions["chat"]) == (1, admission)
