"""HAProxy's own 503 against the routers'. `test_lifecycle.py` runs it."""

import json
import re

from cluster.errors import UnavailableError
from deployments import haproxy
from deployments.environment import CLUSTER
from router.api.app import _protocols
from router.api.observation import CLIENT_HEADER
from router.api.protocol import refusal
from router.service import Service


def test_every_route_is_refused_in_the_shape_of_its_api():
    rules = re.findall(
        r"string '(.*?)' hdr retry-after 1 if { path -m reg '(.*)' }",
        haproxy.with_refusals(
            "    http-request return status 404 content-type text/plain\n", False
        ),
    )
    protocols = _protocols(Service("router", connect=None))
    paths = [route.path for protocol in protocols for route in protocol.api.routes]
    assert len(paths) > 20
    for path in *paths, "/health", "/nothing":
        body = next(body for body, pattern in rules if re.search(pattern, path))
        expected = refusal(protocols, path, UnavailableError(haproxy._MESSAGE))
        assert json.loads(body) == json.loads(expected.body), path


def test_routers_are_told_the_clients_address_in_the_header_that_they_read():
    lines = CLUSTER["RAY_SERVE_HAPROXY_BALANCE_ALGORITHM"].splitlines()
    assert f"    option forwardfor header {CLIENT_HEADER}" in lines
