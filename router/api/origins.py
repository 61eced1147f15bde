"""Which web pages may use the server. Any page that a user opens can send to localhost."""

import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.config.schema import Config
from cluster.errors import ForbiddenError

# No one can register a name under these. Containers reach their host as host.docker.internal.
_RESERVED_DOMAINS = (".localhost", ".internal")


class Cors:
    """Starlette's CORS for `allowed_origins`, which may change while the router runs."""

    def __init__(self, app: ASGIApp, config: Callable[[], Config]) -> None:
        self._app = app
        self._config = config
        self._cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",  # It sees only the origins that are allowed.
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        app = self._cors if origin and _is_allowed(self._config(), origin) else self._app
        await app(scope, receive, send)


def check_origin(config: Config, headers: Headers) -> None:
    """Refuse another site's page, unless keys are on: a browser never sends one of its own."""
    if config.has_keys or "*" in config.allowed_origins:
        return
    host = headers.get("host", "")
    if not (config.no_auth or _is_own_host(config, host)):
        raise ForbiddenError(
            f"This server has no API keys, so it answers to localhost and not to {host!r:.200}. "
            "Give it keys, or set no_auth if a gateway checks its callers."
        )
    if _is_from_other_site(config, headers):
        page = headers.get("origin", "another site")[:200]
        raise ForbiddenError(
            f"A page of {page} may not use this server. To allow it, list it in allowed_origins."
        )


def _is_allowed(config: Config, origin: str) -> bool:
    return "*" in config.allowed_origins or origin.lower() in config.allowed_origins


def _is_own_host(config: Config, host: str) -> bool:
    """Whoever owns a name can point it at this machine, and so make it their page's own origin."""
    name = _host_name(f"//{host}")
    if not host or f".{name}".endswith(_RESERVED_DOMAINS):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return bool(name) and name in map(_host_name, config.allowed_origins)
    return True


def _host_name(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_from_other_site(config: Config, headers: Headers) -> bool:
    origin, site = headers.get("origin"), headers.get("sec-fetch-site")
    if origin is None:
        # A GET for an image or a script names no origin. Following a link is the user's own doing.
        return site in ("cross-site", "same-site") and headers.get("sec-fetch-dest") != "document"
    if site == "same-origin" or _is_allowed(config, origin):
        return False
    # Browsers send sec-fetch-site only over HTTPS and to localhost. A page cannot set these.
    hosts = [headers.get("host", ""), *headers.get("x-forwarded-host", "").split(",")]
    authority = origin.lower().partition("://")[2]
    return not authority or authority not in (host.strip().lower() for host in hosts)
