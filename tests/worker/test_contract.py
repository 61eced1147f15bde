"""The promises of `cluster/protocol/engine.py`, on every engine. Choose with -k.

transformers is the reference. The router's tests rely on the scripted engine, so that one keeps
the promises that depend on no model, which are marked `any_engine`.

Each engine starts once, so the test that closes it comes last.
"""

import asyncio
import json
import math
import shutil
from collections import Counter
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import pytest_asyncio

from cluster.errors import (
    ContextLengthError,
    EngineError,
    RequestError,
    TokenyardError,
    UnavailableError,
)
from cluster.protocol.engine import (
    MAX_TOP_LOGPROBS,
    Adapter,
    Capability,
    Finish,
    GenerateRequest,
    Sampling,
)
from cluster.protocol.inspection import Inspection
from cluster.protocol.media import Placed
from cluster.protocol.vocabulary import fingerprint
from tests.models import small_folder, small_gguf
from tests.pictures import audio_media, drawing, image_media
from tests.scripted import ScriptedEngine
from tests.tiny_adapters import write_adapter
from tests.worker import engines
from tests.worker.engines import Answer, run

pytestmark = pytest.mark.asyncio(loop_scope="module")

CONTEXT = 1024
SEQUENCES = 4
ADAPTERS = 2
SIZES = {"context_length": CONTEXT, "max_sequences": SEQUENCES, "max_adapters": ADAPTERS}
TOLERANCE = 0.06  # In logprob. llama.cpp keeps its KV cache in half precision.
GREEDY = Sampling(temperature=0)
END_OF_TEXT, START_OF_TURN, END_OF_TURN = 0, 1, 2  # The last is the tokenizer's EOS.
COUNTING = "1, 2, 3, 4, 5,"
STORY = "Once upon a time"
QUIZ = (
    "<|im_start|>system\nAnswer briefly.<|im_end|>\n"
    "<|im_start|>user\nWhat is the capital of Italy?<|im_end|>\n"
    "<|im_start|>assistant\nRome.<|im_end|>\n"
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n"
    "<|im_start|>assistant\n"
)
PERSON = {
    "type": "object",
    "properties": {"name": {"enum": ["Ada Lovelace", "Alan Turing"]}, "alive": {"type": "boolean"}},
    "required": ["name", "alive"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
PERSON_GRAMMAR = f"start: %json {json.dumps(PERSON)}"


async def start_llamacpp():
    from worker.llamacpp.engine import LlamaCppEngine

    return await asyncio.to_thread(LlamaCppEngine, small_gguf("f32"), **SIZES, threads=1)


async def start_vllm():
    return await engines.start_vllm(small_folder(), **SIZES, max_lora_rank=8)


async def start_scripted():
    offered = frozenset({Capability.PROMPT_LOGPROBS, Capability.CONFIDENCE, Capability.LOGIT_BIAS})
    return ScriptedEngine(context_length=CONTEXT, step_s=0.001, capabilities=offered)


ENGINES = {"llamacpp": ("llama_cpp", start_llamacpp), "vllm": ("vllm", start_vllm)}
any_engine = pytest.mark.any_engine


def pytest_generate_tests(metafunc):
    scripted = ["scripted"] if metafunc.definition.get_closest_marker("any_engine") else []
    metafunc.parametrize("engine", [*ENGINES, *scripted], indirect=True, scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(request):
    package, start = ENGINES.get(request.param, (None, start_scripted))
    if package and find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    started = await start()
    yield started
    await started.close()


@pytest.fixture(scope="module")
def tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(small_folder() / "tokenizer.json"))


@pytest.fixture(scope="module")
def reference():
    """Row i holds transformers' logits for the token after ids[i]."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # On busy cores, threads that wait for each other are far slower.
    model = AutoModelForCausalLM.from_pretrained(small_folder(), dtype=torch.float32)

    @torch.no_grad()
    def logits(ids):
        return model(torch.tensor([ids])).logits[0]

    return logits


@pytest.fixture
def ask(tokenizer):
    def build(text, max_tokens=8, sampling=GREEDY, **fields):
        return GenerateRequest(
            "test", tuple(tokenizer.encode(text).ids), max_tokens, sampling, **fields
        )

    return build


async def needs(engine, *capabilities):
    if lacking := set(capabilities) - (await engine.info()).capabilities:
        pytest.skip(f"this engine does not claim {', '.join(lacking)}")


def assert_logprobs(positions, ids, logits, count):
    for position, token, row in zip(positions, ids, logits.log_softmax(-1), strict=True):
        assert position.chosen == pytest.approx(row[token].item(), abs=TOLERANCE)
        values = [value for _, value in position.top]
        assert values == sorted(values, reverse=True)
        assert values == pytest.approx(row.topk(count).values.tolist(), abs=TOLERANCE)
        assert values == pytest.approx([row[id_].item() for id_, _ in position.top], abs=TOLERANCE)


def output_logits(reference, request, answer):
    return reference([*request.prompt, *answer.ids])[len(request.prompt) - 1 : -1]


async def test_info(engine, tokenizer):
    info = await engine.info()
    vocabulary = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    assert info.engine in ENGINES
    assert info.context_length == CONTEXT
    assert info.vocabulary == fingerprint(vocabulary)
    # Other tests skip what an engine does not claim, and vLLM drops what fails its trial.
    everywhere = {"grammar", "grammar_logprobs", "exact_resume", "min_p", "logit_bias"}
    assert info.capabilities >= everywhere | {"prompt_logprobs", "adapters", "logits", "targets"}
    await engine.check_health()


# Finishing


async def test_greedy_text(engine, ask, tokenizer):
    answer = await run(engine, ask(COUNTING, 9))
    assert tokenizer.decode(answer.ids) == " 6, 7, 8,"
    assert answer.finish is Finish.LENGTH


async def test_the_end_of_turn_stops_only_if_asked_to(engine, ask, tokenizer):
    request = ask(QUIZ, 10, stop_ids=frozenset({END_OF_TURN}))
    stopped = await run(engine, request)
    assert tokenizer.decode(stopped.ids) == "Paris."
    assert (stopped.ids[-1], stopped.finish) == (END_OF_TURN, Finish.STOP)

    longer = replace(request, stop_ids=frozenset(), max_tokens=len(stopped.ids) + 2)
    unstopped = await run(engine, longer)
    assert (unstopped.ids[:-2], unstopped.finish) == (stopped.ids, Finish.LENGTH)


@pytest.mark.parametrize("max_tokens", [5, 20])
async def test_any_id_can_stop_even_as_the_last_allowed(engine, ask, tokenizer, max_tokens):
    stop_ids = frozenset({tokenizer.token_to_id("7"), END_OF_TEXT})
    answer = await run(engine, ask(COUNTING, max_tokens, stop_ids=stop_ids))
    assert (tokenizer.decode(answer.ids), answer.finish) == (" 6, 7", Finish.STOP)


@any_engine
async def test_a_sequence_can_fill_the_context(engine):
    answer = await run(
        engine, GenerateRequest("full", tuple(range(100, 100 + CONTEXT - 2)), 2, GREEDY)
    )
    assert answer.finish is Finish.LENGTH


@any_engine
async def test_a_stop_id_is_sent_and_ends_the_sequence(engine, ask):
    whole = await run(engine, ask(STORY, 4))
    stopped = await run(engine, ask(STORY, 4, stop_ids=frozenset({whole.ids[1]})))
    assert (stopped.ids, stopped.finish) == (whole.ids[:2], Finish.STOP)


# Sampling


async def test_a_seed_fixes_the_answer_in_any_company(engine, ask):
    seeds = [7, 8, 0, 2**63 - 1]
    alone = await run(engine, ask(STORY, 12, Sampling(seed=7, temperature=1.5)))
    together = await asyncio.gather(
        *(run(engine, ask(STORY, 12, Sampling(seed=seed, temperature=1.5))) for seed in seeds)
    )
    assert together[0].ids[:4] == alone.ids[:4]  # Later, rounding in a batch may part them.
    assert len({answer.ids for answer in together}) == len(seeds)
    again = await run(engine, ask(STORY, 12, Sampling(seed=7, temperature=1.5)))
    assert again.ids == alone.ids


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
async def test_the_tightest_cut_is_greedy(engine, ask, tokenizer, cut):
    answer = await run(engine, ask(COUNTING, 6, Sampling(seed=1, temperature=2, **cut)))
    assert tokenizer.decode(answer.ids) == " 6, 7,"


async def test_top_k_samples_among_the_best(engine, ask, reference):
    request = ask(STORY, 12, Sampling(seed=3, temperature=2, top_k=3))
    answer = await run(engine, request)
    rows = list(zip(answer.ids, output_logits(reference, request, answer), strict=True))
    assert all(row[token] >= row.topk(3).values[-1] - TOLERANCE for token, row in rows)
    assert any(token != row.argmax() for token, row in rows)


async def test_bias_forces_and_bans(engine, ask):
    (best,) = (await run(engine, ask(COUNTING, 1))).ids
    banned = await run(engine, ask(COUNTING, 1, replace(GREEDY, logit_bias={best: -100})))
    forced = await run(engine, ask(COUNTING, 3, Sampling(top_k=1, logit_bias={1234: 100})))
    assert banned.ids != (best,)
    assert forced.ids == (1234,) * 3


@pytest.mark.parametrize(
    "penalty",
    [{"repetition_penalty": 1.8}, {"presence_penalty": 2.0}, {"frequency_penalty": 2.0}],
    ids=str,
)
async def test_penalties_follow_their_formulas(engine, ask, reference, penalty):
    sampling = replace(GREEDY, **penalty)
    request = ask("The cat sat on the mat. The cat sat on the", 20, sampling)
    answer = await run(engine, request)
    rows = output_logits(reference, request, answer)
    assert answer.ids != tuple(rows.argmax(-1).tolist())
    for index, (token, row) in enumerate(zip(answer.ids, rows.clone(), strict=True)):
        for seen in {*request.prompt, *answer.ids[:index]}:
            row[seen] *= sampling.repetition_penalty ** (-1 if row[seen] > 0 else 1)
        for seen, count in Counter(answer.ids[:index]).items():
            row[seen] -= sampling.presence_penalty + count * sampling.frequency_penalty
        assert row[token] >= row.max() - TOLERANCE


# Logprobs


@pytest.mark.parametrize("count", [0, 3, MAX_TOP_LOGPROBS])
async def test_logprobs_are_raw(engine, ask, reference, count):
    sampling = Sampling(
        seed=5, temperature=0.6, top_k=5, repetition_penalty=1.3, logit_bias={1234: 22}
    )
    request = ask(STORY, 6, sampling, logprobs=count)
    answer = await run(engine, request)
    assert 1234 in answer.ids
    assert_logprobs(answer.logprobs, answer.ids, output_logits(reference, request, answer), count)


async def test_logprobs_are_raw_under_a_grammar(engine, ask, reference):
    asked = ask(STORY, 3, logprobs=2, grammar="start: /[0-9]{20}/")
    answer = await run(engine, asked)
    assert_logprobs(answer.logprobs, answer.ids, output_logits(reference, asked, answer), 2)


async def test_prompt_logprobs_cover_a_cached_prompt_too(engine, ask, reference):
    await needs(engine, Capability.PROMPT_LOGPROBS)
    request = ask("The quick brown fox jumps over the lazy dog. " * 5, 2)
    assert (await run(engine, request)).batches[0].prompt_logprobs == ()
    answer = await run(engine, replace(request, prompt_logprobs=2))
    logits = reference(list(request.prompt))[:-1]
    assert_logprobs(answer.batches[0].prompt_logprobs, request.prompt[1:], logits, 2)


@any_engine
async def test_a_prompt_of_one_token_has_no_logprobs(engine):
    await needs(engine, Capability.PROMPT_LOGPROBS)
    answer = await run(engine, GenerateRequest("one", (1234,), 1, GREEDY, prompt_logprobs=1))
    assert answer.batches[0].prompt_logprobs == ()


# Scheduling


async def test_a_shared_prefix_comes_from_the_cache(engine, ask):
    prefix = "Seven herons waded through the cold marsh at dawn. " * 8
    request = ask(prefix + COUNTING, 6)
    first, again = await run(engine, request), await run(engine, request)
    other = await run(engine, ask(prefix + STORY, 1))
    assert first.batches[0].cached_tokens == 0
    assert 64 <= again.batches[0].cached_tokens <= len(request.prompt)
    assert 64 <= other.batches[0].cached_tokens <= len(ask(prefix).prompt)
    assert again.ids == first.ids


async def test_only_the_same_salt_shares_a_prefix(engine, ask):
    request = ask("Nine otters slid down the muddy bank at dusk. " * 6, 1)
    cached = [
        (await run(engine, replace(request, cache_salt=salt))).batches[0].cached_tokens
        for salt in ("a", "a", "b", "")
    ]
    assert [count > 0 for count in cached] == [False, True, False, False]


@any_engine
async def test_load_follows_the_work(engine, ask):
    before = engine.load()
    async with aclosing(engine.generate(ask(STORY, 600))) as stream:
        received = 0
        while received < 4:
            received += len((await anext(stream)).ids)
        during = engine.load()
    assert during.progress >= before.progress + 3
    assert 0 < during.kv_usage < 1


async def test_more_requests_than_sequences_keep_apart(engine, ask, reference):
    requests = [
        ask(f"{start}, {start + 1}, {start + 2},", 3 + start % 5)
        for start in range(11, 11 + 2 * SEQUENCES + 1)
    ]
    answers = await asyncio.gather(*(run(engine, request) for request in requests))
    for request, answer in zip(requests, answers, strict=True):
        for token, row in zip(answer.ids, output_logits(reference, request, answer), strict=True):
            assert row[token] >= row.max() - TOLERANCE


@any_engine
async def test_a_slow_reader_gets_larger_batches(engine, ask):
    request = ask(COUNTING, 12, logprobs=1)
    async with aclosing(engine.generate(request)) as slow:
        first = await anext(slow)
        # This one starts later and is longer, so the first has ended when it does.
        prompt_reader = await run(engine, replace(request, id="other", max_tokens=14))
        answer = Answer([first, *[batch async for batch in slow]])
    assert len(answer.batches) <= 2
    assert (answer.ids, answer.finish) == (prompt_reader.ids[:12], Finish.LENGTH)
    assert len(answer.logprobs) == 12


@pytest.mark.parametrize("how", ["close", "cancel"])
@any_engine
async def test_leaving_frees_the_sequence(engine, ask, how):
    async def read_on(stream):
        async for _ in stream:
            pass

    async with AsyncExitStack() as stack:
        clock, *others = streams = [
            await stack.enter_async_context(
                aclosing(engine.generate(replace(ask(STORY, 600), id=f"long-{number}")))
            )
            for number in range(SEQUENCES)
        ]
        for stream in streams:
            await anext(stream)
        for stream in others:
            if how == "close":
                await stream.aclose()
            else:
                reader = asyncio.create_task(read_on(stream))
                await asyncio.sleep(0)
                reader.cancel()
                await asyncio.wait([reader])
        # Were the others still running, this would wait for the oldest stream to end.
        await run(engine, ask(COUNTING, 2))
        assert (await anext(clock)).finish is None


# Grammars


@pytest.mark.parametrize("stop_ids", [{END_OF_TURN}, {END_OF_TEXT}, set()], ids=str)
async def test_a_complete_grammar_stops_the_sequence(engine, ask, tokenizer, stop_ids):
    request = ask(STORY, 40, Sampling(seed=2), grammar=PERSON_GRAMMAR, stop_ids=frozenset(stop_ids))
    answer = await run(engine, request)
    text = tokenizer.decode([t for t in answer.ids if t not in stop_ids], skip_special_tokens=False)
    assert json.loads(text).keys() == {"name", "alive"}
    assert answer.finish is Finish.STOP


@pytest.mark.parametrize("stop", ["<|im_end|>", "<|endoftext|>", "7"])
async def test_a_stop_id_waits_until_the_grammar_may_end(engine, ask, tokenizer, stop):
    stop_id = tokenizer.token_to_id(stop)
    eager = replace(GREEDY, logit_bias={stop_id: 100})
    request = ask(COUNTING, 10, eager, grammar="start: /[0-9]{3,}/", stop_ids=frozenset({stop_id}))
    answer = await run(engine, request)
    assert (len(answer.ids), answer.ids[-1], answer.finish) == (4, stop_id, Finish.STOP)


async def test_a_grammar_adds_no_eos_of_its_own(engine, ask, tokenizer):
    eager = replace(GREEDY, logit_bias={END_OF_TURN: 100})
    answer = await run(engine, ask(COUNTING, 5, eager, grammar="start: /[0-9]+/"))
    assert tokenizer.decode(answer.ids, skip_special_tokens=False).isdigit()
    assert answer.finish is Finish.LENGTH


async def test_a_grammar_can_name_special_tokens(engine, ask, tokenizer):
    grammar = f'start: <[{START_OF_TURN}]> "é" body\nbody: %json {{"const": 42}}'
    answer = await run(engine, ask(STORY, 12, grammar=grammar))
    assert tokenizer.decode(answer.ids, skip_special_tokens=False) == "<|im_start|>é42"
    assert answer.finish is Finish.STOP


# Resuming


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"sampling": replace(GREEDY, repetition_penalty=1.8)},
        {"sampling": replace(GREEDY, presence_penalty=2.0, frequency_penalty=2.0)},
        {"grammar": PERSON_GRAMMAR},
        {"grammar": PERSON_GRAMMAR, "sampling": replace(GREEDY, frequency_penalty=2.0)},
    ],
    ids=["plain", "repetition", "counts", "grammar", "grammar-and-counts"],
)
async def test_resuming_continues_the_same_answer(engine, ask, fields):
    if fields:
        await needs(engine, Capability.EXACT_RESUME)
    request = ask("The cat sat on the mat. The cat sat on the", 20, logprobs=0, **fields)
    whole = await run(engine, request)
    for cut in (len(whole.ids) // 2, len(whole.ids) - 1):
        rest = await run(engine, replace(request, generated=whole.ids[:cut]))
        assert (rest.ids, rest.finish) == (whole.ids[cut:], whole.finish)
        expected = [position.chosen for position in whole.logprobs[cut:]]
        assert [it.chosen for it in rest.logprobs] == pytest.approx(expected, abs=TOLERANCE)


@any_engine
async def test_resuming_sends_only_what_follows(engine, ask):
    request = ask(COUNTING, 6, logprobs=0)
    whole = await run(engine, request)
    rest = await run(engine, replace(request, generated=whole.ids[:4]))
    assert (rest.ids, rest.finish) == (whole.ids[4:], Finish.LENGTH)


async def test_resuming_after_a_complete_grammar_only_finishes(engine, ask, tokenizer):
    await needs(engine, Capability.EXACT_RESUME)
    generated = tuple(tokenizer.encode("42").ids)
    answer = await run(engine, ask(STORY, grammar='start: "42"', generated=generated))
    assert (answer.ids, answer.finish) == ((), Finish.STOP)


# Inspecting

FROM_LOGITS = frozenset({"logits", "scores", "score", "confidence"})


def confidence_of(row, temperature):
    scores = (row.double() / temperature).softmax(-1)
    return 1 + scores.xlogy(scores).sum().item() / math.log(len(row))


@pytest.mark.parametrize("temperature", [0, 0.7])
async def test_an_inspection_reports_the_raw_distribution(engine, ask, reference, temperature):
    await needs(engine, *FROM_LOGITS)
    sampling = Sampling(seed=4, temperature=temperature, top_k=5, repetition_penalty=1.3)
    plain = ask(STORY, 5, sampling)
    request = replace(plain, inspection=Inspection(FROM_LOGITS))
    answer = await run(engine, request)
    assert answer.ids == (await run(engine, plain)).ids
    rows = output_logits(reference, request, answer)
    for token, inspected_token, row in zip(answer.ids, answer.inspected_tokens, rows, strict=True):
        scores = (row / (temperature or 1)).softmax(-1).numpy()
        assert abs(inspected_token.logits.values - row.numpy()).max() < 2 * TOLERANCE
        assert abs(inspected_token.scores.values - scores).max() < TOLERANCE / 2
        assert inspected_token.score == inspected_token.scores.values[token]
        assert inspected_token.confidence == pytest.approx(
            confidence_of(row, temperature or 1), abs=0.01
        )


@pytest.mark.parametrize("done", [0, 3])
async def test_targets_are_fed_and_scored(engine, ask, reference, done):
    await needs(engine, "targets", "loss", "logits")
    targets = (*ask(" there were 7 purple").prompt, END_OF_TURN, 1234)
    inspection = Inspection(frozenset({"loss", "logits"}), targets, top=2)
    sampling = Sampling(top_k=1, frequency_penalty=1)
    request = ask(STORY, len(targets), sampling, inspection=inspection, generated=targets[:done])
    answer = await run(engine, request)
    assert (answer.ids, answer.finish) == (targets[done:], Finish.LENGTH)
    rows = reference([*request.prompt, *targets])[len(request.prompt) - 1 + done : -1]
    for token, inspected_token, row in zip(answer.ids, answer.inspected_tokens, rows, strict=True):
        assert inspected_token.loss == pytest.approx(
            -row.log_softmax(-1)[token].item(), abs=TOLERANCE
        )
        assert inspected_token.logits.values == pytest.approx(
            row.topk(2).values.tolist(), abs=TOLERANCE
        )
        assert inspected_token.scores is None


async def test_confidence_comes_beside_logprobs_in_any_company(engine, ask, reference):
    await needs(engine, "confidence")
    requests = [
        ask(COUNTING, 3),
        ask(STORY, 6, Sampling(seed=1, temperature=0.5), logprobs=2, confidence=True),
        ask(STORY, 4, logprobs=2),
        ask(QUIZ, 7, Sampling(seed=2), logprobs=2, confidence=True, grammar="start: /[0-9]{20}/"),
    ]
    answers = await asyncio.gather(*(run(engine, request) for request in requests))
    for request, answer in zip(requests[1:], answers[1:], strict=True):
        rows, temperature = output_logits(reference, request, answer), request.sampling.temperature
        assert_logprobs(answer.logprobs, answer.ids, rows, 2)
        expected = [confidence_of(row, temperature) if request.confidence else None for row in rows]
        assert [it.confidence for it in answer.logprobs] == pytest.approx(expected, abs=0.01)


async def test_confidence_survives_a_resume(engine, ask):
    await needs(engine, "confidence", "exact_resume")
    request = ask(STORY, 6, replace(GREEDY, presence_penalty=2.0), logprobs=0, confidence=True)
    whole = await run(engine, request)
    rest = await run(engine, replace(request, generated=whole.ids[:3]))
    expected = [it.confidence for it in whole.logprobs[3:]]
    assert [it.confidence for it in rest.logprobs] == pytest.approx(expected, abs=0.01)


# Adapters


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """One more than an engine has room for."""
    folder = tmp_path_factory.mktemp("adapters")
    kinds = [{}, {"targets": ("q_proj", "v_proj"), "strength": 0.08}, {"use_rslora": True}]
    return [
        Adapter(str(write_adapter(folder / str(seed), small_folder(), seed=seed, **kind)))
        for seed, kind in enumerate({"strength": 0.03} | kind for kind in kinds)
    ]


def peft_logits(adapter, ids):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(small_folder(), dtype=torch.float32)
    with torch.no_grad():
        return PeftModel.from_pretrained(base, adapter.source)(torch.tensor([ids])).logits[0]


async def test_more_adapters_than_fit_each_match_peft(engine, ask, reference, adapters):
    await needs(engine, Capability.ADAPTERS)
    plain = ask(STORY, 5, logprobs=2)
    base, *answers = await asyncio.gather(
        *(run(engine, replace(plain, adapter=adapter)) for adapter in (None, *adapters))
    )
    assert_logprobs(base.logprobs, base.ids, output_logits(reference, plain, base), 2)
    for adapter, answer in zip(adapters, answers, strict=True):
        rows = output_logits(partial(peft_logits, adapter), plain, answer)
        assert_logprobs(answer.logprobs, answer.ids, rows, 2)
        unadapted = output_logits(reference, plain, answer)
        assert (rows.log_softmax(-1) - unadapted.log_softmax(-1)).abs().max() > 10 * TOLERANCE


async def test_an_inspection_sees_the_adapter(engine, ask, adapters):
    await needs(engine, Capability.ADAPTERS, "logits")
    request = ask(STORY, 1, adapter=adapters[0], inspection=Inspection(frozenset({"logits"})))
    (inspected_token,) = (await run(engine, request)).inspected_tokens
    expected = peft_logits(adapters[0], request.prompt)[-1].numpy()
    assert abs(inspected_token.logits.values - expected).max() < 2 * TOLERANCE


async def test_only_the_same_adapter_shares_a_prefix(engine, ask, adapters):
    await needs(engine, Capability.ADAPTERS)
    request = ask("Five badgers dug under the old stone wall. " * 4, 1)
    cached = [
        (await run(engine, replace(request, adapter=adapter))).batches[0].cached_tokens
        for adapter in (None, adapters[0], adapters[0], adapters[1])
    ]
    assert [count > 0 for count in cached] == [False, False, True, False]


async def test_busy_adapters_do_not_keep_another_out(engine, ask, adapters):
    await needs(engine, Capability.ADAPTERS)
    *busy, late = adapters

    async def begun(adapter):
        stream = engine.generate(ask(COUNTING, 6, adapter=adapter))
        await anext(stream)
        return stream

    async def never_idle(stream, adapter):
        """Each request is sent before the one ahead of it is read to its end."""
        for _ in range(10):
            if waiter.done():
                break
            following = asyncio.create_task(begun(adapter))
            await asyncio.sleep(0)
            _ = [batch async for batch in stream]
            stream = await following
        served = waiter.done()
        await stream.aclose()
        return served

    streams = [await begun(adapter) for adapter in busy]
    waiter = asyncio.create_task(run(engine, ask(COUNTING, 1, adapter=late)))
    assert all(await asyncio.gather(*map(never_idle, streams, busy)))
    assert (await waiter).finish is Finish.LENGTH


@pytest.mark.parametrize("fault", ["absent", "cut", "dora", "narrower", "wider", "deeper"])
async def test_a_broken_adapter_fails_alone_until_mended(engine, ask, tokenizer, tmp_path, fault):
    await needs(engine, Capability.ADAPTERS)
    other_base = {
        "narrower": {"hidden_size": 288},
        "wider": {"hidden_size": 1152},
        "deeper": {"num_hidden_layers": 31},
    }
    config = json.loads((small_folder() / "config.json").read_text()) | other_base.get(fault, {})
    (tmp_path / "config.json").write_text(json.dumps(config))
    folder = tmp_path / "adapter"
    if fault != "absent":
        write_adapter(folder, tmp_path, use_dora=fault == "dora")
    if fault == "cut":
        weights = folder / "adapter_model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-100])

    good = ask(COUNTING, 3)
    bad = replace(good, max_tokens=1, adapter=Adapter(str(folder)))
    answer, failure = await asyncio.gather(
        run(engine, good), run(engine, bad), return_exceptions=True
    )
    assert isinstance(failure, EngineError)
    assert str(failure).startswith(f"The adapter {folder} did not load: ")
    assert "\n" not in str(failure)
    assert tokenizer.decode(answer.ids) == " 6,"

    shutil.rmtree(folder, ignore_errors=True)
    write_adapter(folder, small_folder(), targets=("q_proj",))
    assert (await run(engine, bad)).finish is Finish.LENGTH


# Failing


@pytest.mark.parametrize(
    "fields",
    [
        {"media": (Placed(image_media(drawing()), 0, 1),)},
        {"media": (Placed(audio_media(), 0, 1),)},
        {"sampling": Sampling(mirostat=2)},
        {"inspection": Inspection(frozenset({"attention"}))},
    ],
    ids=["image", "audio", "mirostat", "attention"],
)
@any_engine
async def test_what_an_engine_does_not_claim_is_refused(engine, ask, fields):
    request = ask(STORY, 1, **fields)
    if request.needs <= (await engine.info()).capabilities:
        assert (await run(engine, request)).finish is Finish.LENGTH
    else:
        with pytest.raises(RequestError, match=min(request.needs)):
            await run(engine, request)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"max_tokens": CONTEXT}, ContextLengthError),
        ({"prompt": (5,) * (CONTEXT + 1)}, ContextLengthError),
        ({"prompt": ()}, RequestError),
        ({"prompt": (5, 10**6)}, RequestError),
        ({"prompt": (5, -1)}, RequestError),
        ({"generated": (10**6,)}, RequestError),
        ({"max_tokens": 0}, RequestError),
        ({"sampling": Sampling(logit_bias={10**6: 1})}, RequestError),
        ({"inspection": Inspection(frozenset({"loss"}), (10**6,))}, RequestError),
        ({"inspection": Inspection(frozenset({"logits"}), max_bytes=10**5)}, RequestError),
        ({"grammar": "start: missing"}, TokenyardError),
        ({"grammar": 'start: "42"', "generated": (1234,)}, TokenyardError),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value.__name__,
)
@any_engine
async def test_a_bad_request_fails_alone(engine, ask, fields, error):
    good = ask(COUNTING, 3)
    alone = await run(engine, good)
    answer, failure = await asyncio.gather(
        run(engine, good), run(engine, replace(good, id="bad", **fields)), return_exceptions=True
    )
    assert isinstance(failure, error)
    assert "\n" not in str(failure)
    assert answer.ids == alone.ids
    await engine.check_health()


@any_engine
async def test_closing_ends_open_streams_with_an_error(engine, ask):
    plain = ask(STORY, 900)
    streams = [engine.generate(it) for it in (plain, replace(plain, logprobs=0, confidence=True))]
    for stream in streams:
        await anext(stream)
    await engine.close()
    for stream in streams:
        with pytest.raises(UnavailableError):
            _ = [batch async for batch in stream]
    with pytest.raises(UnavailableError):
        await run(engine, ask(STORY))
    with pytest.raises(EngineError):
        await engine.check_health()
