from hypothesis import given
from hypothesis import strategies as st

from cluster.protocol.engine import Adapter, GenerateRequest
from cluster.protocol.media import Media, Placed
from cluster.protocol.prefix import PrefixKeys
from worker.llamacpp.prefix_cache.chain import Chain
from worker.llamacpp.prefix_cache.checkpoints import checkpoints

texts = st.builds(lambda token, count: [token] * count, st.integers(1, 2), st.integers(1, 90))
# Its digest, and the length of its placeholder. What it comes to follows from its digest.
pictures = st.tuples(st.sampled_from([1, 70, 200]), st.sampled_from([0, 1, 3, 80]))
prompts = st.lists(texts | pictures, max_size=5)


def chain_of(parts):
    prompt, tokens, media, growth = [], [], [], []
    for part in [*parts, [3] * 5]:
        if isinstance(part, list):
            prompt, tokens = prompt + part, tokens + part
            continue
        size, placeholder = part
        media.append(Placed(Media("image", str(size)), len(prompt), len(prompt) + placeholder))
        prompt, tokens = prompt + [9] * placeholder, tokens + [-size] * size
        growth.append(len(tokens) - len(prompt))
    request = GenerateRequest("", tuple(prompt), 1, media=tuple(media))
    return Chain(request, tokens, growth), tokens


@given(prompts, prompts, prompts)
def test_equal_entries_stand_for_equal_tokens(shared, first, second):
    meanings = {}
    for parts in shared + first, shared + second:
        chain, tokens = chain_of(parts)
        for length in range(1, len(tokens) + 1):
            if entry := chain.last_cells(length):
                assert meanings.setdefault(entry.key, tokens[:length]) == tokens[:length]


@given(prompts, st.lists(texts, max_size=3))
def test_all_that_a_sequence_has_is_found_by_its_next_turn(parts, generated):
    chain, tokens = chain_of(parts)
    for text in generated:
        tokens += text
    entries = chain.entries(len(tokens), with_state=False)
    assert [entry.start for entry in entries] == [0, *(entry.end for entry in entries[:-1])]
    following, _ = chain_of([*parts, [3] * 5, *generated])

    def children(parent):
        return [entry for entry in entries if entry.parent == parent]

    assert following.match(children, resident=0, limit=10**6, stateful=False) == entries


def test_keys_are_the_same_in_every_process_and_differ_by_salt_and_adapter():
    def key(**fields):
        return PrefixKeys(GenerateRequest("", tuple(range(64)), 1, **fields)).keys[1]

    assert key() == 0xCB3AA6CD4974145C51286D89066A6177
    assert len({key(), key(cache_salt="a"), key(adapter=Adapter("a"))}) == 3


def test_a_long_history_gets_a_checkpoint_at_its_first_message_its_last_and_few_between():
    turn = [1] * 99 + [0]
    assert checkpoints(turn * 30 + [0, 2, 2, 0], {0}) == [99, 1199, 2299, 2999]
    assert checkpoints([1] * 500, {0}) == [499]
    assert checkpoints([1] * 20, {0}) == []
