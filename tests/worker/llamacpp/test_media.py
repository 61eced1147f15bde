"""Media in the batching loop, on tiny random models. mtmd's own decoding is the reference."""

import asyncio
import ctypes
import threading
from contextlib import aclosing, closing
from dataclasses import replace

import numpy as np
import pytest
from llama_cpp import llama_cpp as llama
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image

from cluster.errors import (
    ContextLengthError,
    EngineError,
    ModelError,
    RequestError,
    UnavailableError,
)
from cluster.protocol.engine import Capability, Finish, Sampling
from cluster.protocol.inspection import Inspection
from cluster.protocol.media import Placed
from tests.pictures import audio_media, image_media, video_media
from tests.worker.llamacpp.answers import answer, request
from tests.worker.llamacpp.tiny import VOCABULARY, write_tiny
from tests.worker.llamacpp.tiny_projectors import write_projector
from worker.llamacpp.core.loop import Loop
from worker.llamacpp.core.scheduler import Scheduler
from worker.llamacpp.loading.planning import Disk, Mmproj
from worker.llamacpp.multimodal import buffer
from worker.llamacpp.multimodal.cache import EmbeddingCache
from worker.llamacpp.multimodal.chunks import ImageChunk
from worker.llamacpp.native.model import LlamaModel
from worker.llamacpp.native.projector import Projector

MROPE, NON_CAUSAL, WINDOWED, HEARING = KINDS = (
    ("qwen2vl", "qwen2vl_merger"),
    ("llama", "gemma3"),
    ("gemma2", "gemma3"),
    ("llama", "qwen2a"),
)
TEXT = (270, 271, 272)
PLACEHOLDER = (299, 298)


