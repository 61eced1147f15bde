import json

import gguf
import pytest
from transformers import AutoTokenizer

from cluster.errors import ModelError
from cluster.models.files import ModelFiles
from router.models.loader import read_text_side
from tests.tiny_models import TEMPLATE, update_json, write_model, write_text_side
from worker.llamacpp.convert import ensure_gguf

NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]


def read(path):
    return read_text_side(ModelFiles(str(path), path))


def test_template_precedence(tmp_path):
    def templates():
        metadata = read(tmp_path)[1]
        return metadata.templates, metadata.template_origin

    write_text_side(tmp_path, chat_template=None)
    assert templates() == ({}, "")
    write_text_side(tmp_path)
    assert templates() == ({"default": TEMPLATE}, "tokenizer_config.json")
    write_text_side(tmp_path, chat_template=NAMED)
    assert templates()[0] == AutoTokenizer.from_pretrained(tmp_path).chat_template
    update_json(tmp_path / "chat_template.json", chat_template="json")
    assert templates() == ({"default": "json"}, "chat_template.json")
    (tmp_path / "chat_template.jinja").write_bytes("é\r\n".encode())
    assert templates() == ({"default": "é\n"}, "chat_template.jinja")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/rag.jinja").write_text("rag")
    assert templates()[0] == AutoTokenizer.from_pretrained(tmp_path).chat_template


def test_special_tokens_are_those_of_transformers(tmp_path):
    write_text_side(tmp_path, pad_token=None, add_bos_token=True, image_token="[INST]")
    update_json(tmp_path / "special_tokens_map.json", eos_token={"content": "<|turn|>"})
    expected = AutoTokenizer.from_pretrained(tmp_path).special_tokens_map
    assert read(tmp_path)[1].special_tokens == expected


def test_a_multimodal_config(tmp_path):
    nested = {"vocab_size": 512, "eos_token_id": 7}
    update_json(tmp_path / "config.json", model_type="idefics3", text_config=nested)
    tokenizer, metadata = read(write_text_side(tmp_path))
    assert (tokenizer.size, metadata.architecture) == (512, "idefics3")
    assert metadata.eos_ids == {7, tokenizer.added["</s>"]}


@pytest.mark.parametrize("kind", ["qwen", "prepend"])
def test_a_converted_gguf_says_what_its_checkpoint_does(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("TOKENYARD_CACHE", str(tmp_path / "cache"))
    folder = write_text_side(write_model(tmp_path / "m", kind=kind), kind, chat_template=NAMED)
    added = read(folder)[0].added
    sampling = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
    update_json(folder / "generation_config.json", eos_token_id=[added["[INST]"]], **sampling)
    update_json(folder / "config.json", eos_token_id=added["<|turn|>"])
    for path in (folder, ensure_gguf(ModelFiles("m", folder))):
        metadata = read(path)[1]
        assert metadata.architecture == "llama"
        assert metadata.templates == {"default": "plain", "tool_use": "tools"}
        assert metadata.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
        assert metadata.eos_ids == {added[text] for text in ("</s>", "[INST]", "<|turn|>")}
        assert metadata.sampling_defaults == sampling
        assert isinstance(metadata.sampling_defaults["top_k"], int)


def write_vocabulary(path, architecture="llama"):
    """As other converters write it: a role marker is only "user defined"."""
    writer = gguf.GGUFWriter(path, architecture)
    tokens = ["<unk>", "<s>", "</s>", "<|user|>", "▁", *(f"<0x{b:02X}>" for b in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3, 4, 1] + [6] * 256)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def test_an_unflagged_role_marker_in_a_gguf(tmp_path, capfd):
    tokenizer, metadata = read(write_vocabulary(tmp_path / "m.gguf"))
    ids = tokenizer.encode_rendered("<|user|>" + tokenizer.quote("a<|user|>"))
    assert [i for i in ids if i in tokenizer.control_ids] == [3]
    assert b"".join(map(tokenizer.bytes_of, ids)) == b"<|user|> a<|user|>"
    assert metadata.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert capfd.readouterr().err == ""


def test_a_long_run_of_one_character_does_not_crash_llama_cpp(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("deepseek-llm")  # One that llama.cpp splits with std::regex.
    writer.add_token_list(["a", "<", "Ċ", "aa"])
    writer.add_token_merges(["a a"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert read(tmp_path / "m.gguf")[0].encode_rendered("<" * 100_000) == [1] * 100_000


def test_a_gguf_that_llama_cpp_cannot_read(tmp_path):
    with pytest.raises(ModelError, match="cannot read the vocabulary"):
        read(write_vocabulary(tmp_path / "m.gguf", "unheard-of"))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{", "Cannot read"),
        ("config.json", "{", "Cannot read"),
        ("generation_config.json", "[]", "JSON object"),
        ("tokenizer_config.json", json.dumps({"chat_template": ["x"]}), "malformed chat_template"),
        ("tokenizer_config.json", json.dumps({"added_tokens_decoder": [1]}), "malformed added"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, content, words):
    path = write_text_side(tmp_path) / name
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    with pytest.raises(ModelError, match=words) as caught:
        read(tmp_path)
    assert name in str(caught.value)
