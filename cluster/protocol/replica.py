"""What a replica sends a router: its engine's output, and news of itself."""

from dataclasses import dataclass

from cluster.protocol.engine import EngineInfo, PoolingOutput, TokenBatch


@dataclass(frozen=True, slots=True)
class Replica:
    """What a replica tells every router when it is ready."""

    id: str
    info: EngineInfo
    slots: int  # Sequences that it runs at once.
    weights_id: str  # See `ModelConfig.weights_id`.


@dataclass(frozen=True, slots=True)
class Origin:
    pool: str
    replica: str


@dataclass(frozen=True, slots=True)
class KvReport:
    """How much of a replica's KV cache is left for new sequences."""

    serial: int  # Rises with each report, as a slow stream brings its reports late.
    free_tokens: int  # Below 0 when the running sequences are about to outgrow the cache.


@dataclass(frozen=True, slots=True)
class ReplicaOutput:
    output: TokenBatch | PoolingOutput
    origin: Origin | None = None  # On the first alone.
    kv: KvReport | None = None  # If the engine tells the size of its cache.


@dataclass(frozen=True, slots=True)
class KeepAlive:
    """Sent for each second without output, to tell a long prefill from a dead replica."""

    origin: Origin
    kv: KvReport | None = None


ReplicaMessage = ReplicaOutput | KeepAlive
