"""Images, video and audio on the real vLLM. transformers is the reference.

SmolVLM sees. A tiny random Qwen2-Audio hears, and a tiny random Qwen2-VL has video input.
"""

import asyncio
from dataclasses import replace
from importlib.util import find_spec

import pytest
import pytest_asyncio
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from cluster.errors import ContextLengthError, RequestError
from cluster.models.files import fetch
from cluster.protocol.engine import Capability, Finish, GenerateRequest, Sampling
from cluster.protocol.media import SAMPLE_RATE, Placed
from tests.models import small_folder
from tests.pictures import audio_media, drawing, image_media, tone, video_media
from tests.worker.engines import run, start_vllm

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.skipif(find_spec("vllm") is None, reason="vllm is not installed"),
]

CONTEXT = 320
PER_IMAGE = 66  # 64 of its own and three marks, in place of the placeholder.
RED, BLUE = (image_media(drawing(colour)) for colour in ("red", "blue"))
TINY_TEXT = {
    "vocab_size": 49_216,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
}


class Served:
    def __init__(self, engine, folder, placeholder):
        self.engine, self.folder, self.placeholder = engine, folder, placeholder
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def request(self, *parts, max_tokens=3, **fields):
        """Each part is text or media."""
        ids, media = [], []
        for part in parts:
            start = len(ids)
            ids += self.tokenizer.encode(part if isinstance(part, str) else self.placeholder).ids
            if not isinstance(part, str):
                media.append(Placed(part, start, len(ids)))
        greedy = Sampling(temperature=0)
        return GenerateRequest("test", tuple(ids), max_tokens, greedy, media=tuple(media), **fields)

    async def run(self, request):
        return await run(self.engine, request)


async def serve(folder, placeholder, context_length=CONTEXT, **engine_args):
    engine = await start_vllm(folder, context_length=context_length, max_sequences=2, **engine_args)
    return Served(engine, folder, placeholder)


def assert_like_transformers(answer, request, model, inputs):
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    expected = model.eval().generate(**inputs, max_new_tokens=len(answer.ids), **options)
    assert len(request.prompt) + answer.batches[0].media_tokens == inputs["input_ids"].shape[1]
    best = [row.log_softmax(-1).max().item() for row in expected.logits]
    assert list(answer.ids) == expected.sequences[0, -len(answer.ids) :].tolist()
    assert [it.chosen for it in answer.logprobs] == pytest.approx(best, abs=0.01)


def tokenizer_with(*tokens):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(small_folder())
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tokenizer


# Images


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def seeing():
    folder = fetch("HuggingFaceTB/SmolVLM-256M-Instruct", None, weights=True).path
    one_tile = {"size": {"longest_edge": 512}}
    served = await serve(folder, "<image>", mm_processor_kwargs=one_tile, skip_mm_profiling=True)
    yield served
    await served.engine.close()


def question(seeing, *media, text="What color is the circle?", **fields):
    parts = ("<|im_start|>User:", *media, f"{text}<end_of_utterance>\nAssistant:")
    stop_ids = frozenset({seeing.tokenizer.token_to_id("<end_of_utterance>")})
    return seeing.request(*parts, **{"max_tokens": 10, "stop_ids": stop_ids} | fields)


def said(served, answer):
    return served.tokenizer.decode(answer.ids).lower()


async def test_it_sees_and_its_caches_tell_images_apart(seeing):
    capabilities = (await seeing.engine.info()).capabilities
    assert capabilities & {Capability.IMAGE, Capability.AUDIO} == {Capability.IMAGE}
    red, blue, again = [await seeing.run(question(seeing, media)) for media in (RED, BLUE, RED)]
    assert "red" in said(seeing, red)
    assert "blue" in said(seeing, blue)
    assert again.ids == red.ids
    assert [it.batches[0].cached_tokens for it in (red, blue, again)] == [0, 0, 64]
    assert {it.batches[0].media_tokens for it in (red, blue, again)} == {PER_IMAGE}


async def test_a_repeated_image_is_not_looked_at_again(seeing):
    """The pixels are changed under the digest, and the prefix too, so only a cache can say red."""
    await seeing.run(question(seeing, RED, max_tokens=1))
    answer = await seeing.run(question(seeing, " Look.", replace(BLUE, digest=RED.digest)))
    assert answer.batches[0].cached_tokens == 0
    assert "red" in said(seeing, answer)


async def test_an_answer_about_an_image_resumes(seeing):
    request = question(
        seeing, BLUE, max_tokens=6, stop_ids=frozenset(), logprobs=0, confidence=True
    )
    whole = await seeing.run(request)
    rest = await seeing.run(replace(request, generated=whole.ids[:2]))
    assert (rest.ids, rest.batches[0].media_tokens) == (whole.ids[2:], PER_IMAGE)
    expected = [it.confidence for it in whole.logprobs[2:]]
    assert [it.confidence for it in rest.logprobs] == pytest.approx(expected, abs=0.01)


async def test_a_video_goes_in_as_its_frames(seeing):
    clip = video_media([drawing("green", size=(224, 126)), drawing("green", size=(224, 126))])
    answer = await seeing.run(question(seeing, clip))
    assert "green" in said(seeing, answer)
    assert answer.batches[0].media_tokens == 2 * PER_IMAGE + 1


