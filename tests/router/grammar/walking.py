"""Stand-ins for a model: a seeded random walk under llguidance's mask, and a scripted output."""

import random
import re
from functools import cache

import numpy as np
import tokenizers
from llguidance import LLMatcher, grammar_from

from router.formats.parser import dialect_named
from router.formats.parser.builtin import BUILTIN
from router.grammar import build_grammar
from router.tokenizer.huggingface import HuggingFaceTokenizer
from router.types.conversation import ToolChoice
from tests.models import small_folder

# The dialects' markers as ordinary text, as special tokens, and as added tokens without the flag.
VOCABULARIES = ["plain", "special", "added"]
_ENDINGS = ['"', "}", "]", ")", ",", "\n", "null", "12", "True", "[", "{", " ", "\\"]


@cache
def tokenizer_for(vocabulary):
    backend = tokenizers.Tokenizer.from_file(str(small_folder() / "tokenizer.json"))
    if vocabulary != "plain":
        markers = sorted(set().union(*(dialect.markers for dialect in BUILTIN)))
        special = vocabulary == "special"
        backend.add_tokens(
            [tokenizers.AddedToken(text, special=special, normalized=False) for text in markers]
        )
    return HuggingFaceTokenizer(backend, None, [backend.token_to_id("<|im_end|>")])


def grammar_for(dialect, tools=(), choice=None, constraint=None, vocabulary="plain", **options):
    return build_grammar(
        constraint,
        tools,
        choice or ToolChoice(),
        dialect=dialect_named(dialect),
        tokenizer=tokenizer_for(vocabulary),
        **{"may_reason": False, "reasoning_open": False} | options,
    )


def new_matcher(grammar, guidance):
    matcher = LLMatcher(guidance, grammar_from("grammar", grammar), log_level=0)  # As vLLM does.
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def _mask(matcher):
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    assert not matcher.is_error(), matcher.get_error()[:500]
    return bits


def allows(grammar, text, vocabulary="plain"):
    tokenizer = tokenizer_for(vocabulary)
    matcher = new_matcher(grammar, tokenizer.guidance())
    tokens = tokenizer.encode_rendered(text)
    return all(_mask(matcher)[t] and matcher.consume_token(t) for t in tokens) and (
        matcher.is_accepting()
    )


def walk(grammar, dialect, seed, vocabulary="plain", temptations=(), start=""):
    """One finished output. It often tries framing, which both ends values and tests the guards."""
    rng = random.Random(seed)
    tokenizer = tokenizer_for(vocabulary)
    guidance = tokenizer.guidance()
    row = dialect_named(dialect)
    framing = row.framing
    closers = sorted(text for text in framing if re.search(r'</|/THINK|\|"\||end\||l\|>', text))
    quotes = ["'"] if "'" in framing else []  # Python's
    texts = [*sorted(filter(None, framing)), *closers * 3, *_ENDINGS, *quotes, *temptations]
    snippets = [tokenizer.encode_rendered(text) for text in texts]
    endings = [tokenizer.encode_rendered(text) for text in (*closers, '"', *quotes, "}", "]", ")")]
    matcher = new_matcher(grammar, guidance)
    output, planned = tokenizer.encode_rendered(start), []
    assert matcher.consume_tokens(output), matcher.get_error()
    for _ in range(4000):
        if matcher.is_stopped():
            break
        mask = _mask(matcher)
        if mask[guidance.eos_token] and not planned and rng.random() < 0.3:
            break
        if not (planned and mask[planned[0]]):
            wanted = endings if rng.random() < len(output) / 300 else snippets
            fitting = [snippet for snippet in wanted if mask[snippet[0]]]
            if fitting and rng.random() < 0.7:
                planned = list(rng.choice(fitting))
            else:
                planned = [int(rng.choice(np.flatnonzero(mask)))]
        if planned[0] == guidance.eos_token:
            break
        assert matcher.consume_token(planned[0]), matcher.get_error()
        output.append(planned.pop(0))
    text = b"".join(map(tokenizer.bytes_of, output)).decode(errors="replace")
    assert matcher.is_accepting(), text
    return text
