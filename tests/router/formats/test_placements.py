"""Where media goes in a prompt."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from cluster.errors import ConfigError, RequestError
from router.formats.placements import PLACEMENTS
from router.formats.selection import select_format
from router.models.metadata import Metadata
from router.tokenizer.quoting import unquote
from router.types.conversation import Attachment, Conversation, Message
from tests.router.formats.conversations import BELL, SPECIAL_TOKENS, assistant, ring, system

A, B = Attachment("image", "a"), Attachment("image", "b")
SOUND, CLIP = Attachment("audio", "sound"), Attachment("video", "clip")

PLAIN = "{% for m in messages %}({{ m.content }}){% endfor %}"


def reading_parts(key="text", kinds=("image", "audio", "video")):
    return (
        "{% for m in messages %}({% if m.content is string %}{{ m.content }}{% else %}"
        f"{{% for p in m.content %}}{{% if p.type == 'text' %}}{{{{ p.{key} }}}}"
        f"{{% elif p.type in {list(kinds)} %}}<own_{{{{ p.type }}}}>{{% endif %}}{{% endfor %}}"
        "{% endif %}){% endfor %}"
    )


def user(*pieces):
    return Message("user").holding(pieces)


def format_of(template=PLAIN, model_type="llama", takes_media=True, **options):
    templates = {"default": template} if template else {}
    metadata = Metadata(model_type, templates, "", SPECIAL_TOKENS, takes_media=takes_media)
    return select_format(metadata, adds_bos=False, **options)


def placed(chat_format, *messages, **options):
    """The prompt, with each placeholder followed by the URL of what it stands for."""
    prompt, spots = chat_format.render_with_media(Conversation(messages, **options), str)
    for spot in reversed(spots):
        prompt = f"{prompt[: spot.end]}{{{spot.attachment.url}}}{prompt[spot.end :]}"
    return unquote(prompt)


QWEN = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.mark.parametrize(
    ("model_types", "expected"),
    [
        ("idefics2 aya_vision llava llava_next", "(x\ny<image>{a})"),
        ("llama4 mllama", "(x\ny<|image|>{a})"),
        ("kimi_vl", "(x\ny<|media_start|>image<|media_content|><|media_pad|><|media_end|>{a})"),
        ("qwen2_vl", f"(x\ny{QWEN}{{a}})"),
        ("qwen2_5_vl", f"({QWEN}{{a}}x\ny)"),
        ("idefics3 smolvlm internvl_chat multi_modality", "(<image>{a}x\ny)"),
        ("mistral3 pixtral", "([IMG]{a}x\ny)"),
        ("gemma3n", "(x\ny<image_soft_token>{a})"),
        ("gemma3", "(x\ny<start_of_image>{a})"),
        ("llava-qwen2 bunny-llama deepseek_vl_v2", "(<image>{a}\nx\ny)"),
        ("phi3_v", "(<|image_1|>{a}x\ny)"),
        ("florence2 molmo", "{a}x\ny"),
        ("paligemma", "<image>{a}x\ny"),
    ],
)
def test_the_table_decides_for_a_template_of_plain_text(model_types, expected):
    for model_type in model_types.split():
        assert placed(format_of(PLAIN, model_type), user("x", A, "y")) == expected


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl"])
def test_qwen_takes_a_video_before_the_text(model_type):
    expected = "(<|vision_start|><|video_pad|><|vision_end|>{clip}x)"
    assert placed(format_of(PLAIN, model_type), user("x", CLIP)) == expected


@pytest.mark.parametrize("key", ["text", "content"])
@pytest.mark.parametrize("model_type", ["gemma3", "paligemma", "unheard_of"])
def test_a_template_that_writes_media_decides(key, model_type):
    prompt = placed(format_of(reading_parts(key), model_type), user("x", A, "y", CLIP, SOUND))
    assert prompt == "(x<own_image>{a}y<own_video>{clip}<own_audio>{sound})"


def test_a_template_may_demand_parts_of_all_but_the_assistant():
    template = (
        "{% for m in messages %}({% if m.role == 'assistant' %}{{ m.content + '.' }}{% else %}"
        "{% for p in m.content %}{{ '[IMG]' if p.type == 'image' else p.content }}{% endfor %}"
        "{% endif %}){% endfor %}"
    )
    prompt = placed(format_of(template), user(A, "x"), assistant("y"), user("z"))
    assert prompt == "([IMG]{a}x)(y.)(z)"


@pytest.mark.parametrize(
    ("name", "key", "expected"),
    [
        ("parts-text-first", "text", "(x\ny<own_image>{a})"),
        ("parts-images-first", "text", "(<own_image>{a}x\ny)"),
        ("image-token-pipes", "text", "(<|image|>{a}x\ny)"),
        ("bare-start-of-image", "text", "x\ny<start_of_image>{a}"),
        ("typed-content", "content", "(<own_image>{a}x\ny<own_audio>{sound})"),
        ("typed-text-first", "text", "(x\ny<own_image>{a}<own_audio>{sound})"),
        ("typed-images-first", "text", "(<own_image>{a}x\ny<own_audio>{sound})"),
    ],
)
def test_a_configured_placement_outranks_the_template(name, key, expected):
    chat_format = format_of(reading_parts(key), media_placement=name)
    sounds = [SOUND] if "audio" in expected else []
    assert placed(chat_format, user(*sounds, "x", A, "y")) == expected


def test_an_unknown_placement_is_refused():
    with pytest.raises(ConfigError, match="image-token-newline"):
        format_of(media_placement="first")


def test_images_are_numbered_through_the_conversation_and_stay_in_their_turns():
    chat = user("x", A), assistant("y"), user("z", B, CLIP), assistant("w"), user("v")
    prompt = placed(format_of(PLAIN, "phi3_v"), *chat)
    assert prompt == "(<|image_1|>{a}x)(y)(<|image_2|>{b}<|image_3|>{clip}z)(w)(v)"


def test_a_bare_prompt_needs_no_template_and_keeps_the_system_message():
    bare = format_of(None, "paligemma")
    assert placed(bare, user("z", B)) == "<image>{b}z"
    assert placed(bare, system("x"), user("z")) == "x\n\nz"
    assert placed(bare, system("x"), user("z", B)) == "<image>{b}x\n\nz"


@pytest.mark.parametrize(
    "chat_format",
    [
        *(format_of(media_placement=name) for name, row in PLACEMENTS.items() if row.bare),
        format_of(reading_parts().replace("in messages", "in messages[-1:]")),
        format_of(reading_parts().replace("in messages", "in messages[:1]")),
    ],
)
def test_a_format_of_one_turn_refuses_more_and_drops_none(chat_format):
    assert "z" in placed(chat_format, user("z", A))
    for first, last in (user("x"), user("z")), (user("x", A), user("z")), (user("x"), user("z", B)):
        with pytest.raises(RequestError, match="a single turn, and the conversation has 3"):
            placed(chat_format, first, assistant("y"), last)


def test_a_configured_format_outranks_a_bare_placement_from_the_table():
    chat_format = format_of(None, "paligemma", chat_format="moondream")
    assert placed(chat_format, user("x", A)) == "<image>{a}\n\nQuestion: x\n\nAnswer:"
    chat_format = format_of(None, "paligemma", chat_format="mistral-instruct")
    assert placed(chat_format, user("x", A)) == "[INST] <image>{a}x [/INST]"


def test_a_gguf_that_says_nothing_takes_media_where_it_was_sent():
    prompt = placed(format_of(takes_media=None), user("x", SOUND, "y", A))
    assert prompt == "(x<__media__>{sound}y<__media__>{a})"


@pytest.mark.parametrize(
    ("options", "item", "words"),
    [
        ({"takes_media": False}, A, "text alone"),
        ({"model_type": "unheard_of"}, A, "Set media_placement"),
        ({"model_type": "gemma3"}, SOUND, "takes no audio"),
        ({"template": reading_parts(kinds=["audio"])}, CLIP, "takes no image"),
    ],
)
def test_media_with_no_place_is_refused(options, item, words):
    with pytest.raises(RequestError, match=words):
        placed(format_of(**options), user("x", item))


def test_media_that_a_template_drops_is_refused():
    forgetful = format_of(reading_parts().replace("in messages", "in messages[-3:]"))
    with pytest.raises(RequestError, match="each piece of media once"):
        placed(forgetful, user("x", A), assistant("y"), user("z", B), assistant("w"), user("v"))


def test_halves_of_a_placeholder_stay_text_when_a_template_joins_them():
    hoisting = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content if p.type == 'image' %}<img>{% endfor %}"
        "{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}{% endfor %}"
    )
    assert placed(format_of(hoisting), user("<im", A, "g>")) == "<img>{a}<im\ng>"


FORMATS = [
    format_of(reading_parts()),
    *(format_of(media_placement=name) for name, row in PLACEMENTS.items() if not row.bare),
    *(format_of(chat_format=name) for name in ("moondream", "llava-1-5", "minicpm-v-2.6")),
]
TYPED = st.sampled_from(["<image>", "<ima", "ge>", "<own_image>", "<|image_1|>", "{}", "0:", " "])


@given(st.sampled_from(FORMATS), st.lists(st.lists(TYPED | st.none()), min_size=4, max_size=4))
def test_each_image_gets_one_placeholder_whatever_is_typed_and_whichever_turn(chat_format, turns):
    urls = (
        f"{turn}.{at}" for turn, pieces in enumerate(turns) for at, p in enumerate(pieces) if not p
    )
    sent = list(urls)
    waiting = iter(sent)
    opening, asking, result, last = (
        [piece or Attachment("image", next(waiting)) for piece in pieces] for pieces in turns
    )
    chat = (
        Message("system").holding(opening),
        user(*asking),
        assistant("", ring("east")),
        Message("tool", tool_call_id="call_1").holding(result),
        user(*last),
    )
    _, spots = chat_format.render_with_media(Conversation(chat, (BELL,)), str)
    assert [spot.attachment.url for spot in spots] == sent


def test_an_answer_about_an_image_can_be_continued():
    prompt = placed(format_of(reading_parts()), user(A, "x"), assistant("It is"), continues=True)
    assert prompt == "(<own_image>{a}x)(It is"


@pytest.mark.parametrize(
    ("name", "item", "placeholder"),
    [
        ("qwen2-vl-instruct", A, QWEN),
        ("Qwen3-VL-Instruct", CLIP, "<|vision_start|><|video_pad|><|vision_end|>"),
        ("qwen2-audio-instruct", SOUND, "<|audio_bos|><|AUDIO|><|audio_eos|>"),
        ("qwen2.5-omni", SOUND, "<|audio_bos|><|AUDIO|><|audio_eos|>"),
        ("gemma-3-1b-it", A, "<start_of_image>"),
        ("llama-3.2-vision-instruct", A, "<|image|>"),
        ("glm-4.5v", A, "<|begin_of_image|><|image|><|end_of_image|>"),
        ("Kimi-K2.5", A, "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>"),
        ("MiniMax-M3", A, "]<]image[>["),
    ],
)
def test_a_published_template_is_rendered_as_by_transformers(
    reference_data, name, item, placeholder
):
    source = json.loads((reference_data / "chat-templates.json").read_text(encoding="utf-8"))[name]
    chat = user("x", item, "y"), assistant("z"), user(item)
    prompt, spots = format_of(source).render_with_media(Conversation(chat), str)
    part, x, y = (
        {"type": item.kind, item.kind: "url"},
        *({"type": "text", "text": t} for t in "xy"),
    )
    wire = [
        {"role": "user", "content": [x, part, y]},
        {"role": "assistant", "content": "z"},
        {"role": "user", "content": [part]},
    ]
    (expected,), _ = render_jinja_template(
        [wire], chat_template=source, add_generation_prompt=True, **SPECIAL_TOKENS
    )
    assert prompt == expected
    assert [prompt[spot.start : spot.end] for spot in spots] == [placeholder] * 2