async def test_media_takes_its_room_from_the_answer(seeing):
    def leaving(room):
        padding = CONTEXT - PER_IMAGE - len(question(seeing, RED).prompt) - room
        return question(seeing, RED, "1" * padding, max_tokens=200, stop_ids=frozenset())

    answer = await seeing.run(leaving(2))
    assert (len(answer.ids), answer.finish) == (2, Finish.LENGTH)
    with pytest.raises(ContextLengthError, match=f"{CONTEXT} tokens"):
        await seeing.run(leaving(0))


async def test_an_image_of_a_refused_request_still_works(seeing):
    yellow = image_media(drawing("yellow"))
    with pytest.raises(ContextLengthError):
        await seeing.run(question(seeing, yellow, "1" * CONTEXT))
    with pytest.raises(RequestError, match="logprobs"):
        await seeing.run(question(seeing, yellow, prompt_logprobs=0))
    assert "yellow" in said(seeing, await seeing.run(question(seeing, yellow)))


# Audio


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def hearing(tmp_path_factory):
    import torch
    import transformers as hf

    folder = tmp_path_factory.mktemp("hearing")
    tokenizer = tokenizer_with("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    encoder = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
    config = hf.Qwen2AudioConfig(
        audio_config=encoder | {"d_model": 64, "initializer_range": 0.2},
        text_config=TINY_TEXT | {"model_type": "qwen2"},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    torch.manual_seed(0)
    model = hf.Qwen2AudioForConditionalGeneration(config)
    processor = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(feature_size=128), tokenizer)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    # transformers nests the text model one level deeper than the published checkpoint does.
    weights = load_file(folder / "model.safetensors")
    published = {name.replace(".model.model.", ".model."): it for name, it in weights.items()}
    save_file(published, folder / "model.safetensors")
    served = await serve(folder, "<|audio_bos|><|AUDIO|><|audio_eos|>", context_length=1024)
    served.model, served.processor = model, processor
    yield served
    await served.engine.close()


async def test_it_hears_what_transformers_does(hearing):
    capabilities = (await hearing.engine.info()).capabilities
    assert capabilities & {Capability.IMAGE, Capability.AUDIO} == {Capability.AUDIO}
    pairs = [[(440, 2.0), (880, 0.5)], [(3000, 2.0), (880, 0.5)]]
    requests = [
        hearing.request(audio_media(*one), "or", audio_media(*other), "Which?", logprobs=0)
        for one, other in pairs
    ]
    answers = await asyncio.gather(*map(hearing.run, requests))
    text = f"{hearing.placeholder}or{hearing.placeholder}Which?"
    for pair, request, answer in zip(pairs, requests, answers, strict=True):
        sounds = [tone(*sound) for sound in pair]
        inputs = hearing.processor(
            text=text, audio=sounds, sampling_rate=SAMPLE_RATE, return_tensors="pt"
        )
        assert_like_transformers(answer, request, hearing.model, inputs)
    assert abs(answers[0].logprobs[0].chosen - answers[1].logprobs[0].chosen) > 0.02


@pytest.mark.parametrize(("seconds", "reason"), [(31, "hears 30 s"), (0.001, "too short")])
async def test_a_sound_that_it_cannot_hear_whole_is_refused(hearing, seconds, reason):
    with pytest.raises(RequestError, match=reason):
        await hearing.run(hearing.request(audio_media(seconds=seconds), "What is it?"))
    await hearing.engine.check_health()


# Video


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def watching(tmp_path_factory):
    pytest.importorskip("torchvision", reason="transformers' video processors need torchvision")
    import torch
    import transformers as hf

    folder = tmp_path_factory.mktemp("watching")
    marks = {
        "vision_start": "<|vision_start|>",
        "video": "<|video_pad|>",
        "vision_end": "<|vision_end|>",
        "image": "<|image_pad|>",
    }
    tokenizer = tokenizer_with(*marks.values())
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [4, 6, 6]}
    config = hf.Qwen2VLConfig(
        text_config=TINY_TEXT | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 64, "hidden_size": 64, "num_heads": 2},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(it) for name, it in marks.items()},
    )
    torch.manual_seed(0)
    model = hf.Qwen2VLForConditionalGeneration(config)
    size = {"size": {"shortest_edge": 56 * 56, "longest_edge": 224 * 224}}
    processor = hf.Qwen2VLProcessor(
        hf.Qwen2VLImageProcessor(**size), tokenizer, hf.Qwen2VLVideoProcessor(**size)
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    served = await serve(folder, "")
    served.model, served.processor = model, processor
    yield served
    await served.engine.close()


@pytest.mark.parametrize("kind", ["video", "image"])
async def test_a_video_is_native_where_its_placeholder_is(watching, kind):
    frames = [drawing(colour, size=(112, 84)) for colour in ("red", "green", "blue")]
    watching.placeholder = f"<|vision_start|><|{kind}_pad|><|vision_end|>"
    request = watching.request(video_media(frames), "What happens?", logprobs=0)
    media, count = ({"videos": [frames]}, 1) if kind == "video" else ({"images": frames}, 3)
    text = watching.placeholder * count + "What happens?"
    inputs = watching.processor(text=text, **media, return_tensors="pt")
    assert_like_transformers(await watching.run(request), request, watching.model, inputs)
