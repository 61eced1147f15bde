"""Calls to one replica, by its address. They pass no router, and reach a replica that drains."""

import asyncio
from functools import lru_cache
from typing import Any

import ray
from ray.exceptions import RayError

from cluster.errors import UnavailableError
from deployments import ray_internals


async def call_replica(address: str, method: str, *args: Any) -> Any:
    try:
        actor = await asyncio.to_thread(_actor, address)
        return await ray_internals.call_replica(actor, method, *args)
    except (ValueError, RayError) as error:
        raise UnavailableError(f"{address} did not answer ({type(error).__name__}).") from error


async def ask_peer(address: str, question: Any) -> Any:
    return await call_replica(address, "answer_peer", question)


@lru_cache(maxsize=256)
def _actor(address: str) -> Any:
    return ray.get_actor(address, "serve")
