"""Long text is encoded a window at a time. Here a window is small, so that every text has many."""

from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.tokenizer import TooManyTokensError, windows
from tests.models import embedding_folder, embedding_gguf
from tests.router.test_tokenizer import CONTROLS, DEBRIS, WORDS, load, model  # noqa: F401

PIECES = st.sampled_from([*WORDS, *CONTROLS, *DEBRIS, ",", '":"', "over", "7", "。"])
# Short phrases, each repeated, make runs of every kind that are longer than a window.
texts = st.lists(
    st.tuples(st.lists(PIECES, min_size=1, max_size=5), st.sampled_from([1, 7, 150])), max_size=6
).map(lambda runs: "".join("".join(phrase) * times for phrase, times in runs))
prose = st.lists(PIECES, min_size=150, max_size=300).map(" dog, ".join)


def small_windows():
    return patch.object(windows, "WINDOW", 300)


def check_fitting_text(tokenizer, text):
    for prompt in text, tokenizer.quote(text):
        whole = tokenizer._encode([prompt])[0]
        with small_windows():
            for salt in None, "salt":
                assert tokenizer.encode_rendered(prompt, salt, len(whole)) == whole
                with suppress(TooManyTokensError):  # It is never cut short in silence.
                    assert tokenizer.encode_rendered(prompt, salt, len(whole) // 3) == whole


@given(text=texts | prose)
@settings(max_examples=25)
def test_text_that_just_fits_has_the_ids_of_one_call(model, text):  # noqa: F811
    for tokenizer in model.both:
        check_fitting_text(tokenizer, text)


@pytest.fixture(scope="module")
def wordpiece():
    return load(embedding_folder()), load(embedding_gguf())


@given(text=texts | prose)
@settings(max_examples=25)
def test_so_has_text_of_which_wordpiece_drops_much(wordpiece, text):
    for tokenizer in wordpiece:
        check_fitting_text(tokenizer, text)


@given(text=prose, count=st.integers(1, 2500))
@settings(max_examples=15)
def test_counting_and_keeping_the_end_agree_with_one_call(model, text, count):  # noqa: F811
    for tokenizer in model.both:
        rendered, raw = tokenizer.encode_rendered(text), tokenizer.encode(text)
        with small_windows():
            assert tokenizer.count_rendered(text) == len(rendered)
            assert tokenizer.encode_last(text, count) == raw[-count:]


@pytest.mark.parametrize(
    "unit", ["the dog,12\n", "7", "🦙", "日本", "</s>", "a" * 300 + "</s>"], ids=range(6)
)
@pytest.mark.parametrize("salt", [None, "salt"])
def test_what_is_read_of_a_vast_text_does_not_grow_with_it(model, unit, salt):  # noqa: F811
    text = "".join(f"{number}{unit * (3000 // len(unit))}" for number in range(1000))
    for tokenizer in model.both:
        with (
            patch.object(tokenizer, "_encode", wraps=tokenizer._encode) as encode,
            pytest.raises(TooManyTokensError),
        ):
            tokenizer.encode_rendered(text, salt, 1000)
        read = sum(len(part) for call in encode.call_args_list for part in call.args[0])
        assert read < 2 * windows.WINDOW
