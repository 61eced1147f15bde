"""What our parts are called in a Ray cluster."""

from urllib.parse import quote

from cluster.board import PoolId

ROUTER_APP = "tokenyard"
ROUTER = "router"
REPLICA = "replica"
COORDINATOR = "tokenyard-coordinator"


def pool_app(pool: PoolId) -> str:
    # Serve puts the name into file names, so it must have no slash.
    return "=".join([ROUTER_APP, *(quote(part, safe="") for part in pool)])


def is_ours(app: str) -> bool:
    return app.partition("=")[0] == ROUTER_APP
