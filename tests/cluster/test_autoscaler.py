from hypothesis import given
from hypothesis import strategies as st

from cluster.control.autoscaler import Autoscaler, Signals


def scaler(minimum=0, maximum=8):
    return Autoscaler(slots=10, minimum=minimum, maximum=maximum, up_after_s=5, down_after_s=60)


def run(policy, target, demands, kv_usage=0.0):
    """The target after each second's demand."""
    targets = []
    for second, demand in enumerate(demands):
        if decision := policy.decide(Signals(target, target, demand, kv_usage), second):
            target = decision.replicas
        targets.append(target)
    return targets


def test_a_sleeping_pool_wakes_at_once():
    assert run(scaler(), 0, [1]) == [1]


def test_a_short_spike_adds_nothing_and_a_lasting_one_does():
    assert set(run(scaler(), 1, [40] * 4 + [5] * 10)) == {1}
    assert run(scaler(), 1, [40] * 6) == [1] * 5 + [5]


def test_it_shrinks_only_to_the_peak_of_the_quiet_time():
    assert run(scaler(), 8, [0] * 30 + [20] + [0] * 30)[-2:] == [8, 3]


def test_an_idle_pool_goes_to_zero():
    assert run(scaler(), 1, [0] * 61)[-2:] == [1, 0]


def test_a_full_cache_adds_a_replica_and_says_so():
    policy, signals = scaler(), Signals(target=2, serving=2, demand=4, kv_usage=0.95)
    policy.decide(signals, 0)
    decision = policy.decide(signals, 5)
    assert (decision.replicas, decision.reason) == (3, "the KV cache is 95% full")


def test_a_well_used_cache_keeps_its_replicas():
    assert set(run(scaler(), 2, [4] * 100, kv_usage=0.85)) == {2}


@given(st.lists(st.integers(0, 500), max_size=200), st.integers(0, 3), st.floats(0, 1))
def test_it_stays_in_bounds_and_never_sleeps_under_demand(demands, minimum, kv_usage):
    targets = run(scaler(minimum), minimum, demands, kv_usage)
    assert all(minimum <= target <= 8 for target in targets)
    assert all(target for target, demand in zip(targets, demands, strict=True) if demand)
