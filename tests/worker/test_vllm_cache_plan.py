"""What a vLLM replica decides about its KV cache, without an engine."""

import math
import os
import socket
from dataclasses import replace

import pytest

from cluster.config.kv_cache import KvCacheConfig
from cluster.errors import ConfigError
from cluster.protocol.engine import Adapter, GenerateRequest
from cluster.protocol.kv_cache import Tier
from cluster.protocol.media import Placed
from cluster.protocol.prefix import PrefixKeys
from tests.pictures import drawing, image_media
from worker.vllm.borrowed import Hook
from worker.vllm.cache.connectors import HOST_VARIABLE, connected
from worker.vllm.cache.hot_prefixes import HotPrefixes
from worker.vllm.cache.identity import kv_format
from worker.vllm.cache.index import BlockIndex, TrackedSequence
from worker.vllm.cache.plan import CacheSettings, Survey, plan_cache
from worker.vllm.cache.rates import TransferRates
from worker.vllm.launch import TooLittleMemoryError, explain_failure

GIB = 2**30
GPU_NODE = Survey(
    version=(0, 36),
    hooks=set(Hook),
    kv_format="format",
    reach="",
    device="H100",
    offloads=True,
    has_nixl=True,
    caches_prefixes=True,
    recurrent=False,
    windowed=False,
    free_shm=64 * GIB,
    free_memory=128 * GIB,
)
OWN = {"kv_transfer_config": {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}}


def plan(tiers=None, engine_args=None, prefills=False, **found):
    settings = CacheSettings(KvCacheConfig(**tiers or {}), prefills=prefills)
    return plan_cache(settings, replace(GPU_NODE, **found), engine_args or {})


@pytest.mark.parametrize(
    ("found", "size", "warns"),
    [
        ({}, 4 * GIB, False),
        ({"free_shm": 8 * GIB}, 2 * GIB, False),
        ({"free_memory": 16 * GIB}, GIB, False),
        ({"free_shm": 2**26}, 0, True),  # Docker's default.
        ({"offloads": False}, 0, False),
        ({"caches_prefixes": False}, 0, False),
    ],
)
def test_the_default_tier_is_a_small_part_of_what_is_free(caplog, found, size, warns):
    assert plan(**found).memory_bytes == size
    assert ("has no RAM tier" in caplog.text) == warns


