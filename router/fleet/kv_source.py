"""From which other replica a sequence can get its prefix."""

from router.fleet.admission import Admission, Assignment
from router.fleet.affinity import Holding
from router.fleet.balancer import PoolBalancer

# Fewer are computed in about the time that asking for them takes.
WORTH_FETCHING_BLOCKS = 2


def can_share(first: PoolBalancer, second: PoolBalancer) -> bool:
    formats = {balancer.info.kv_format if balancer.info else "" for balancer in (first, second)}
    return len(formats) == 1 and "" not in formats


def best_source(admission: Admission, assignment: Assignment) -> str | None:
    """The address of the replica, in any pool, that has the most beyond what its own has."""
    lease, best = assignment.lease, None
    least = lease.holdings.get(lease.replica, Holding()).blocks + WORTH_FETCHING_BLOCKS
    most = Holding()
    for balancer in admission.pools.values():
        if not can_share(balancer, assignment.balancer):
            continue
        # Its own pool has since noted it as a holder.
        own = balancer is assignment.balancer
        holdings = lease.holdings if own else balancer.holdings(lease.routing)
        for replica, holding in holdings.items():
            if holding.blocks >= least and holding > most and balancer.is_serving(replica):
                most, best = holding, balancer.pool.address(replica)
    return best
