"""Tells a caller its limits: rates as OpenAI does, and a ceiling that lowered its `max_tokens`."""

import math

from router.context.request import RequestContext
from router.tenants.rates import Rates

CEILING_HEADER = "x-tokenyard-max-tokens"


def limit_headers(rates: Rates, context: RequestContext) -> dict[str, str]:
    if (caller := context.authenticated) is None:
        return {}
    headers = {CEILING_HEADER: str(context.token_ceiling)} if context.token_ceiling else {}
    for unit, headroom in rates.headroom(caller.key, caller.limits).items():
        # Clients read these as whole numbers.
        headers[f"x-ratelimit-limit-{unit}"] = str(math.ceil(headroom.per_minute))
        headers[f"x-ratelimit-remaining-{unit}"] = str(headroom.remaining)
        headers[f"x-ratelimit-reset-{unit}"] = duration(headroom.reset_s)
    return headers


def duration(seconds: float) -> str:
    """As Go prints one: 120ms, 1.5s, 6m0s or 1h0m2s."""
    total_ms = round(seconds * 1000)
    if 0 < total_ms < 1000:
        return f"{total_ms}ms"
    minutes, ms = divmod(total_ms, 60_000)
    hours, minutes = divmod(minutes, 60)
    larger = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{larger}{ms / 1000:g}s"
