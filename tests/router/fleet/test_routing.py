from collections import Counter

import pytest

from cluster.protocol.engine import GenerateRequest
from router.fleet.affinity import Affinity
from router.fleet.routing import Routing
from tests.drills.simulation import route, scale

REPLICAS = [f"replica-{number}" for number in range(8)]


def about(conversation, prefix=(), salt=""):
    request = GenerateRequest("", (*prefix, *[conversation] * 64), 1, cache_salt=salt)
    return Routing.of(request, conversation)


@pytest.mark.parametrize("routers", [1, 3])
@pytest.mark.parametrize("replicas", [2, 4, 8])
def test_most_repeated_tokens_find_their_cache(replicas, routers):
    result = route(replicas, routers, conversations=200)
    assert result.cached >= 0.85
    assert result.busiest < 2


def test_they_do_in_a_full_pool_too():
    assert route(8, 2, conversations=400, occupancy=1).cached >= 0.85


def test_one_hot_prompt_does_not_pile_onto_one_replica():
    assert route(8, 2, conversations=200, one_prompt=True).busiest < 3  # Of a possible 8.


def test_a_thousand_replicas_follow_a_wave_and_go_back_to_zero():
    unserved, peak, last, _ = scale(1000)
    assert unserved < 0.01
    assert (peak, last) == (1000, 0)


def test_a_replica_that_leaves_moves_only_its_own_conversations():
    for conversation in range(100):
        preferred = Affinity().place(about(conversation), REPLICAS)
        assert (
            preferred == REPLICAS[0]
            or Affinity().place(about(conversation), REPLICAS[1:]) == preferred
        )


def test_preferences_are_spread_evenly():
    preferences = Counter(
        Affinity().place(about(conversation), REPLICAS) for conversation in range(4000)
    )
    assert all(425 < preferences[replica] < 575 for replica in REPLICAS)


def test_a_document_attracts_questions_until_it_is_hot():
    affinity, document = Affinity(), range(500, 900)
    placed = [affinity.place(about(conversation, document), REPLICAS) for conversation in range(40)]
    assert len(set(placed[:3])) == 1
    assert len(set(placed)) >= 6


def test_memory_is_bounded():
    affinity = Affinity(max_blocks=50)
    for conversation in range(100):
        affinity.place(about(conversation), REPLICAS)
    assert len(affinity) == 50
