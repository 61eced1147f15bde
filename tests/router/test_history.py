"""A conversation's history is tokenized once, for whoever sent it."""

import gc
import tracemalloc
from unittest.mock import patch

import pytest

from cluster.config.schema import ModelConfig
from router.inputs.processor import prepare, tokenized
from router.inputs.truncation import shortened
from router.models.model import Model
from router.tokenizer.cache import IdCache
from router.types.conversation import Conversation, Message
from router.types.request import Task
from tests.tiny_models import write_text_side

WORDS = ("fox", "dog", "world", "weather")
TURNS = [Message(("user", "assistant")[n % 2], f"{word} " * 100) for n, word in enumerate(WORDS)]


@pytest.fixture
def model(tmp_path):
    return Model.load(ModelConfig(name="chat", source=str(write_text_side(tmp_path))))


def newly_read(model, work):
    with patch.object(model.tokenizer, "_encode", wraps=model.tokenizer._encode) as encode:
        work()
    texts = "".join(text for call in encode.call_args_list for text in call.args[0])
    return [word for word in WORDS if word in texts]


def send(model, turns, salt, **fields):
    chat = Conversation(tuple(TURNS[:turns]))
    task = Task((chat,), **fields)
    return newly_read(model, lambda: tokenized(model, task, prepare(model, task, chat, salt), 9999))


def test_only_new_turns_are_read_and_only_under_the_same_salt(model):
    assert send(model, 1, "red") == ["fox"]
    assert send(model, 3, "red") == ["dog", "world"]
    assert send(model, 3, "blue") == ["fox", "dog", "world"]


def test_an_uncached_prompt_neither_finds_nor_leaves_anything(model):
    send(model, 1, "red")
    assert send(model, 2, "red", cache_prompt=False) == ["fox", "dog"]
    assert send(model, 2, "red") == ["dog"]


def test_truncation_finds_the_turns_too(model):
    chat = Conversation(tuple(TURNS))
    task = Task((chat,), max_tokens=1, truncate_turns=True)
    whole = prepare(model, task, chat, "red")
    length = len(tokenized(model, task, whole, 9999).ids)
    read = newly_read(model, lambda: shortened(model, task, chat, whole, length))
    assert read == ["world"]  # Which now starts the prompt.


def test_the_cache_stays_within_its_bytes_and_keeps_what_is_in_use():
    cache, asked = IdCache(100_000), 0

    def encode(texts):
        nonlocal asked
        asked += "system" in texts
        return [[7] * 20 for _ in texts]

    tracemalloc.start()
    for number in range(2000):
        cache.encoded(["system", str(number)], "red", encode)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert asked == 1
    assert 50_000 < held < 100_000
