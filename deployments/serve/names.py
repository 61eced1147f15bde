"""What our parts are called in a Ray cluster."""

from cluster.board import PoolId

ROUTER_APP = "tokenyard"
ROUTER = "router"
REPLICA = "replica"
COORDINATOR = "tokenyard-coordinator"


def pool_app(pool: PoolId) -> str:
    # Serve puts the name into file names and log formats, so it must have no / and no %.
    return "=".join([ROUTER_APP, *(part.replace("/", "~") for part in pool)])


def is_ours(app: str) -> bool:
    return app.partition("=")[0] == ROUTER_APP
