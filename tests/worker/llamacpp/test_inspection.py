"""What an inspection shows. transformers is the reference, and the tolerances are documented."""

import asyncio
from contextlib import aclosing, closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from cluster.errors import RequestError
from cluster.protocol.capability import Capability
from cluster.protocol.engine import Adapter, GenerateRequest, Sampling
from cluster.protocol.inspection import Inspection
from tests.models import small_folder, small_gguf
from tests.tiny_adapters import write_adapter
from tests.worker.llamacpp.answers import answer
from tests.worker.llamacpp.tiny import WINDOW, write_tiny
from worker.llamacpp.convert.lora import ensure_lora
from worker.llamacpp.core.output import Output
from worker.llamacpp.inspection import Inspector, inspector
from worker.llamacpp.native.model import LlamaModel
from worker.llamacpp.native.watching import RUN

TEXT = (
    "The lighthouse keeper climbed the stairs every evening, lit the great lamp, and wrote the "
    "weather in a small green book. Nobody ever read it, until a storm brought a stranger ashore."
)
ANSWER = 3  # Tokens. The prompt before them takes more than one run of prefill.
LONG = tuple(range(3, 3 + 2 * RUN + 5))


def request_for(prompt, *outputs, max_tokens=3, sampling=Sampling(temperature=0), **fields):  # noqa: B008
    inspection = Inspection(frozenset(outputs), **fields)
    return GenerateRequest(
        "id", prompt, len(inspection.targets) or max_tokens, sampling, inspection=inspection
    )


def run(inspector, request, adapter=None):
    batches = [batch for batch in inspector.run(request, Output(request, None), adapter) if batch]
    assert [bool(batch.finish) for batch in batches] == [False] * (len(batches) - 1) + [True]
    ids = [token for batch in batches for token in batch.ids]
    inspected_tokens = [
        inspected_token for batch in batches for inspected_token in batch.inspected_tokens
    ]
    assert len(ids) == len(inspected_tokens)
    return ids, inspected_tokens


def close(actual, expected, atol, rtol=0.0):
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=rtol)


class Reference:
    def __init__(self):
        self.ids = tuple(AutoTokenizer.from_pretrained(small_folder()).encode(TEXT))
        self.start = len(self.ids) - ANSWER
        model = AutoModelForCausalLM.from_pretrained(
            small_folder(), dtype=torch.float32, attn_implementation="eager"
        ).requires_grad_(False)
        self.seen = {}
        for name, module in model.model.layers.named_modules():
            module.register_forward_hook(lambda _, __, out, n=name: self.seen.update({n: out}))
        ids = torch.tensor([self.ids])
        result = model(ids, labels=ids, output_attentions=True)
        self.loss, self.logits = result.loss.item(), result.logits[0]
        self.attention = torch.cat(result.attentions)
        self.states = torch.cat([self.seen[str(layer)] for layer in range(30)])
        self.lens = model.lm_head(model.model.norm(self.states[:, self.start - 1 : -1]))

    def request(self, *outputs, **fields):
        prompt, targets = self.ids[: self.start], self.ids[self.start :]
        return request_for(prompt, *outputs, targets=targets, **fields)


@pytest.fixture(scope="module")
def reference():
    return Reference()


@pytest.fixture(scope="module")
def exact():
    with closing(LlamaModel(small_gguf("f32"))) as model:
        yield Inspector(model, 1)


@pytest.fixture
def tiny(request, tmp_path):
    path = write_tiny(tmp_path / "tiny.gguf", getattr(request, "param", "llama"))
    with closing(LlamaModel(path)) as model:
        yield Inspector(model, 1)


def test_logits_scores_attention_and_states_match_transformers(exact, reference):
    outputs = "logits", "scores", "confidence", "attention", "hidden_states"
    _, inspected_tokens = run(
        exact, reference.request(*outputs, sampling=Sampling(temperature=0.7))
    )
    assert reference.start > RUN
    for at, inspected_token in enumerate(inspected_tokens, reference.start - 1):
        expected = torch.distributions.Categorical(logits=reference.logits[at].double() / 0.7)
        close(inspected_token.logits.values, reference.logits[at], 1e-3)
        close(inspected_token.scores.values, expected.probs, 1e-4)
        close(inspected_token.confidence, 1 - expected.entropy() / np.log(49152), 1e-4)
        close(inspected_token.attention, reference.attention[:, :, at, : at + 1], 1e-4)
        for state, wanted in zip(
            inspected_token.hidden_states, reference.states[:, at], strict=True
        ):
            close(state, wanted, 1e-4 * wanted.abs().max().item())


def test_the_lens_matches_transformers(exact, reference):
    _, inspected_tokens = run(exact, reference.request("hidden_states", hidden_states_as="logits"))
    for step, inspected_token in enumerate(inspected_tokens):
        close([row.values for row in inspected_token.hidden_states], reference.lens[:, step], 1e-3)


