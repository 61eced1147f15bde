import pytest

from cluster.config.kv_cache import format_size
from cluster.config.schema import Config
from cluster.config.yaml_file import read_yaml
from cluster.errors import ConfigError

CLEAN = "models:\n  - name: chat\n    source: acme/model\n"


def cached(keys):
    return f"{CLEAN}    pools: [{{kv_cache: {{{keys}}}}}]"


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
    ("written", "size", "shown"),
    [
        ("512MiB", 2**29, "512 MiB"),
        ("4Gi", 2**32, "4 GiB"),
        ("4 gib", 2**32, "4 GiB"),
        ("4GB", 4 * 10**9, "4 GB"),
        ("4G", 4 * 10**9, "4 GB"),
        ("1.5TiB", 3 * 2**39, "1.5 TiB"),
        ("1.1GB", 11 * 10**8, "1.1 GB"),
        ("4_294_967_296", 2**32, "4 GiB"),
        ("123456789", 123456789, "117.7 MiB"),
        ("0", 0, "0"),
    ],
)
def test_a_size(read, written, size, shown):
    config = read(cached(f"memory: {written}"))
    assert config.models[0].pools[0].kv_cache.memory == size
    assert Config.model_validate_json(config.model_dump_json()) == config
    assert format_size(size) == shown


@pytest.mark.parametrize(
    ("keys", "size"),
    [("", 0), ("disk: 1GiB", 2**30), ("path: kv", 2**34), ("path: kv, disk: 1GiB", 2**30)],
)
def test_either_disk_or_path_gives_a_disk_tier(read, keys, size):
    assert read(cached(keys)).models[0].pools[0].kv_cache.disk_bytes == size


def test_a_prefill_pool_needs_no_name_beside_a_pool_of_its_engine(read):
    (model,) = read(CLEAN + "    pools: [{engine: vllm}, {engine: vllm, role: prefill}]").models
    assert [pool.label for pool in model.pools] == ["vllm", "prefill"]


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
        (cached("memory: 4"), r"kv_cache.memory: 4 is less than 1 MiB: give a unit"),
        (cached("memory: 0.5"), "give a unit"),
        (cached("disk: 4KiB"), "give a larger size"),
        (cached("disk: '1,5GB'"), "is not a size"),
        (cached("disk: -1GiB"), "is not a size"),
        (cached("disk: 8Gbit"), "is not a size"),
        (cached("memory: 50%"), "is not a size"),
        (cached("memory: off"), "or 0 for none"),
        (cached("disk: 0, path: kv"), "path is set, but disk is 0"),
        (cached("path: 's3://bucket/kv'"), "not a URL"),
        (CLEAN + "    pools: [{memory: 4GiB}]", "belongs in the kv_cache section"),
        (CLEAN + "    pools: [{role: prefill}]", "add a pool without that role"),
        (CLEAN + "    pools: [{role: both}]", "'decode' or 'prefill'"),
        (CLEAN + "splits: {default: {chta: 1}}", "'chta', which is not"),
        (CLEAN + "routers: {min: 0, max: 2}", "routers.min"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(read, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read(text)
    assert "\n" not in str(caught.value)
