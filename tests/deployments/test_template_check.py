from tests.conftest import SMALL_MODEL
from tests.router.derivation.templates import template
from tests.serving import run


def test_a_bare_template_shows_what_was_derived(tmp_path):
    path = tmp_path / "new.jinja"
    path.write_text(template("the name as a key"))
    result = run("check", path)
    assert result.returncode == 0, result.stderr
    assert '"<qg>...</qg>"' in result.stdout
    assert r'"<qa>[{\"get_weather\": {\"city\": \"Paris\", ' in result.stdout
    assert result.stdout.count("pass") == 4


def test_a_template_that_does_not_parse_back_fails_with_the_remedy(tmp_path):
    path = tmp_path / "new.jinja"
    path.write_text(template("tags round keys").replace("</qa>", ""))
    result = run("check", path)
    assert result.returncode == 1
    assert "no tag that closes a call. Set tool_parser" in result.stdout
    assert "FAIL" in result.stdout


def test_a_hub_name_needs_no_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    result = run("check", SMALL_MODEL, "--no-weights")
    assert result.returncode == 0, result.stderr
    assert "tool calls as hermes (the template has no tools of its own)" in result.stdout
    assert list(tmp_path.rglob("tokenizer_config.json"))
    assert not list(tmp_path.rglob("*.safetensors"))
