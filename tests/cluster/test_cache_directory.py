from hypothesis import given
from hypothesis import strategies as st

from cluster.control import cache_directory
from cluster.control.cache_directory import CacheDirectory, CacheIndex, CacheOwner
from cluster.protocol.kv_cache import Tier

OWNER = CacheOwner(("chat", "pool"), "a", "address of a", "format")
caches = st.dictionaries(st.integers(0, 9), st.sampled_from(Tier))
events = st.sampled_from(["report", "report, answer lost", "heartbeat", "restart"])


@given(st.lists(caches | events, max_size=60))
def test_a_router_only_ever_sees_a_cache_that_was_and_ends_with_the_last(script):
    replica, directory, router = CacheIndex(), CacheDirectory(), CacheIndex()
    acknowledged, history = 0, {0: {}}
    for event in [{}, *script, "report", "report", "heartbeat"]:
        if isinstance(event, dict):
            replica.replace(event)
            history[replica.serial] = event
        elif event == "restart":
            directory = CacheDirectory()
        elif event == "heartbeat":
            for update in directory.updates({"a": router.serial}).values():
                router.apply(update)
        else:
            serial = directory.report(OWNER, replica.since(acknowledged), 0)
            acknowledged = serial if event == "report" else acknowledged
        assert router.blocks == history[router.serial]
    assert router.blocks == replica.blocks


def test_only_changes_travel():
    index = CacheIndex()
    index.replace({1: Tier.ENGINE, 2: Tier.ENGINE, 3: Tier.ENGINE})
    index.replace({1: Tier.ENGINE, 2: Tier.DISK})
    assert index.since(1).changes == {2: Tier.DISK, 3: None}
    assert index.since(2) is None


def test_a_report_that_is_too_long_keeps_the_nearest_tiers(monkeypatch):
    monkeypatch.setattr(cache_directory, "MOST_BLOCKS", 1)
    index = CacheIndex()
    index.replace({1: Tier.DISK, 2: Tier.ENGINE})
    assert index.blocks == {2: Tier.ENGINE}


def test_peers_are_the_living_replicas_of_the_same_pool_and_format():
    directory = CacheDirectory()
    directory.report(CacheOwner(OWNER.pool, "silent", "silent", "format"), None, 0)
    for name, pool, kv_format in [
        ("peer", OWNER.pool, "format"),
        ("draining", OWNER.pool, "format"),
        ("quantized", OWNER.pool, "another"),
        ("stranger", ("chat", "other"), "format"),
    ]:
        directory.report(CacheOwner(pool, name, name, kv_format), None, 100)
    directory.report(OWNER, None, 100)
    directory.withdraw("draining")
    assert directory.peers(OWNER) == ["peer"]
