"""A pool's Serve application, behind the router's `Pool` protocol."""

import asyncio
import contextvars
import weakref
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from grpc.aio import AioRpcError
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.request_router import RunningReplica

from cluster.background import spawn
from cluster.config.schema import ModelConfig, PoolConfig
from cluster.errors import EngineError, TokenyardError, UnavailableError
from cluster.protocol.engine import Capability, EngineInfo, Request, TokenBatch
from deployments.serve import names
from deployments.serve.snapshot import read_applications, read_group
from router.fleet.pool import Replica
from router.telemetry.record import current_record

_WAKE_PATIENCE_S = 2.0
_LOST = (RayError, RayServeException, AioRpcError)

_pools: dict[str, "RemotePool"] = {}


def connect(model: ModelConfig, pool: PoolConfig) -> "RemotePool":
    app = names.pool_app(model, pool)
    if app not in _pools:
        _pools[app] = RemotePool(app)
    _pools[app].failure = None  # That was under the model's earlier configuration.
    return _pools[app]


def retire_all_but(apps: Collection[str]) -> None:
    """Requests that still wait for one of the others are refused once its replicas have gone."""
    for app, pool in _pools.items():
        pool.retired = app not in apps


def report_replicas(app: str, running: list[RunningReplica]) -> None:
    if pool := _pools.get(app):
        pool.update([_replica(replica) for replica in running])


class RemotePool:
    def __init__(self, app: str) -> None:
        self.replicas: Sequence[Replica] = ()
        self.retired = False
        self._failure: str | None = None
        self._app = app
        self._loop = asyncio.get_running_loop()
        self._watchers: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._waking: asyncio.Task[None] | None = None
        # Asking for a method subscribes to the pool's replicas, and wakes none.
        handle = serve.get_deployment_handle(names.REPLICA, app, _check_exists=False)
        self._generate = handle.options(method_name="generate", stream=True)
        self._wake = handle.options(method_name="wake")

    @property
    def failure(self) -> str | None:
        return "A reload has replaced or removed it. Try again." if self.retired else self._failure

    @failure.setter
    def failure(self, cause: str | None) -> None:
        self._failure = cause

    def watch(self, changed: Callable[[], None]) -> None:
        self._watchers = [w for w in self._watchers if w()] + [weakref.WeakMethod(changed)]

    def update(self, replicas: list[Replica]) -> None:
        """Serve calls this from a thread of its own unless it is tuned for throughput."""
        self._loop.call_soon_threadsafe(self._update, replicas)

    def wake(self) -> None:
        if not self.retired and (self._waking is None or self._waking.done()):
            self._waking = spawn(self._call_wake(), f"wake {self._app}")

    async def generate(
        self, request: Request, replica: str | None
    ) -> AsyncGenerator[TokenBatch, None]:
        trace = current_record().trace
        batches = _detached(self._generate.remote, request, replica=replica, trace=trace)
        try:
            async for batch in batches:
                yield batch
        except RayTaskError as error:
            if isinstance(error.cause, TokenyardError):
                raise error.cause from None
            raise EngineError(f"The replica failed: {error.cause!r}") from error
        except _LOST as error:
            raise UnavailableError(f"A replica was lost ({type(error).__name__}).") from error
        finally:
            _cancel(batches)

    def _update(self, replicas: list[Replica]) -> None:
        self.replicas = replicas
        if replicas:
            self.failure = None
        for watcher in self._watchers:
            if changed := watcher():
                changed()

    async def _call_wake(self) -> None:
        call = _detached(self._wake.remote)
        try:
            await asyncio.wait_for(call, _WAKE_PATIENCE_S)
            self.failure = None
        except DeploymentUnavailableError:
            with suppress(TimeoutError, KeyError, *_LOST):
                self.failure = read_group((await read_applications())[self._app]).failure
        except (TimeoutError, *_LOST):
            self.failure = None
        finally:
            call.cancel()
        await asyncio.sleep(0.5)


def _detached(remote: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Make a call outside the HTTP request's context.

    Serve gives all calls of one request the same id, and its request router, which looks waiting
    calls up by that id, would lose all but one of a request's choices.
    """
    return contextvars.Context().run(remote, *args, **kwargs)


def _cancel(call: Any) -> None:
    call.cancel()
    # Serve misses a call that has reached its replica, but whose caller has not yet woken to it.
    routed = call._replica_result_future
    if routed.done() and not routed.cancelled() and routed.exception() is None:
        routed.result().cancel()


def _replica(running: RunningReplica) -> Replica:
    card = running.replica_metadata
    capabilities = frozenset(map(Capability, card["info"]["capabilities"]))
    info = EngineInfo(**card["info"] | {"capabilities": capabilities})
    return Replica(running.replica_id.unique_id, info, card["slots"], card["lineage"])
