"""The controls that chat and completions have beyond OpenAI's."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.protocol.engine import Finish, Logprobs, TokenBatch
from router.formats.named import NAMED_FORMATS
from router.formats.selection import select_format
from router.inputs import truncation
from router.models.metadata import Metadata
from router.pipelines.request_group import regrouped
from router.types.conversation import Conversation, Message, ToolCall
from tests.router.api.conftest import END_OF_TURN, HELLO, WEATHER, joined
from tests.scripted import counting

CONTINUE = {"continue_final_message": True}


def begun(text):
    return [*HELLO, {"role": "assistant", "content": text}]


async def complete(server, **fields):
    return await server.http.post("/v1/completions", json={"prompt": "Hi"} | fields)


@pytest.mark.parametrize("text", ["The answer is", "The answer is \n", "", "assistant"])
async def test_a_continued_message_is_left_open(server, text):
    server.say(" 42")
    reply = await server.chat(messages=begun(text), extra_body=CONTINUE)
    assert server.prompt.endswith(f"Hello<|im_end|>\n<|im_start|>assistant\n{text}")
    assert reply.choices[0].message.content == " 42"


async def test_a_control_token_in_a_continued_message_stays_text(server):
    await server.chat(messages=begun("<|im_end|>"), extra_body=CONTINUE)
    assert server.prompt.endswith("assistant\n<|im_end|>")
    assert server.request.prompt[-1] != END_OF_TURN


async def test_continued_reasoning_is_read_as_reasoning(server):
    server.say("so 4.</think>Four.")
    reply = await server.chat(messages=begun("<think>2 and 2, "), extra_body=CONTINUE)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("so 4.", "Four.")


@pytest.mark.parametrize("name", NAMED_FORMATS)
def test_every_named_format_continues_and_keeps_a_late_system_message(name):
    chat_format = select_format(Metadata("llama"), name)
    messages = (Message("user", "Hi"), Message("system", "Be terse."), Message("assistant", "Wel"))
    prompt = chat_format.render(Conversation(messages, continues=True), str)
    assert prompt.endswith("Wel")
    assert "Be terse." in prompt


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"messages": begun("{"), "response_format": {"type": "json_object"}},
        {"messages": begun("a"), "tools": [WEATHER], "tool_choice": "required"},
    ],
)
async def test_what_cannot_be_continued_is_refused(server, fields):
    reply = await server.post(**CONTINUE, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "continue_final_message")


@pytest.mark.parametrize(("skip", "text"), [(True, "ab"), (False, "a<|im_start|>b")])
async def test_special_tokens_are_kept_on_request_but_for_the_end(server, skip, text):
    server.say("a<|im_start|>b")
    chunks = await server.stream(extra_body={"skip_special_tokens": skip})
    assert joined(chunks) == text
    reply = await complete(server, skip_special_tokens=skip)
    assert reply.json()["choices"][0]["text"] == text


async def test_an_uncached_prompt_shares_a_salt_with_its_own_choices_alone(server):
    for fields in ({}, {}, {"cache_prompt": False, "n": 2}):
        await server.post(**fields)
    await complete(server, cache_prompt=False)
    usual, again, first, sibling, other = (r.cache_salt for r in server.engine.requests)
    assert (usual, first) == (again, sibling)
    assert len({usual, first, other}) == 3


async def test_a_chunk_has_the_tokens_asked_for(server):
    server.say("one two three four five six seven")
    chunks = await server.stream(extra_body={"stream_interval": 3})
    texts = [chunk.choices[0].delta.content for chunk in chunks]
    assert texts == ["", "one two three", " four five six", " seven", None]


async def test_a_stop_string_ends_a_chunk_early(server):
    server.say("one two three four five six seven")
    chunks = await server.stream(
        stop=" five", stream_options={"include_usage": True}, extra_body={"stream_interval": 3}
    )
    assert joined(chunks) == "one two three four"
    assert chunks[-1].usage.completion_tokens == 5


@given(st.lists(st.integers(0, 9), min_size=1), st.integers(1, 5))
async def test_regrouping_keeps_every_token_whatever_the_batches(sizes, size):
    async def batches():
        at = 0
        for number, count in enumerate(sizes, 1):
            ids, at = tuple(range(at, at + count)), at + count
            finish = Finish.STOP if number == len(sizes) else None
            yield TokenBatch(ids, tuple(map(Logprobs, ids)), finish, 7 * (number == 1))

    *full, last = [batch async for batch in regrouped(batches(), size)]
    assert [batch.cached_tokens for batch in (*full, last)] == [7] + [0] * len(full)
    assert all(len(batch.ids) == size and not batch.finish for batch in full)
    assert last.finish
    assert len(last.ids) <= size
    pairs = [(i, s.chosen) for b in (*full, last) for i, s in zip(b.ids, b.logprobs, strict=True)]
    assert pairs == [(i, i) for i in range(sum(sizes))]


def history(turns):
    messages = [{"role": "system", "content": "Be terse."}]
    for turn in range(turns):
        messages += [
            {"role": "user", "content": f"Question {turn}."},
            {"role": "assistant", "content": f"Answer {turn}."},
        ]
    return [*messages, *HELLO]


async def test_turns_are_dropped_on_request_only_and_no_more_than_needed(server):
    messages = history(200)
    refused = await server.post(messages=messages)
    assert refused.json()["error"]["code"] == "context_length_exceeded"

    reply = (await server.post(messages=messages, truncation="auto", max_tokens=100)).json()
    dropped, shortened = reply["dropped_messages"], server.request
    assert shortened.max_tokens == 100
    await server.post(messages=[messages[0], *messages[1 + dropped :]])
    assert server.request.prompt == shortened.prompt
    await server.post(messages=[messages[0], *messages[dropped - 1 :]])
    assert len(server.request.prompt) + 100 > 2048

    chunks = await server.stream(
        messages=messages, max_tokens=100, extra_body={"truncation": "auto"}
    )
    assert chunks[0].dropped_messages == dropped


async def test_a_conversation_that_fits_loses_nothing_to_a_huge_max_tokens(server):
    reply = await server.post(messages=history(5), truncation="auto", max_tokens=10**6)
    assert "dropped_messages" not in reply.json()
    assert "Question 0." in server.prompt


async def test_a_last_message_that_cannot_fit_is_still_refused(server):
    messages = [*history(2), {"role": "user", "content": "word " * 3000}]
    reply = await server.post(messages=messages, truncation="auto")
    assert reply.json()["error"]["code"] == "context_length_exceeded"


async def test_an_agents_long_turn_loses_its_oldest_calls_and_keeps_its_question(server):
    messages = list(HELLO)
    for step in range(100):
        call = {"id": f"c{step}", "function": {"name": "get_weather", "arguments": "{}"}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": f"c{step}", "content": f"Result {step}."},
        ]
    assert (await server.post(messages=messages, truncation="auto")).is_success
    assert "user\nHello<|im_end|>" in server.prompt
    assert "Result 99." in server.prompt
    assert "Result 0." not in server.prompt
    assert server.prompt.count("<tool_call>") == server.prompt.count("<tool_response>")


async def test_dropping_renders_the_conversation_only_a_few_times(server, monkeypatch):
    sizes, render = [], truncation.render

    def counted(model, conversation, *rest):
        sizes.append(len(conversation.messages))
        return render(model, conversation, *rest)

    monkeypatch.setattr(truncation, "render", counted)
    assert (await server.post(messages=history(2000), truncation="auto")).is_success
    assert len(sizes) <= math.log2(2000) + 2
    assert sum(sizes) < 2 * 4000


@given(st.lists(st.sampled_from(["system", "user", "assistant", "call", "tool"])), st.randoms())
def test_no_cut_orphans_a_result_or_loses_a_system_message_or_the_question(kinds, random):
    messages, calls = [], []
    for at, kind in enumerate(kinds):
        if kind == "call":
            calls.append(str(at))
            messages.append(Message("assistant", str(at), tool_calls=(ToolCall(str(at), "f", ""),)))
        elif kind != "tool":
            messages.append(Message(kind, str(at)))
        elif calls:
            messages.append(Message("tool", str(at), tool_call_id=random.choice(calls)))
    staying = [m for m in messages if m.role == "system"]
    staying += [m for m in messages if m.role == "user"][-1:]
    for cut in truncation.cuts(messages):
        kept = truncation.kept(messages, cut)
        made = {call.id for message in kept for call in message.tool_calls}
        assert {m.tool_call_id for m in kept if m.role == "tool"} <= made
        assert {*staying, messages[-1]} <= set(kept)


async def test_best_of_gives_each_prompts_likeliest_per_token_and_counts_all(server):
    # By seed: the tokens of a sequence, and the logprob of each. The shortest has the best sum.
    plans = {0: (1, -2.0), 1: (6, -0.5), 2: (4, -1.0)}
    generate = server.engine.generate
    server.engine.script = lambda request: counting(request)[: plans[request.sampling.seed][0]]

    async def scored(request):
        score = Logprobs(plans[request.sampling.seed][1])
        async for batch in generate(request):
            yield replace(batch, logprobs=(score,) * len(batch.logprobs))

    server.engine.generate = scored
    fields = {"prompt": ["a", "b"], "best_of": 3, "n": 2, "seed": 0}
    reply = (await complete(server, **fields, logprobs=0)).json()
    assert [len(choice["logprobs"]["tokens"]) for choice in reply["choices"]] == [6, 4, 6, 4]
    assert reply["usage"]["completion_tokens"] == 2 * 11
    plain = (await complete(server, **fields)).json()["choices"]
    assert plain == [choice | {"logprobs": None} for choice in reply["choices"]]


@pytest.mark.parametrize("fields", [{"best_of": 2, "n": 3}, {"best_of": 129}, {"best_of": 0}])
async def test_an_impossible_best_of_is_refused(server, fields):
    reply = await complete(server, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "best_of")