def test_named_tensors_match_the_modules_of_transformers(exact, reference):
    request = reference.request("hidden_states", hidden_states_as="all", layers=(29, 4))
    _, (first, *_) = run(exact, request)
    for layer, block in zip((29, 4), first.hidden_states, strict=True):
        assert sum(map(len, block.values())) == exact.block_values
        for name, module in {
            "attn_norm": ".input_layernorm",
            "Vcur": ".self_attn.v_proj",
            "attn_out": ".self_attn.o_proj",
            "ffn_norm": ".post_attention_layernorm",
            "ffn_gate": ".mlp.gate_proj",
            "ffn_up": ".mlp.up_proj",
            "ffn_out": ".mlp",
            "l_out": "",
        }.items():
            wanted = reference.seen[f"{layer}{module}"][0, reference.start - 1]
            close(block[name], wanted, 1e-4 * wanted.abs().max().item())


def test_loss_matches_transformers_at_any_temperature(exact, reference):
    ids, cold = reference.ids, Sampling(temperature=0.2)
    fed, inspected_tokens = run(exact, request_for(ids[:1], "loss", targets=ids[1:], sampling=cold))
    losses = [inspected_token.loss for inspected_token in inspected_tokens]
    assert fed == list(ids[1:])
    close(losses, -reference.logits.log_softmax(-1)[range(len(fed)), fed], 1e-3)
    close(np.mean(losses), reference.loss, 1e-3)


def test_an_adapter_applies_as_in_peft(exact, reference, tmp_path, monkeypatch):
    weights, folder = (
        small_gguf("f32"),
        write_adapter(tmp_path / "lora", small_folder(), strength=0.03),
    )
    base = AutoModelForCausalLM.from_pretrained(small_folder(), dtype=torch.float32)
    tuned = PeftModel.from_pretrained(base, folder).requires_grad_(False)
    expected = tuned(torch.tensor([reference.ids[:5]])).logits[0, -1]
    monkeypatch.setenv("TOKENYARD_CACHE", str(tmp_path / "cache"))
    exact._model.load_adapter(1, ensure_lora(Adapter(str(folder)), weights))
    lens = {"hidden_states_as": "logits", "layers": (29,), "max_tokens": 1}
    _, (inspected_token,) = run(
        exact, request_for(reference.ids[:5], "logits", "hidden_states", **lens), adapter=1
    )
    close(
        [inspected_token.logits.values, inspected_token.hidden_states[0].values],
        [expected] * 2,
        0.05,
    )
    assert abs(expected - reference.logits[4]).max() > 0.5


def test_the_lens_reads_a_quantised_head(reference):
    request = reference.request("scores", "hidden_states", hidden_states_as="softmax", top=3)
    with closing(LlamaModel(small_gguf())) as model:
        _, inspected_tokens = run(Inspector(model, 1), request)
    for step, inspected_token in enumerate(inspected_tokens):
        assert inspected_token.hidden_states[-1].ids == inspected_token.scores.ids
        close(inspected_token.hidden_states[-1].values, inspected_token.scores.values, 1e-4)
        best = reference.lens[:, step].argmax(-1).tolist()
        assert (
            np.mean(
                [a in row.ids for a, row in zip(best, inspected_token.hidden_states, strict=True)]
            )
            > 0.9
        )


@pytest.mark.parametrize("tiny", ["llama", "gemma2", "mamba", "jamba"], indirect=True)
def test_the_last_layer_of_the_lens_is_the_logits_on_any_architecture(tiny):
    _, inspected_tokens = run(
        tiny, request_for(LONG, "logits", "hidden_states", hidden_states_as="logits")
    )
    for inspected_token in inspected_tokens:
        first, last = inspected_token.hidden_states
        close(last.values, inspected_token.logits.values, 1e-4)
        assert abs(first.values - last.values).max() > 0.1


@pytest.mark.parametrize("tiny", ["mamba", "jamba"], indirect=True)
def test_attention_is_offered_only_where_every_layer_has_it(tiny):
    assert Capability.ATTENTION not in tiny.capabilities
    with pytest.raises(RequestError, match="attention"):
        run(tiny, request_for(LONG, "attention"))


@pytest.mark.parametrize("tiny", ["gemma2"], indirect=True)
def test_a_sliding_window_keeps_its_positions(tiny):
    _, inspected_tokens = run(tiny, request_for((5,) * 250, "attention", max_tokens=20))
    for length, inspected_token in enumerate(inspected_tokens, 250):
        windowed, whole = inspected_token.attention
        assert np.flatnonzero(windowed[0]).tolist() == list(range(length - WINDOW, length))
        assert whole.all()
        close(inspected_token.attention.sum(-1), 1, 1e-5)


