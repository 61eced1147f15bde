import json
import random
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher
from transformers import AutoTokenizer

from cluster.errors import RequestError
from cluster.models.files import ModelFiles
from router.api.huggingface.spans import tokenized
from router.models.loader import read_text_side
from router.tokenizer import Detokenizer, Tokenizer, base
from router.tokenizer.quoting import TokenFinder
from tests.models import small_folder, small_gguf
from tests.tiny_models import KINDS, ROWS, tiny_tokenizer, write_model, write_text_side
from worker.llamacpp.convert import ensure_gguf

WORDS = [" ", "  ", "\n", "\t", "the", " hello", "a", "it's", "1234", "é", "e\u0301", "日本", "🦙"]
CONTROLS = ["<s>", "</s>", "[INST]", "<|turn|>", "<｜User｜>", "<|im_start|>", "<|im_end|>"]
DEBRIS = ["<", "|", ">", "s>", "|turn|>", "\ufdd0", "\ufdd1", "<\ufdd0s>", "<think>"]


def joined(pieces):
    return st.lists(st.sampled_from(pieces), max_size=10).map("".join)


ordinary = joined([*WORDS, "<think>", "\ufdd0", "\ufdd1", "\0"])
hostile = joined(WORDS + CONTROLS * 2 + DEBRIS)


def load(path):
    return read_text_side(ModelFiles(str(path), path))[0]


@dataclass(repr=False)
class Model:
    kind: str
    reference: object
    folder: Tokenizer
    gguf: Tokenizer

    @property
    def both(self):
        return self.folder, self.gguf

    def expected(self, text):
        return self.reference.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module", params=[*KINDS, "smollm"])
def model(request, tmp_path_factory):
    if request.param == "smollm":
        folder, gguf = small_folder(), small_gguf()
    else:
        folder = write_model(tmp_path_factory.mktemp("model"), kind=request.param)
        with pytest.MonkeyPatch.context() as patches:
            patches.setenv("TOKENYARD_CACHE", str(tmp_path_factory.mktemp("cache")))
            gguf = ensure_gguf(ModelFiles("tiny", folder))
    return Model(request.param, AutoTokenizer.from_pretrained(folder), load(folder), load(gguf))


def text_of(tokenizer, ids, **options):
    detokenizer = Detokenizer(tokenizer, **options)
    return "".join(map(detokenizer.push, ids)) + detokenizer.flush()


def test_a_checkpoint_and_its_gguf_agree(model):
    for name in ("fingerprint", "size", "added", "control_ids", "adds_space"):
        assert getattr(model.folder, name) == getattr(model.gguf, name), name
    ids = range(model.folder.size + 1)
    assert list(map(model.folder.bytes_of, ids)) == list(map(model.gguf.bytes_of, ids))


@given(first=ordinary, second=ordinary)
def test_ordinary_messages_tokenize_as_in_transformers(model, first, second):
    def render(quote):
        messages = [{"role": "user", "content": quote(text)} for text in (first, second)]
        return quote(first) + model.reference.apply_chat_template(messages, tokenize=False)

    for tokenizer in model.both:
        assert tokenizer.encode_rendered(render(tokenizer.quote)) == model.expected(render(str))


@given(text=hostile)
def test_typed_control_tokens_stay_text(model, text):
    end = model.reference.eos_token
    for tokenizer in model.both:
        quoted = tokenizer.quote(text)
        assert tokenizer.unquote(quoted) == text
        ids = tokenizer.encode_rendered(end + quoted + end)
        assert [i for i in ids if i in tokenizer.control_ids] == [tokenizer.added[end]] * 2
        read = text_of(tokenizer, ids[1:-1])
        if tokenizer.adds_space:
            assert read.replace(" ", "") == text.replace(" ", "")
        else:
            assert read == (unicodedata.normalize("NFC", text) if model.kind == "qwen" else text)


def test_a_quoted_token_gains_no_spaces(model):
    end = model.reference.eos_token
    text = f"a{end}b {end} c"
    plain = model.reference.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert model.folder.encode_rendered(model.folder.quote(text)) == plain
    for tokenizer in model.both:
        ids = tokenizer.encode_rendered(tokenizer.quote(text))
        assert text_of(tokenizer, ids, starts_text=True) == text


