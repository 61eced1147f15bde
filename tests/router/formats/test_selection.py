import pytest

from cluster.errors import ConfigError, ModelError, RequestError
from router.formats.selection import NoFormatError, select_format
from router.models.metadata import Metadata
from tests.router.formats.conversations import BELL, CHATML, named, render, templated, user

WITH_TEMPLATE = Metadata("qwen2", {"default": CHATML}, "tokenizer_config.json")


def test_the_config_outranks_the_template_which_outranks_the_architecture():
    configured = select_format(WITH_TEMPLATE, "vicuna")
    assert (configured.name, configured.reason) == ("vicuna", "chat_format names it")
    own = select_format(WITH_TEMPLATE)
    assert own.name == "template"
    assert "tokenizer_config.json" in own.reason
    known = select_format(Metadata("qwen2"))
    assert known.name == "qwen"
    assert "qwen2" in known.reason


@pytest.mark.parametrize(("bos", "name"), [("<s>", "llama-2"), ("<|begin_of_text|>", "llama-3")])
def test_llamas_are_told_apart_by_their_bos(bos, name):
    assert select_format(Metadata("llama", special_tokens={"bos_token": bos})).name == name


def test_a_base_model_of_no_known_family_has_no_format():
    with pytest.raises(NoFormatError, match="chat_format"):
        select_format(Metadata("llama", special_tokens={"bos_token": "<|endoftext|>"}))


def test_a_jinja_file_is_used_with_the_models_special_tokens(tmp_path):
    path = tmp_path / "mine.jinja"
    path.write_text("{{ bos_token }}{{ messages[0].content }}")
    chat_format = named(str(path))
    assert chat_format.name == "mine.jinja"
    assert render(chat_format, user("Hi")) == "<s>Hi"


def test_a_bad_chat_format_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match=r"'vicunna' is unknown.*vicuna"):
        named("vicunna")
    path = tmp_path / "mine.jinja"
    with pytest.raises(ConfigError, match="No such file"):
        named(str(path))
    path.write_text("\n{% if %}")
    with pytest.raises(ConfigError, match="line 2"):
        named(str(path))


@pytest.mark.parametrize(
    ("templates", "cause"),
    [
        ({"default": "{% for %}"}, "line 1"),
        ({"default": "Hello"}, "leaves the message out"),
        ({"rag": CHATML}, "no default"),
    ],
)
def test_an_unusable_template_stops_the_start(templates, cause):
    with pytest.raises(ModelError, match=cause) as refusal:
        select_format(Metadata("qwen2", templates))
    assert not isinstance(refusal.value, NoFormatError)


def test_the_tool_use_variant_is_chosen_when_there_are_tools_and_names_the_dialect():
    variants = {"default": CHATML, "tool_use": "[TOOL_CALLS]{{ tools | tojson }}" + CHATML}
    chat_format = select_format(Metadata("mistral", variants))
    assert render(chat_format, user("Hi")).startswith("<|im_start|>user")
    assert render(chat_format, user("Hi"), tools=[BELL]).startswith('[TOOL_CALLS][{"type"')
    assert chat_format.dialect.name == "mistral"
    assert "[TOOL_CALLS]" in chat_format.dialect_reason


def test_a_plain_template_gets_hermes_unless_the_config_says_otherwise():
    plain = templated(CHATML)
    assert (plain.dialect.name, plain.can_reason) == ("hermes", False)
    assert templated("[gMASK]<sop>" + CHATML).dialect.name == "hermes"
    configured = templated(CHATML, "llama3")
    assert (configured.dialect.name, configured.dialect_reason) == (
        "llama3",
        "tool_parser names it",
    )


def test_tools_in_an_unknown_dialect_are_refused_until_it_is_named():
    source = "{{ tools | tojson }}" + CHATML
    unknown = templated(source)
    assert "Hi" in render(unknown, user("Hi"))
    with pytest.raises(RequestError, match=r"not show how they are called.*tool_parser") as refusal:
        render(unknown, user("Hi"), tools=[BELL])
    assert refusal.value.param == "tools"
    assert "ring_bell" in render(templated(source, "hermes"), user("Hi"), tools=[BELL])
