"""Who may call a server, as `serve` settles it, and its flags."""

import hashlib

import pytest

from cluster.config.schema import Config
from cluster.errors import ConfigError
from deployments.cli.target import config_of
from deployments.exposure import Access, check_exposure
from tests.serving import run

DIGEST = hashlib.sha256(b"secret").hexdigest()


def config(**fields):
    return Config.model_validate({"models": [{"name": "a", "source": "acme/a"}]} | fields)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "example.invalid"])
def test_off_loopback_a_server_needs_keys_or_no_auth(host):
    with pytest.raises(ConfigError, match="--api-key"):
        check_exposure(config(), host)
    for fields in {"keys_file": "keys.yaml"}, {"api_key_digests": [DIGEST]}, {"no_auth": True}:
        check_exposure(config(**fields), host)


def test_serve_refuses_before_it_starts_anything(monkeypatch):
    monkeypatch.delenv("TOKENYARD_API_KEY", raising=False)
    result = run("serve", "./no-such-model.gguf", "--host", "0.0.0.0")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "--no-auth" in result.stderr


def test_a_reload_cannot_open_the_server_even_on_loopback():
    running = config(keys_file="keys.yaml")
    access = Access.of(running, None, False, "secret")
    check_exposure(config(), "127.0.0.1")
    with pytest.raises(ConfigError, match="would open it"):
        check_exposure(access.applied_to(config()), "127.0.0.1", running)
    with pytest.raises(ConfigError, match="cannot open"):
        access.applied_to(config(no_auth=True))


def test_the_key_of_the_flag_holds_for_every_reload_and_only_its_digest_travels():
    reloaded = Access.of(config(), "secret\n", False, "other").applied_to(config())
    assert reloaded.api_key_digests == (DIGEST,)
    assert "secret" not in reloaded.model_dump_json()


@pytest.mark.parametrize(
    ("fields", "digests"), [({}, (DIGEST,)), ({"keys_file": "k"}, ()), ({"no_auth": True}, ())]
)
def test_the_variable_counts_only_where_nothing_else_is_said(fields, digests):
    given = config(**fields)
    assert Access.of(given, None, False, "secret").applied_to(given).api_key_digests == digests


@pytest.mark.parametrize(
    ("key", "no_auth", "cause"), [("", False, "blank"), ("é", False, "header"), ("k", True, "drop")]
)
def test_a_key_that_would_guard_nothing_is_refused(key, no_auth, cause):
    with pytest.raises(ConfigError, match=cause):
        Access.of(config(), key, no_auth, None)


@pytest.mark.parametrize(
    ("flags", "engine"),
    [
        ({"quantization": "f16"}, "llamacpp"),
        ({"quantization": "fp8", "engine": "vllm"}, "vllm"),
        ({"quantization": "fp8", "gpus": 1}, "vllm"),
    ],
)
def test_quantization_goes_to_the_engine(flags, engine):
    (pool,) = config_of("acme/a", **flags).models[0].pools
    assert (pool.engine, pool.engine_args) == (engine, {"quantization": flags["quantization"]})


def test_an_unknown_quantization_names_the_choices():
    with pytest.raises(ConfigError, match=r"q8_0.*--engine vllm"):
        config_of("acme/a", quantization="fp8")