@given(text=hostile)
def test_a_raw_prompt_has_its_control_tokens_and_one_bos(model, text):
    expected = model.reference.encode(text)
    if model.reference.encode("") and text.startswith("<s>"):
        del expected[0]
    for tokenizer in model.both:
        assert tokenizer.encode(text) == expected


@given(text=joined(WORDS))
def test_the_detokenizer_agrees_with_transformers(model, text):
    ids = model.expected(text)
    for tokenizer in model.both:
        assert text_of(tokenizer, ids, starts_text=True) == model.reference.decode(ids)


def test_a_long_text_tokenizes_as_a_whole(model):
    text = "".join(random.Random(0).choices(WORDS, k=20_000))
    for tokenizer in model.both:
        assert tokenizer.encode_rendered(text) == model.expected(text)


def check_remembered(tokenizer, turns):
    """Each turn comes as markup or quoted, and the prompt is cut wherever it can be."""
    prompt = ""
    with patch.object(base, "MIN_STRETCH", 1):
        for text, is_quoted in turns:
            prompt += tokenizer.quote(text) if is_quoted else text
            assert tokenizer.encode_rendered(prompt, "salt") == tokenizer.encode_rendered(prompt)


histories = st.lists(st.tuples(hostile, st.sampled_from([False, False, True])), max_size=6)


@given(turns=histories)
def test_a_remembered_history_tokenizes_as_a_whole(model, turns):
    for tokenizer in model.both:
        check_remembered(tokenizer, turns)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "normalized", "single_word"])
def test_a_remembered_history_with_tokens_that_have_flags_or_overlap(tmp_path, kind, flag):
    backend = tiny_tokenizer(kind)
    size = backend.get_vocab_size()
    declared = {
        backend.token_to_id("</s>"): {"content": "</s>", "special": True, flag: True},
        size: {"content": "a<", "normalized": False} | {flag: True},
        size + 1: {"content": "s><", "normalized": False},
        size + 2: {"content": "\n\n", "normalized": False},
    }
    tokenizer = load(write_text_side(tmp_path, kind, added_tokens_decoder=declared))
    pieces, rng = ["</s>", "</s>", "<s>", "s>", "<", "a", "the", " ", " ", "\n"], random.Random(0)
    for _ in range(60):
        turns = [("".join(rng.choices(pieces, k=6)), rng.random() < 0.3) for _ in range(3)]
        check_remembered(tokenizer, turns)


def test_a_continuation_keeps_its_space(model):
    ids = model.expected("the dog")[len(model.expected("the")) :]
    assert [text_of(tokenizer, ids) for tokenizer in model.both] == [" dog"] * 2


def test_a_character_is_whole_or_absent(model):
    ids = model.expected("a🦙")
    for tokenizer in model.both:
        detokenizer = Detokenizer(tokenizer, starts_text=True)
        assert [text for text in map(detokenizer.push, ids) if text] == ["a", "🦙"]
        assert text_of(tokenizer, ids[:-1], starts_text=True) == "a"
        assert text_of(tokenizer, ids[:-1] + ids, starts_text=True).startswith("a\ufffd")


def test_half_a_surrogate_pair_is_a_request_error(model):
    for tokenizer in model.both:
        with pytest.raises(RequestError, match=r"U\+D83E"):
            tokenizer.encode(json.loads('"a\\ud83e"'))


def test_threads_share_a_tokenizer(model):
    texts = [f"hello {n} </s> world " * 20 for n in range(16)]
    for tokenizer in model.both:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(tokenizer.encode, texts)) == list(map(tokenizer.encode, texts))


@pytest.mark.filterwarnings("ignore:llama_token_get_attr")  # llguidance calls it.
def test_guidance_has_the_same_vocabulary(model):
    ids = model.expected("a the")[len(model.expected("a")) :]
    for tokenizer in model.both:
        guidance = tokenizer.guidance()
        assert guidance is tokenizer.guidance()
        assert guidance.vocab_size == tokenizer.size
        matcher = LLMatcher(guidance, LLMatcher.grammar_from_regex(" the"))
        assert matcher.consume_tokens(ids)
        assert matcher.is_accepting()


