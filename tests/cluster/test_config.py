import pytest

from cluster.config.schema import Config
from cluster.config.yaml_file import read_yaml
from cluster.errors import ConfigError

CLEAN = "models:\n  - name: chat\n    source: acme/model\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return read_yaml(tmp_path / "config.yaml", Config)

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("\n", "  \r\n"), "utf-8"),
        (f"---\n{CLEAN}    pools:\n    # - engine: vllm\nlimits:\n", "utf-8"),
        (f"{CLEAN}    pools: [{{replicas: {{min: 1}}}}]", "utf-8"),
    ],
)
def test_a_file_as_people_save_it(read, text, encoding):
    assert read(text, encoding) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "models is required"),
        ("- chat", "expected keys with values"),
        (CLEAN.replace("source", "sorce"), r"models\[0\].sorce is not a known key.*'source'"),
        (CLEAN + "    threads: 2", "belongs in the pool section"),
        (CLEAN + "    source: other", "line 4: the key 'source' appears twice"),
        (CLEAN + "\taliases: []", "line 4.*not tabs"),
        (CLEAN.replace(": ", ":\xa0"), "no-break spaces"),
        (CLEAN + "    revision: 0123", "put it in quotes"),
        (CLEAN + "    revision: 2026-02-30", "bad date or number.*quotes"),
        (CLEAN + "    context_length: yes", "reads this value as true"),
        (CLEAN + "    aliases: [chat]", "'chat' is the name of two"),
        (CLEAN + "keys_file:", "keys_file is blank"),
        (CLEAN + "keys_file: ' '", "keys_file is blank"),
        (CLEAN + "keys_file: k.yaml\nno_auth: true", "no_auth is set beside API keys"),
        (CLEAN + "allowed_origins: chat.example.com", "is not an origin"),
        (CLEAN.replace("chat", "my chat"), "is not a name"),
        (CLEAN + "    pools: [{replicas: {min: 3, max: 2}}]", r"replicas: min \(3\) is above"),
        (CLEAN + "    pools: [{engine: vllm}, {engine: vllm}]", "its own name"),
        (CLEAN + "    pools: [{engine: llamacpp, gpus: 1}]", "runs on CPUs"),
        (CLEAN + "    pools: [{engine: llamacpp, engine_args: {n_ctx: 1}}]", "n_ctx is unknown"),
        (
            CLEAN + "    pools: [{engine: llamacpp, engine_args: {quantization: q3}}]",
            "quantization",
        ),
        (CLEAN + "splits: {default: {chta: 1}}", "'chta', which is not"),
        (CLEAN + "routers: {min: 0, max: 2}", "routers.min"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(read, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read(text)
    assert "\n" not in str(caught.value)
