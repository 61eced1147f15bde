"""SmolVLM, from its checkpoint to its answers: tiny ones against transformers, and the real one."""

import asyncio

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from cluster.config.schema import ModelConfig, PoolConfig
from cluster.errors import ModelError, RequestError
from cluster.models.checkpoint import Checkpoint
from cluster.models.files import fetch, read_json
from cluster.protocol.engine import Capability, Sampling
from cluster.protocol.media import Frame, Media, Placed
from tests.models import SEEING_MODEL
from tests.pictures import drawing, image_media, video_media
from tests.tiny_models import update_json, write_seeing_model
from tests.worker.llamacpp.answers import answer, request
from tests.worker.llamacpp.test_media import noise
from worker.llamacpp.multimodal.chunks import ImageChunk, split_media
from worker.loading import load_engine, prepare_files
from worker.replica_spec import ReplicaSpec


def spec_of(source, **engine_args):
    pool = PoolConfig(engine="llamacpp", threads=1, max_sequences=2, engine_args=engine_args)
    return ReplicaSpec.of(ModelConfig(name="m", source=str(source), context_length=1024), pool)


def asking(folder, text, media, **fields):
    tokenizer = Checkpoint.read(folder).load_tokenizer()
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    at = ids.index(tokenizer.token_to_id("<image>"))
    placed = (Placed(media, at, at + 1),)
    return request(ids, media=placed, sampling=Sampling(temperature=0), **fields)


@pytest.fixture
def folder(tmp_path, monkeypatch, request):
    monkeypatch.setenv("TOKENYARD_CACHE", str(tmp_path / "cache"))
    return write_seeing_model(tmp_path / "model", getattr(request, "param", "idefics3"))


def by_transformers(folder, text, picture, ids):
    """The length of the prompt and the logprobs of `ids`, with the picture not enlarged."""
    torch.set_num_threads(1)
    images = Idefics3ImageProcessorPil(
        **read_json(folder / "preprocessor_config.json"),
        size={"longest_edge": max(picture.size)},
        max_image_size={"longest_edge": 32},
    )
    processor = Idefics3Processor(images, AutoTokenizer.from_pretrained(folder), image_seq_len=4)
    inputs = processor(picture, text, return_tensors="pt")
    tokens = torch.cat([inputs["input_ids"], torch.tensor([ids[:-1]])], 1)
    with torch.no_grad():
        model = AutoModelForImageTextToText.from_pretrained(folder)
        logits = model(tokens, pixel_values=inputs["pixel_values"]).logits[0, -len(ids) :]
    return inputs["input_ids"].shape[1], logits.log_softmax(-1)[range(len(ids)), ids].tolist()


@pytest.mark.parametrize("folder", ["idefics3", "smolvlm"], indirect=True)
async def test_tiles_and_logprobs_match_transformers(folder):
    engine = await load_engine(spec_of(folder, quantization="f32"))
    text = "the dog<image>hello"
    for size in (32, 32), (96, 64), (32, 128):
        picture = noise(0, size)
        asked = asking(folder, text, image_media(picture), logprobs=0)
        reply = await answer(engine, asked)
        length, expected = by_transformers(folder, text, picture, reply.ids)
        assert len(asked.prompt) + reply.media_tokens == length
        assert [each.chosen for each in reply.logprobs] == pytest.approx(expected, abs=0.01)
    await engine.close()


@pytest.mark.parametrize(
    ("size", "max_side", "chunks"),
    [
        ((16, 16), 1024, 1),
        ((640, 480), 1024, 1),
        ((1920, 1080), 1024, 3),
        ((3000, 4000), 1024, 5),
        ((3000, 4000), 512, 1),
        ((4000, 4000), 4000, 17),
    ],
)
def test_no_picture_is_enlarged_into_tiles(size, max_side, chunks):
    frames = (Frame(*size, b""),)
    for media, expected in (
        (Media("image", "", frames), chunks),
        (Media("video", "", frames * 2), 2),
    ):
        assert (
            sum(isinstance(chunk, ImageChunk) for chunk in split_media(media, max_side, 512))
            == expected
        )


@pytest.mark.parametrize(
    ("size", "auto", "high"),
    [((512, 400), 1, 1), ((640, 480), 1, 3), ((1920, 1080), 3, 13), ((2364, 1773), 5, 17)],
)
def test_a_high_detail_gets_the_tiles_that_lose_no_pixel(size, auto, high):
    for detail, expected in ("auto", auto), ("high", high):
        media = Media("image", "", (Frame(*size, b""),), detail=detail)
        assert (
            sum(isinstance(chunk, ImageChunk) for chunk in split_media(media, None, 512))
            == expected
        )


def test_a_video_keeps_the_size_that_its_client_chose():
    (view,) = split_media(Media("video", "", (Frame(1280, 720, b""),)), None, None)
    assert view.size == (1280, 720)


async def test_a_conversion_finds_its_projector_unless_told_not_to(folder):
    converted = prepare_files(spec_of(folder))
    assert prepare_files(spec_of(converted.path)).projector == converted.projector
    engine = await load_engine(spec_of(folder, mmproj="none"))
    assert Capability.IMAGE not in (await engine.info()).capabilities
    with pytest.raises(RequestError, match="takes image"):
        await answer(engine, asking(folder, "<image>a", image_media(drawing())))
    await engine.close()


def test_a_tower_that_would_compute_otherwise_is_refused(folder):
    config = read_json(folder / "config.json")["vision_config"]
    update_json(folder / "config.json", vision_config=config | {"hidden_act": "relu"})
    with pytest.raises(ModelError, match="vision activation is 'relu'"):
        prepare_files(spec_of(folder))


async def test_the_real_model_says_what_it_sees():
    engine = await load_engine(spec_of(SEEING_MODEL))
    folder = fetch(SEEING_MODEL, None, weights=False).path
    tokenizer = Checkpoint.read(folder).load_tokenizer()
    ends = frozenset({tokenizer.token_to_id("<end_of_utterance>")})

    async def ask(media, question):
        text = f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:"
        reply = await answer(engine, asking(folder, text, media, max_tokens=24, stop_ids=ends))
        return tokenizer.decode(reply.ids).lower()

    circle = image_media(drawing("red", "circle"))
    colour, shape = await asyncio.gather(
        ask(circle, "What color is the shape?"), ask(circle, "What shape is this?")
    )
    clip = video_media([drawing("blue", "square"), drawing("green", "circle")])
    colours = await ask(clip, "What colors appear in the video?")
    await engine.close()
    assert "red" in colour
    assert "circle" in shape
    assert "blue" in colours
    assert "green" in colours
