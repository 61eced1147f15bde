"""Each field and option that would change an answer is honoured, or refused by name."""

from dataclasses import asdict

from tests.router.api.conftest import HELLO
from tests.router.api.ollama.conftest import refused
from tests.scripted import counting

SAMPLING = {
    "seed": 7,
    "temperature": 0.3,
    "top_k": 9,
    "top_p": 0.8,
    "min_p": 0.1,
    "typical_p": 0.7,
    "tfs_z": 0.9,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.25,
    "mirostat": 2,
    "mirostat_tau": 4,
    "mirostat_eta": 0.2,
}


async def post(server, **fields):
    return await server.http.post("/api/chat", json={"messages": HELLO, "stream": False} | fields)


async def test_sampling_options_reach_the_engine(server, client):
    loading = {"num_gpu": 1, "num_thread": 8, "use_mmap": True, "num_keep": 4}
    options = SAMPLING | loading | {"repeat_penalty": 1.2}
    await client.chat("chat", HELLO, options=options, keep_alive="5m")
    wanted = SAMPLING | {"repetition_penalty": 1.2}
    assert wanted.items() <= asdict(server.request.sampling).items()


async def test_an_option_beside_options_is_not_lost(server):
    await post(server, temperature=0.1, seed=3, max_tokens=2, options={"temperature": 0.2})
    request = server.request
    assert (request.sampling.temperature, request.sampling.seed, request.max_tokens) == (0.2, 3, 2)


async def test_an_answer_says_why_it_ended(client):
    for options, ending in [
        ({"num_predict": 1}, ("Hello", "length")),
        ({"num_predict": -1}, ("Hello there.", "stop")),
        ({"num_predict": -2, "stop": [" th"]}, ("Hello", "stop")),
    ]:
        reply = await client.generate("chat", "Hi", options=options)
        assert (reply.response, reply.done_reason) == ending


async def test_a_penalty_covers_everything_or_nothing(server, client):
    await client.chat("chat", HELLO, options={"repeat_penalty": 1.2, "repeat_last_n": 0})
    assert server.request.sampling.repetition_penalty == 1
    for name, value in ("repeat_last_n", 64), ("penalize_newline", False):
        assert (await client.chat("chat", HELLO, options={name: value})).done
        options = {name: value, "repeat_penalty": 1.2}
        assert name in await refused(client.chat("chat", HELLO, options=options))


async def test_num_ctx_bounds_the_prompt_and_the_answer(server, client):
    server.engine.script = counting
    reply = await client.chat("chat", HELLO, options={"num_ctx": 50})
    assert (reply.prompt_eval_count + reply.eval_count, reply.done_reason) == (50, "length")
    assert "num_ctx" in await refused(client.chat("chat", HELLO, options={"num_ctx": 8}))
    server.say("Hello")
    await client.chat("chat", HELLO, options={"num_ctx": 10**6})
    assert len(server.request.prompt) + server.request.max_tokens == 2048


async def test_turns_are_dropped_only_on_request(server):
    long = [{"role": "user", "content": "word " * 3000}, {"role": "assistant", "content": "Yes"}]
    reply = await post(server, messages=long + HELLO, stream=True)
    assert (reply.status_code, "2048" in reply.json()["error"]) == (400, True)
    reply = await post(server, messages=long + HELLO, truncate=True)
    assert reply.headers["x-tokenyard-dropped-messages"] == "2"


async def test_what_cannot_be_honoured_is_named(server, client):
    for name in "suffix", "template":
        assert name in await refused(client.generate("chat", "Hi", **{name: "x"}))
    for name, value in [
        ("shift", True),
        ("system", "Be brief."),
        ("tool_choice", "required"),
        ("top_logprobs", 2),
        ("format", "yaml"),
        ("think", "deeply"),
    ]:
        reply = await post(server, **{name: value})
        assert (reply.status_code, name in reply.text) == (400, True)
    assert "think" in await refused(client.chat("chat", HELLO, options={"think": False}))
    for name in "grammar", "logit_bias", "dry_multiplier", "stop":
        odd = {name: [[["no field takes this"]]]}
        for fields in odd, {"options": odd}:
            assert name in (await post(server, **fields)).json()["error"]
    assert not server.engine.requests
