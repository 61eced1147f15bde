"""HAProxy's own 503 against the routers'. `test_lifecycle.py` runs it."""

import json
import re

from cluster.errors import UnavailableError
from deployments import haproxy
from router.api.app import _protocols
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