def test_layers_and_heads_select_and_order(tiny):
    _, whole = run(tiny, request_for(LONG, "attention", "hidden_states"))
    _, part = run(tiny, request_for(LONG, "attention", "hidden_states", layers=(1, 0), heads=(1,)))
    close(part[-1].attention, whole[-1].attention[::-1, 1:], 0)
    close(part[-1].hidden_states, whole[-1].hidden_states[::-1], 0)


def test_the_draw_replays_the_choice(tiny):
    warm = Sampling(seed=3, temperature=0.8)
    ids, inspected_tokens = run(
        tiny, request_for(LONG, "scores", "random", max_tokens=40, sampling=warm)
    )
    replayed = [
        np.searchsorted(i.scores.values.cumsum(dtype=float), i.random) for i in inspected_tokens
    ]
    assert replayed == ids


@pytest.mark.parametrize("targets", [(), LONG])
@pytest.mark.parametrize("done", [2, len(LONG)])
def test_it_resumes(tiny, targets, done):
    request = request_for(
        (1, 2), "score", max_tokens=len(LONG), sampling=Sampling(seed=5), targets=targets
    )
    ids, inspected_tokens = run(tiny, request)
    rest, later = run(tiny, replace(request, generated=tuple(ids[:done])))
    assert rest == ids[done:]
    close([i.score for i in later], [i.score for i in inspected_tokens[done:]], 1e-5)


@pytest.mark.parametrize("output", ["loss", "attention"])
def test_the_end_of_the_targets_or_a_stop_id_ends_the_sequence(tiny, output):
    request = replace(request_for((1, 2), output, targets=(7, 8, 9)), max_tokens=50)
    assert run(tiny, request)[0] == [7, 8, 9]
    assert run(tiny, replace(request, stop_ids=frozenset({8})))[0] == [7, 8]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"layers": (2,)}, "layers has 2, and this model's are 0 to 1"),
        ({"heads": (-1,)}, "heads has -1"),
        ({"targets": (300,)}, "targets has 300"),
        ({"max_bytes": 10_000}, "limit is 10,000"),
    ],
)
def test_the_engine_refuses_before_any_work(tiny, fields, complaint):
    request = request_for(LONG, "attention", **fields)
    with pytest.raises(RequestError, match=complaint):
        next(tiny.run(request, Output(request, None), None))


def test_a_cache_that_would_not_fit_the_memory_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(inspector, "available_memory", lambda: 100_000)
    run(tiny, request_for((1, 2), "score"))
    with pytest.raises(RequestError, match="can spare"):
        run(tiny, request_for(LONG, "score"))


async def tokens_of(engine, request):
    return [token async for batch in engine.generate(request) for token in batch.ids]


async def test_a_seed_gives_the_tokens_of_ordinary_traffic(start):
    engine, sampling = start(), Sampling(seed=11, top_k=20, repetition_penalty=1.2)
    request = request_for(LONG, "attention", "random", max_tokens=20, sampling=sampling)
    ordinary = replace(request, inspection=None)
    assert await tokens_of(engine, request) == await tokens_of(engine, ordinary)


async def test_long_rope_follows_the_context_length_and_not_the_size_of_a_cache(start):
    async def losses(engine):
        inspected = await answer(engine, request_for(LONG[:-8], "loss", targets=LONG[-8:]))
        scored = await answer(engine, GenerateRequest("id", LONG, 1, prompt_logprobs=0))
        ordinary = [-each.chosen for each in scored.prompt_logprobs[-8:]]
        close(
            [inspected_token.loss for inspected_token in inspected.inspected_tokens], ordinary, 0.02
        )
        return np.array(ordinary)

    short = await losses(start(long_rope_after=256, context_length=256, kv_tokens=1024))
    long = await losses(start(long_rope_after=256, context_length=1024))
    close(short, await losses(start()), 0.02)
    assert abs(long - short).max() > 0.1


async def test_other_streams_go_on_during_an_inspection(start):
    engine = start(context_length=1024)
    requests = request_for((1,), "attention", max_tokens=1000), GenerateRequest("other", (1, 2), 5)
    running = [asyncio.create_task(tokens_of(engine, request)) for request in requests]
    assert [len(await done) for done in asyncio.as_completed(running)] == [5, 1000]


async def test_inspections_wait_their_turn_and_abandoned_ones_give_it_up(start):
    engine = start()
    for _ in range(3):
        async with aclosing(engine.generate(request_for((1,), "score", max_tokens=200))) as batches:
            await anext(batches)
    requests = [request_for((n,), "score") for n in range(5)]
    answers = await asyncio.gather(*(tokens_of(engine, request) for request in requests))
    assert list(map(len, answers)) == [3] * 5