def noise(seed, size=(64, 40)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def picture(seed, size=(64, 40)):
    return image_media(noise(seed, size))


def showing(*media, max_tokens=8, after=TEXT, **fields):
    prompt, placed = TEXT, []
    for each in media:
        placed.append(Placed(each, len(prompt), len(prompt) + len(PLACEHOLDER)))
        prompt += PLACEHOLDER + after
    return request(prompt, max_tokens, media=tuple(placed), logprobs=0, **fields)


def chosen(reply):
    return [each.chosen for each in reply.logprobs]


@pytest.fixture
def sensing(start, tmp_path):
    def start_engine(kind=MROPE, max_image_side=128, **settings):
        architecture, projector = kind
        path = write_projector(tmp_path / "mmproj.gguf", projector)
        return start(architecture, mmproj=Mmproj(path, max_image_side), **settings)

    return start_engine


@pytest.fixture
def encoded(monkeypatch):
    """Every chunk that is encoded to its end."""
    chunks, encode = [], Projector.encode

    def counted(projector, chunk, pause):
        rows = encode(projector, chunk, pause)
        chunks.append(chunk)
        return rows

    monkeypatch.setattr(Projector, "encode", counted)
    return chunks


def bitmaps_of(media):
    if media.kind == "audio":
        samples = ctypes.cast(media.samples, ctypes.POINTER(ctypes.c_float))
        yield mtmd.mtmd_bitmap_init_from_audio(len(media.samples) // 4, samples)
    for frame in media.frames:
        pixels = ctypes.cast(frame.rgb, ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(frame.width, frame.height, pixels)
        mtmd.mtmd_bitmap_set_is_video(bitmap, media.kind == "video")
        mtmd.mtmd_bitmap_set_mergeable(bitmap, media.kind == "video")
        yield bitmap


def by_mtmd(folder, kind, asked, ids):
    """The length of the prompt and the logprobs of `ids`, from mtmd's helper for one sequence."""
    model = LlamaModel(write_tiny(folder / "reference.gguf", kind[0]))
    with closing(model), closing(Projector(folder / "mmproj.gguf", model, 1)) as projector:
        params = llama.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = 1024
        params.n_threads = params.n_threads_batch = 1
        context = llama.llama_init_from_model(model.pointer, params)
        position, length = llama.llama_pos(0), 0

        def read(tokens):
            batch = llama.llama_batch_init(len(tokens), 0, 1)
            batch.n_tokens = len(tokens)
            for n, token in enumerate(tokens):
                batch.token[n], batch.pos[n], batch.logits[n] = token, position.value + n, True
                batch.n_seq_id[n], batch.seq_id[n][0] = 1, 0
            assert llama.llama_decode(context, batch) == 0
            llama.llama_batch_free(batch)
            position.value += len(tokens)
            row = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (VOCABULARY,))
            return row - np.logaddexp.reduce(row)

        read(TEXT)
        for placed in asked.media:
            bitmaps = list(bitmaps_of(placed.media))
            text = mtmd.mtmd_default_marker() * len(bitmaps)
            prompt = ctypes.pointer(mtmd.mtmd_input_text(text, len(text), False, True))
            array = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
            chunks, pointer = mtmd.mtmd_input_chunks_init(), projector._pointer
            assert not mtmd.mtmd_tokenize(pointer, chunks, prompt, array, len(bitmaps))
            assert not mtmd.mtmd_helper_eval_chunks(
                pointer, context, chunks, position, 0, 1024, False, ctypes.pointer(position)
            )
            length += mtmd.mtmd_helper_get_n_tokens(chunks) + len(TEXT)
            rows = [read(TEXT)]
        rows += [read([token]) for token in ids[:-1]]
        llama.llama_free(context)
    return len(TEXT) + length, [row[token] for row, token in zip(rows, ids, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
async def test_media_cut_across_steps_computes_what_mtmd_does(sensing, tmp_path, kind):
    engine = sensing(kind, context_length=1024, step_tokens=7)
    clip = video_media([noise(seed, (32, 48)) for seed in range(3)])
    asked = showing(audio_media()) if kind == HEARING else showing(picture(0), clip, picture(1))
    reply = await answer(engine, asked)
    length, expected = by_mtmd(tmp_path, kind, asked, reply.ids)
    assert len(asked.prompt) + reply.media_tokens == length
    assert chosen(reply) == pytest.approx(expected, abs=0.01)
    modality = Capability.AUDIO if kind == HEARING else Capability.IMAGE
    assert (await engine.info()).capabilities & {Capability.IMAGE, Capability.AUDIO} == {modality}


@pytest.mark.parametrize("kind", [MROPE, NON_CAUSAL, WINDOWED])
async def test_reuse_eviction_and_preemption_change_no_answer(sensing, tmp_path, kind, monkeypatch):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: preempted.append(preempt(self)))
    engine = sensing(kind, kv_tokens=256, step_tokens=16)
    requests = [
        showing(picture(seed % 3), max_tokens=70, sampling=Sampling(seed=seed)) for seed in range(9)
    ]
    replies = await asyncio.gather(*(answer(engine, asked) for asked in requests))
    assert preempted
    for asked, reply in zip(requests, replies, strict=True):
        _, expected = by_mtmd(tmp_path, kind, asked, reply.ids)
        assert chosen(reply) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("kind", [MROPE, NON_CAUSAL])
async def test_the_prefix_cache_tells_images_apart(sensing, encoded, kind):
    engine = sensing(kind, kv_tokens=1024)
    first = await answer(engine, showing(picture(0)))
    other = await answer(engine, showing(picture(1)))
    again = await answer(engine, showing(picture(0)))
    length = len(showing(picture(0)).prompt) + first.media_tokens
    assert again.cached_tokens == length - 1
    assert 0 < other.cached_tokens < length - 36
    assert chosen(again) == pytest.approx(chosen(first), abs=0.01)
    assert chosen(other) != pytest.approx(chosen(first), abs=0.01)
    assert len(encoded) == 2


async def test_an_image_is_encoded_once_for_each_salt(sensing, encoded):
    engine = sensing()
    await asyncio.gather(*(answer(engine, showing(picture(0))) for _ in range(4)))
    await answer(engine, showing(picture(1), picture(0)))
    assert len(encoded) == 2
    assert (await answer(engine, showing(picture(0), cache_salt="other"))).cached_tokens == 0
    assert len(encoded) == 3


def test_the_cache_drops_what_was_used_longest_ago():
    cache = EmbeddingCache(capacity=100)
    for key in "abac":
        if not cache.get(key):
            cache.put(key, {-1: np.zeros(10, np.float32)})
    assert [bool(cache.get(key)) for key in "abc"] == [True, False, True]


async def test_another_replica_resumes_the_answer(sensing):
    asked = showing(picture(0), max_tokens=12, sampling=Sampling(seed=3, frequency_penalty=1))
    whole = await answer(sensing(), asked)
    second = sensing()
    for cut in (5, 12):
        rest = await answer(second, replace(asked, generated=whole.ids[:cut]))
        assert (rest.ids, rest.finish) == (whole.ids[cut:], Finish.LENGTH)
        assert rest.media_tokens == whole.media_tokens


async def test_max_tokens_is_lowered_to_what_fits(sensing, encoded):
    engine = sensing(context_length=128)
    with pytest.raises(ContextLengthError, match=r"80 of them media.* context of 128"):
        await answer(engine, showing(picture(0), picture(1)))
    assert not encoded
    asked = showing(picture(0), max_tokens=1000)
    reply = await answer(engine, asked)
    assert reply.finish == Finish.LENGTH
    assert len(asked.prompt) + reply.media_tokens + len(reply.ids) == 128


async def test_a_large_image_is_shrunk(sensing):
    engine = sensing(max_image_side=64)
    small, large = [await answer(engine, showing(picture(0, (8 * n, 5 * n)))) for n in (8, 100)]
    assert small.media_tokens == large.media_tokens


def detailed(media):
    return replace(media, detail="high", digest=f"high {media.digest}")


async def test_a_high_detail_is_not_shrunk_unless_the_pool_says_so(sensing):
    wide, token = picture(0, (2048, 16)), 8 * 8  # The pixels of a token.
    free, capped = (sensing(max_image_side=side, context_length=1024) for side in (None, 1024))
    auto, high = [await answer(free, showing(each)) for each in (wide, detailed(wide))]
    assert high.media_tokens - auto.media_tokens == (2048 * 16 - 1024 * 8) // token
    assert (await answer(capped, showing(detailed(wide)))).media_tokens == auto.media_tokens


async def test_an_image_that_outgrows_the_memory_is_refused_alone(sensing, monkeypatch, encoded):
    initialise = Projector.__init__

    def reserving_little(projector, *args):
        initialise(projector, *args)
        assert projector.reserved_side == 46 * 8  # What mtmd warms Qwen2-VL up with.
        assert projector.buffer_bytes
        projector.reserved_side = 64

    monkeypatch.setattr(Projector, "__init__", reserving_little)
    engine = sensing(max_image_side=None)
    await answer(engine, showing(picture(0, (80, 80))))
    monkeypatch.setattr(buffer, "available_memory", lambda: 1000)
    with pytest.raises(RequestError, match=r"144 tokens may need .* lower detail"):
        await answer(engine, showing(picture(1, (96, 96))))
    await answer(engine, showing(picture(2, (80, 80))))  # The buffer has grown to this already.
    assert [chunk.size for chunk in encoded] == [(80, 80)] * 2


@pytest.mark.parametrize("kind", [MROPE, NON_CAUSAL])
@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000)])
async def test_a_sliver_of_an_image_is_answered(sensing, kind, size):
    assert len((await answer(sensing(kind), showing(picture(0, size)))).ids) == 8


