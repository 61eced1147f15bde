import numpy as np
import pytest
from llguidance import LLTokenizer
from tokenizers import Tokenizer

from cluster.errors import EngineError
from cluster.protocol.grammar import BEST_EFFORT
from tests.models import small_folder
from tests.router.grammar.walking import tokenizer_for
from worker.llamacpp.sampling.grammar import GrammarMask
from worker.matchers import new_matcher

# After its second letter, it has more choices than llguidance will keep.
TOO_HARD = f'start: "a" "b" many\nmany: {" | ".join(f"r{i}" for i in range(2500))}\n' + "".join(
    f'r{i}: "c" "{i}"\n' for i in range(2500)
)


def test_matchers_of_one_grammar_do_not_share_their_place():
    tokenizer = tokenizer_for("plain")
    first, second = (new_matcher(tokenizer.guidance(), 'start: "a"') for _ in range(2))
    assert first.consume_tokens(tokenizer.encode_rendered("a"))
    assert (first.is_accepting(), second.is_accepting()) == (True, False)


def test_only_a_best_effort_grammar_gives_way_at_a_limit():
    tokenizer = tokenizer_for("plain")

    # As a replica's, it ends with an id past the vocabulary.
    backend = Tokenizer.from_file(str(small_folder() / "tokenizer.json"))
    backend.add_special_tokens(["<end>"])
    guidance = LLTokenizer(backend.to_str(), eos_token=tokenizer.size)

    def run(grammar):
        mask = GrammarMask(guidance, grammar, frozenset())
        for letter in "abc":
            mask.accept(*tokenizer.encode_rendered(letter))
            allowed = mask.allowed()
        return mask, allowed

    with pytest.raises(EngineError, match="could not be enforced"):
        run(TOO_HARD)
    mask, allowed = run(TOO_HARD + BEST_EFFORT)
    assert np.all(allowed)
    assert (mask.ended, mask.forced()) == (False, [])
