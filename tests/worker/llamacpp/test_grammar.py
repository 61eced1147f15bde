"""Grammar masks on a real vocabulary."""

import asyncio
import json

import pytest
from tokenizers import Tokenizer

from cluster.errors import EngineError
from cluster.protocol.engine import Finish, Sampling
from tests.models import small_folder, small_gguf
from tests.worker.llamacpp.answers import answer, request
from worker.llamacpp.engine import LlamaCppEngine

# llguidance calls a deprecated name of the binding, once for each token.
pytestmark = pytest.mark.filterwarnings("ignore:llama_token_get_attr is deprecated")

START, EOS = 1, 2  # <|im_start|> and <|im_end|>
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.fixture(scope="module")
def engine():
    engine = LlamaCppEngine(small_gguf(), context_length=256, max_sequences=4, threads=1)
    yield engine
    asyncio.run(engine.close())


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(str(small_folder() / "tokenizer.json"))


def constrained(grammar, stop_ids=(EOS,), favour=(), max_tokens=30, **fields):
    sampling = Sampling(temperature=0, logit_bias=dict.fromkeys(favour, 100))
    fields |= {"grammar": grammar, "stop_ids": frozenset(stop_ids), "sampling": sampling}
    return request([504, 2988, 314], max_tokens, **fields)


async def test_json_is_valid_also_when_resumed_anywhere(engine, tokenizer):
    grammar = f"start: %json {json.dumps(SCHEMA)}"
    whole = await answer(engine, constrained(grammar))
    for sent in (0, 3, len(whole.ids) - 1, len(whole.ids)):
        rest = await answer(engine, constrained(grammar, generated=whole.ids[:sent]))
        assert set(json.loads(tokenizer.decode(whole.ids[:sent] + rest.ids))) == {"city", "big"}
        assert rest.finish == Finish.STOP


@pytest.mark.parametrize("stop", [EOS, START, 198])
async def test_any_stop_id_ends_the_sequence_as_soon_as_the_grammar_may(engine, tokenizer, stop):
    reply = await answer(engine, constrained("start: /[0-9]{3,}/", (EOS, stop), favour=[stop]))
    assert (reply.ids[-1], reply.finish) == (stop, Finish.STOP)
    assert len(tokenizer.decode(reply.ids[:-1])) == 3


async def test_the_models_eos_is_nothing_special_unless_it_is_a_stop_id(engine):
    reply = await answer(engine, constrained("start: /[0-9]+/", (), favour=[EOS], max_tokens=4))
    assert EOS not in reply.ids
    assert reply.finish == Finish.LENGTH


async def test_a_grammar_names_special_tokens_by_id(engine, tokenizer):
    reply = await answer(engine, constrained(f'start: <[{START}]> "a" <[{EOS}]> "b"', ()))
    assert tokenizer.decode(reply.ids, skip_special_tokens=False) == "<|im_start|>a<|im_end|>b"
    assert reply.finish == Finish.STOP


async def test_text_that_spells_a_special_token_is_not_that_token(engine, tokenizer):
    reply = await answer(engine, constrained('start: "<|im_start|>"', favour=[START]))
    assert START not in reply.ids
    assert tokenizer.decode(reply.ids) == "<|im_start|>"


@pytest.mark.parametrize("stop_ids", [(), (EOS,)])
async def test_an_empty_grammar_stops_at_once(engine, stop_ids):
    reply = await answer(engine, constrained('start: ""', stop_ids))
    assert (reply.ids, reply.finish) == (stop_ids, Finish.STOP)


async def test_a_grammar_that_is_cut_short_finishes_with_length(engine):
    reply = await answer(engine, constrained("start: /[0-9]{9}/", max_tokens=2))
    assert reply.finish == Finish.LENGTH


@pytest.mark.parametrize(
    "bad",
    [
        constrained("start: missing"),
        constrained('start: "a"', generated=(504,)),
        constrained(f'start: "a" <[{EOS}]> "b"'),
    ],
)
async def test_a_grammar_that_fails_is_an_error_for_its_request_alone(engine, bad):
    good = asyncio.create_task(answer(engine, request([504], 4)))
    with pytest.raises(EngineError, match="grammar") as raised:
        await answer(engine, bad)
    assert "\n" not in str(raised.value)
    assert len((await good).ids) == 4