async def test_sounds_are_told_apart_however_short(sensing):
    engine = sensing(HEARING, context_length=1024)
    sounds = audio_media(440), audio_media(2000), audio_media(seconds=1 / 16_000)
    replies = [await answer(engine, showing(sound)) for sound in sounds]
    assert len({reply.logprobs[0].chosen for reply in replies}) == 3


@pytest.fixture
def held(monkeypatch):
    """Keeps an encoder pausing at its first operation until `go_on` is set."""
    inside, go_on, pause = threading.Event(), threading.Event(), Loop.pause

    def pausing(loop):
        inside.set()
        pause(loop)
        while not go_on.wait(0.001):
            pause(loop)

    monkeypatch.setattr(Loop, "pause", pausing)
    yield lambda: asyncio.to_thread(inside.wait, 60), go_on.set
    go_on.set()


async def test_other_streams_go_on_inside_an_encoding(sensing, held, tmp_path):
    inside, go_on = held
    engine, asked = sensing(), showing(picture(0))
    seeing = asyncio.create_task(answer(engine, asked))
    assert await inside()
    assert len((await answer(engine, request(TEXT, 20))).ids) == 20
    assert not seeing.done()
    go_on()
    reply = await seeing
    assert chosen(reply) == pytest.approx(by_mtmd(tmp_path, MROPE, asked, reply.ids)[1], abs=0.01)