@pytest.mark.parametrize(
    ("tiers", "circumstances", "message"),
    [
        ({"memory": "9GiB"}, {"free_shm": 8 * GIB}, "9.0 GiB of /dev/shm, but /dev/shm has 8.0"),
        ({"memory": "9GiB"}, {"free_memory": 8 * GIB}, "and memory 8.0 GiB"),
        ({"disk": "9GiB"}, {"free_shm": 2**26}, "lower kv_cache.memory, or give"),
        ({"memory": 0, "disk": "1GiB"}, {}, "through RAM"),
        ({"memory": "1GiB"}, {"offloads": False}, "only from a GPU"),
        ({"path": "/kv"}, {"caches_prefixes": False}, "prefix caching off"),
        ({"path": "/kv"}, {"version": (0, 27)}, "install 0.28"),
        ({"path": "/kv"}, {"hooks": set(Hook) - {Hook.DISK}}, "install 0.28"),
        ({"memory": "1GiB"}, {"engine_args": OWN}, "engine_args.kv_transfer_config"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tiers, circumstances, message):
    with pytest.raises(ConfigError, match=message):
        plan(tiers, **circumstances)


@pytest.mark.parametrize("own", [OWN, {"kv_offloading_size": 8}])
def test_a_users_own_connector_and_events_are_left_alone(own):
    own = own | {"kv_events_config": {"enable_kv_cache_events": True}}
    with connected(plan(engine_args=own), own) as arguments:
        assert arguments == own


@pytest.mark.parametrize(
    ("circumstances", "reason"),
    [
        ({"has_nixl": False}, "NIXL is not installed"),
        ({"engine_args": {"kv_transfer_config": None}}, "is null"),
        ({"windowed": True, "version": (0, 29)}, "before 0.30"),
        ({"hooks": set(Hook) - {Hook.TRANSFER}}, "does not fit"),
    ],
)
def test_a_prefill_replica_says_why_it_cannot_hand_over(caplog, circumstances, reason):
    assert plan(**circumstances) == replace(plan(), transfers=False)
    assert not caplog.text
    assert not plan(prefills=True, **circumstances).transfers
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("tiers", "cause", "attempts"),
    [
        ({}, "NIXL_ERR_BACKEND", [(4, False), (0, False)]),
        ({}, "cudaHostRegister failed", [(0, True), (0, False)]),
        ({"memory": "8GiB"}, "cudaHostRegister failed", [(8, False)]),
        ({"disk": "8GiB"}, "cudaHostRegister failed", [(4, False)]),
    ],
)
def test_a_failed_start_gives_up_only_what_nobody_asked_for(tiers, cause, attempts):
    current, made = plan(tiers), []
    while current := current.after_failure(cause):
        made.append((current.memory_bytes / GIB, current.transfers))
    assert made == attempts


def test_a_tier_without_room_is_not_blamed_on_the_model():
    log = "EngineCore failed to start.\nOSError: Not enough free memory in /dev/shm\n"
    assert not isinstance(explain_failure(log, RuntimeError()), TooLittleMemoryError)


def test_each_replica_has_a_port_of_its_own_on_loopback(monkeypatch):
    for name in HOST_VARIABLE, "UCX_NET_DEVICES":
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ)
    with connected(plan(), {}):
        port = int(os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"])
        assert (os.environ[HOST_VARIABLE], os.environ["UCX_NET_DEVICES"]) == ("127.0.0.1", "lo")
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
    assert dict(os.environ) == before


def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    unusable = replace(plan({"disk": "1GiB"}), folder=tmp_path / "file/vllm")
    with pytest.raises(ConfigError, match=r"cannot use .*/file/vllm"), connected(unusable, {}):
        pass


def test_the_format_follows_weights_cache_type_and_release_but_not_sizes(tmp_path):
    def of(release="0.36.0", **arguments):
        return kv_format(release, {"model": str(tmp_path), **arguments})

    (weights := tmp_path / "model.safetensors").write_bytes(b"1")
    first = of()
    assert of(gpu_memory_utilization=0.5, max_num_seqs=2) == first
    others = {of("0.35.0"), of(kv_cache_dtype="fp8"), of(hf_overrides={"rope_theta": 1})}
    weights.write_bytes(b"2")
    os.utime(weights, ns=(1, 1))
    assert len({first, of(), *others}) == 5


def prompt(length, first=0, **fields):
    return GenerateRequest("a", (first, *range(1, length)), 1, **fields)


def test_a_block_is_in_its_nearest_tier_until_its_last_copy_goes():
    index, request = BlockIndex(), prompt(130)
    index.link(TrackedSequence(request, hashes=[1, 2, 3, 4]), 32)
    first, second = PrefixKeys(request).keys[1:]
    index.apply([(0, 2, True), (0, 2, True), (0, 4, True), (1, 2, True), (2, 4, True)])
    index.apply([(0, 2, False), (0, 4, False)])
    assert index.blocks() == {first: Tier.ENGINE, second: Tier.DISK}
    index.apply([(None, 0, False)])
    assert (index.blocks()[first], index.length(request)) == (Tier.MEMORY, 128)
    index.apply([(1, 2, False)])
    assert (index.blocks(), index.length(request)) == ({second: Tier.DISK}, 0)


def test_a_key_after_media_needs_the_blocks_that_the_media_added():
    request = prompt(130, media=(Placed(image_media(drawing("red")), 70, 71),))
    index, sequence = BlockIndex(), TrackedSequence(request, media_tokens=100, hashes=[1, 2, 3])
    index.apply([(0, block, True) for block in (1, 2, 3, 4)])
    index.link(sequence, 64)
    assert index.length(request) == 64
    sequence.hashes.append(4)
    index.link(sequence, 64)
    assert index.length(request) == 128


def test_pruning_keeps_the_links_of_held_blocks_and_of_waiting_sequences():
    index = BlockIndex()
    sequences = [TrackedSequence(prompt(64, first), hashes=[first]) for first in range(1100)]
    for sequence in sequences:
        index.link(sequence, 64)
    index.apply([(0, 0, True)])
    index.prune([sequences[1]])
    index.apply([(0, 1, True), (0, 2, True)])
    assert [index.length(each.request) for each in sequences[:3]] == [64, 64, 0]


def test_the_hottest_prefix_is_the_last_turn_of_the_longest_conversation():
    hot = HotPrefixes()
    private = prompt(70, 3, keep_prefix=False), prompt(70, 4, adapter=Adapter("a"))
    for request in prompt(70), prompt(140), prompt(70, 1), prompt(70, 2, cache_salt="s"), *private:
        hot.record(request, PrefixKeys(request))
    found = [(each.prompt[0], len(each.prompt), each.cache_salt) for each in hot.hottest(1000)]
    assert found == [(0, 129, ""), (2, 65, "s"), (1, 65, "")]
    assert [each.prompt[0] for each in hot.hottest(100)] == [2]


def test_a_pull_must_save_the_time_of_asking_and_a_slow_one_is_tried_again():
    rates = TransferRates()
    rates.computed(1000, 1.0)
    assert rates.least_tokens() == 0
    rates.pulled(1000, offer_s=0.1, pull_s=0.5)
    assert rates.least_tokens() == pytest.approx(200)
    rates.pulled(1000, offer_s=0.1, pull_s=5)
    assert [rates.least_tokens() for _ in range(16)] == [math.inf] * 15 + [0]
