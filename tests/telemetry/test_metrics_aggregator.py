"""Routers and a coordinator that come and go, on a clock of the test's own."""

from hypothesis import given
from hypothesis import strategies as st

from cluster.control import metric_definitions
from cluster.control.metrics_aggregator import KV_USAGE_LASTS_S, RETIRE_AFTER_S, MetricsAggregator
from cluster.protocol.engine import Load
from router.telemetry.metrics import MetricsRegistry

SERIES = (metric_definitions.FAILOVERS.name, "chat")
POOL = ("chat", "cpu")
GAUGE = (metric_definitions.WAITING.name, "chat")


class Cluster:
    def __init__(self):
        self.now = 0.0
        self.aggregator = MetricsAggregator(self.now)
        self.routers = {name: MetricsRegistry() for name in ("a", "b", "c")}
        self.counted = self.started = 0

    def count(self, router):
        self.routers[router].add(metric_definitions.FAILOVERS, 1, "chat")
        self.counted += 1

    def post(self, router, answered=True):
        metrics = self.routers[router]
        update = metrics.update(router, {GAUGE: (1,)})
        ack = self.aggregator.post(update, self.now)
        if answered:
            metrics.settle(update, ack)

    def post_unanswered(self, router):
        self.post(router, answered=False)

    def tick(self):
        self.now += 0.25
        for router in self.routers:
            self.post(router)

    def replace(self, router):
        """It leaves as a router does that drains, with a last update."""
        self.post(router)
        self.post(router)
        self.scrape(router)
        self.tick()
        del self.routers[router]
        self.started += 1
        self.routers[f"new-{self.started}"] = MetricsRegistry()

    def restart_coordinator(self, _=None):
        self.aggregator = MetricsAggregator(self.now)

    def let_hours_pass(self, _=None):
        self.tick()
        self.now += RETIRE_AFTER_S
        self.tick()

    def scrape(self, router):
        self.now += 0.01
        asked = self.now
        self.post_unanswered(router)
        while not self.aggregator.is_current(asked, self.now):
            self.tick()
        self.reading = self.aggregator.read(self.now)
        self.routers[router].keep(self.reading.snapshot)
        return self.reading.snapshot.totals().get(SERIES, (0,))[0]


STEPS = "count count post post_unanswered replace restart_coordinator let_hours_pass scrape".split()  # noqa: SIM905


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 2)), min_size=20, max_size=60))
def test_every_scrape_shows_exactly_what_was_counted(steps):
    cluster = Cluster()
    cluster.tick()
    for step, which in [*steps, ("scrape", 0)]:
        result = getattr(cluster, step)(list(cluster.routers)[which])
        if step == "scrape":
            assert result == cluster.counted


def test_a_router_that_dies_keeps_its_counts_and_loses_its_gauges_across_a_restart():
    cluster = Cluster()
    cluster.count("a")
    assert cluster.scrape("a") == 1
    assert cluster.reading.gauges[GAUGE] == (3,)
    cluster.tick()
    del cluster.routers["a"]
    cluster.restart_coordinator()
    assert cluster.scrape("b") == 1
    assert cluster.reading.gauges[GAUGE] == (2,)
    cluster.let_hours_pass()
    assert cluster.scrape("c") == 1
    assert set(cluster.reading.snapshot.routers) == {"b", "c"}


def test_an_update_holds_only_what_changed_and_may_come_late():
    cluster = Cluster()
    cluster.count("a")
    cluster.tick()
    assert cluster.routers["a"].update("a", {}).counts == {}
    cluster.count("a")
    late = cluster.routers["a"].update("a", {})
    cluster.count("a")
    cluster.tick()
    cluster.aggregator.post(late, cluster.now)
    assert cluster.scrape("b") == 3


def test_a_replica_that_falls_silent_has_no_kv_usage():
    aggregator = MetricsAggregator(0)
    aggregator.note_load(POOL, "replica", Load(1, 0.5, waiting=2), now=0)
    assert aggregator.read(1).kv_usage == {"replica": 0.5}
    assert aggregator.read(1).gauges == {(metric_definitions.ENGINE_WAITING.name, *POOL): (2,)}
    later = aggregator.read(KV_USAGE_LASTS_S)
    assert later.kv_usage == later.gauges == {}


def test_a_replicas_counters_outlast_it_and_the_coordinator_and_delay_no_scrape():
    cluster = Cluster()

    def preemptions(**replicas):
        for replica, count in replicas.items():
            cluster.aggregator.note_load(
                POOL, replica, Load(1, 0.0, preemptions=count), cluster.now
            )
        cluster.scrape("a")
        cluster.tick()
        return cluster.reading.snapshot.totals()[metric_definitions.PREEMPTIONS.name, *POOL][0]

    assert preemptions(old=5) == 5
    before = cluster.now
    assert preemptions(new=1) == 6
    assert cluster.now - before < 1
    cluster.restart_coordinator()
    assert preemptions(new=2) == 7
    cluster.let_hours_pass()
    assert preemptions(new=3) == 8
    assert "old" not in cluster.reading.snapshot.routers
    cluster.restart_coordinator()
    assert preemptions() == preemptions(new=3) == 8