async def test_a_cancelled_encoding_stops_and_leaves_nothing(sensing, held, encoded, tmp_path):
    inside, go_on = held
    engine, asked = sensing(), showing(picture(0))
    async with aclosing(engine.generate(asked)) as stream:
        reading = asyncio.ensure_future(anext(stream))
        assert await inside()
        reading.cancel()
        await asyncio.wait([reading])
    await answer(engine, request(TEXT))
    assert not encoded
    go_on()
    reply = await answer(engine, asked)
    assert chosen(reply) == pytest.approx(by_mtmd(tmp_path, MROPE, asked, reply.ids)[1], abs=0.01)


async def test_closing_interrupts_an_encoding(sensing, held):
    engine = sensing()
    seeing = asyncio.create_task(answer(engine, showing(picture(0))))
    assert await held[0]()
    await engine.close()
    with pytest.raises(UnavailableError):
        await seeing


async def test_a_failure_to_encode_ends_that_request_alone(sensing, monkeypatch):
    engine = sensing()
    with monkeypatch.context() as patch:
        patch.setattr(ImageChunk, "pixels", lambda *_: None)  # mtmd refuses to encode a blank.
        with pytest.raises(EngineError, match="could not encode"):
            await answer(engine, showing(picture(0)))
    assert (await answer(engine, showing(picture(0)))).finish == Finish.LENGTH


async def test_what_cannot_be_done_is_refused(sensing, start):
    engine, asked = sensing(), showing(picture(0))
    for refused, reason in (
        (showing(audio_media()), "takes audio input"),
        (replace(asked, prompt_logprobs=0), "cannot be scored"),
        (
            replace(asked, inspection=Inspection(frozenset({"loss"}))),
            "inspection of a prompt with media",
        ),
        (replace(asked, media=asked.media * 2), "not placed in order"),
        (replace(asked, media=(Placed(picture(0), 7, 9),)), "not placed in order"),
    ):
        with pytest.raises(RequestError, match=reason):
            await answer(engine, refused)
    with pytest.raises(RequestError, match="takes image or video input"):
        await answer(start(), asked)


async def test_a_file_that_is_no_projector_is_named(start, tmp_path):
    wrong = write_tiny(tmp_path / "wrong.gguf", "llama")
    with pytest.raises(ModelError, match=r"cannot load the projector .*wrong\.gguf.*mmproj"):
        start(mmproj=Mmproj(wrong, 128))


@pytest.mark.parametrize("kind", [MROPE, NON_CAUSAL, WINDOWED])
async def test_a_prefix_with_media_comes_back_from_disk_for_that_media_alone(
    sensing, tmp_path, kind
):
    def start():
        return sensing(kind, context_length=1024, disk=Disk(tmp_path / "kv", 2**30))

    def asked(second):
        return showing(picture(1), second, after=TEXT * 30, sampling=Sampling(seed=1))

    engine = start()
    first = await answer(engine, asked(picture(2)))
    await engine.close()
    again = await answer(start(), asked(picture(2)))
    assert again.cached_tokens > 2 * 90 + first.media_tokens - 64
    assert (again.ids, chosen(again)) == (first.ids, pytest.approx(chosen(first), abs=0.02))
    other = await answer(start(), asked(picture(3)))
    assert other.cached_tokens < 3 + 90 + first.media_tokens


@pytest.mark.parametrize("damaged", [False, True])
async def test_media_is_encoded_again_only_if_its_stored_prefix_is_lost(
    sensing, tmp_path, encoded, damaged
):
    asked = showing(picture(1), after=TEXT * 50, sampling=Sampling(seed=1))
    engine = sensing(disk=(disk := Disk(tmp_path / "kv", 2**30)))
    first = await answer(engine, asked)
    await engine.close()
    for path in disk.path.glob("*/*/*/*") if damaged else ():
        path.write_bytes(b"")
    again = await answer(sensing(disk=disk), asked)
    assert (again.ids, len(encoded)) == (first.ids, 1 + damaged)