def test_which_tokens_are_control(tmp_path):
    tokenizer = load(write_text_side(tmp_path))
    controls = {text for text, token in tokenizer.added.items() if token in tokenizer.control_ids}
    assert controls == {"<s>", "</s>", "[INST]", "<|turn|>", "<｜User｜>"}
    assert tokenizer.quote("<think> a < b") == "<think> a < b"
    assert tokenizer.encode_rendered("<think>") == [tokenizer.added["<think>"]]
    assert tokenizer.bytes_of(tokenizer.added["<｜User｜>"]) == "<｜User｜>".encode()
    assert (tokenizer.size, tokenizer.bytes_of(ROWS - 1)) == (ROWS, b"")


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_tokenizer_settings_apply_as_in_transformers(tmp_path, model_type, settings):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    write_text_side(tmp_path, "prepend", tokenizer_class="LlamaTokenizer", **settings)
    text = "the dog</s>the dog</s> the dog"
    assert load(tmp_path).encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)


@pytest.mark.parametrize("kind", ["qwen", "first"])
def test_flags_and_tokens_from_the_tokenizer_config(tmp_path, kind):
    backend = tiny_tokenizer(kind)
    declared = {
        backend.token_to_id("</s>"): {"content": "</s>", "lstrip": True, "rstrip": True},
        backend.token_to_id("<|turn|>"): {"content": "<|turn|>", "normalized": True},
        backend.get_vocab_size(): {"content": "<late>", "special": True},
    }
    tokenizer = load(write_text_side(tmp_path, kind, added_tokens_decoder=declared))
    text = "the  </s> \n dog <|turn|> a<late>"
    assert tokenizer.encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)
    ids = tokenizer.encode_rendered(tokenizer.quote(text))
    assert not tokenizer.control_ids.intersection(ids)
    assert text_of(tokenizer, ids, starts_text=True) == text


def test_a_control_token_that_letters_merge_into(tmp_path):
    write_text_side(tmp_path)
    pieces = ["<unk>", "<s>", "</s>", "▁", "<", "/", "s", ">", "a"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load(tmp_path)
    ids = tokenizer.encode_rendered(tokenizer.quote("a</s>a") + "</s>")
    assert [pieces[i] for i in ids] == [*"▁a</s>a", "</s>"]


def test_truncation_and_padding_are_off(tmp_path):
    expected = [load(write_text_side(tmp_path)).encode(text) for text in ("a", "dog " * 50)]
    backend = tiny_tokenizer("qwen")
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert [load(tmp_path).encode(text) for text in ("a", "dog " * 50)] == expected


@given(st.sets(st.text("ab|", min_size=2, max_size=4), max_size=6), st.text("ab|", max_size=16))
def test_the_finder_takes_the_longest_token_and_cuts_them_all(tokens, text):
    finder = TokenFinder(tokens)
    expected, start = [""], 0
    while start < len(text):
        token = max((t for t in tokens if text.startswith(t, start)), key=len, default="")
        if token:
            expected += [token, ""]
        else:
            expected[-1] += text[start]
        start += len(token) or 1
    assert finder.split(text) == expected
    assert "".join(finder.cut(text)) == text
    assert not any(token in piece for piece in finder.cut(text) for token in tokens)


def test_a_folder_needs_no_engine(tmp_path):
    script = (
        "import sys; from cluster.models.files import fetch; import router.models.loader as m;"
        "m.read_text_side(fetch(sys.argv[1], None, weights=False))[0].guidance();"
        "sys.exit(bool({'llama_cpp', 'torch', 'transformers'} & sys.modules.keys()))"
    )
    assert subprocess.call([sys.executable, "-c", script, write_text_side(tmp_path)]) == 0


@given(text=joined(["the", " hello", "a", "\n", " 1234", "é", "日本", "🦙"]))
def test_the_spans_of_a_texts_tokens_cover_it_once(model, text):
    for tokenizer in model.both:
        spans = [(token["start"], token["stop"]) for token in tokenized(tokenizer, text)]
        assert b"".join(text.encode()[start:stop] for start, stop in spans) == text.encode()
