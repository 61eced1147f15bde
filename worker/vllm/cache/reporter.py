"""What happens to the KV cache, as seen in vLLM's engine-core process.

vLLM's KV events name blocks by hashes of its own. Only the scheduler knows which request has which,
and where a load came from. So the events are collected beside it, and the replica asks for all at
once over vLLM's own channel: there is no socket to guard, and no event is dropped.
"""

import functools
import json
import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cluster.protocol.kv_cache import Fault, Source, Tier
from worker.vllm.cache.block_files import BlockFiles

logger = logging.getLogger(__name__)

# Set for the core's process if it is to report: null, or the disk tier's folder and size, in JSON.
SETTINGS_VARIABLE = "TOKENYARD_VLLM_CACHE"
TAKE_REPORT = "tokenyard_cache_report"  # For `collective_rpc`.
SERIAL = "tokenyard_serial"  # The key in `extra_args` by which a report names a request.

_TIERS = {"GPU": Tier.ENGINE, "CPU": Tier.MEMORY}  # The disk's files tell of themselves.
_REMEMBERED_READS = 2**16
_MOST_EVENTS = 2**21


@dataclass(slots=True)
class Report:
    """Since the last one. It travels as a dict."""

    block_tokens: int = 0
    block_bytes: int = 0
    disk_bytes: int = 0
    # A tier, a hash and whether the block came or went. A tier of None is an emptied engine.
    events: list[tuple[int | None, int, bool]] = field(default_factory=list)
    hashes: list[tuple[int, list[int]]] = field(default_factory=list)  # More, of each request.
    loaded_tokens: dict[Source, int] = field(default_factory=Counter)
    faults: dict[Fault, int] = field(default_factory=Counter)


class Reporter:
    def __init__(self, files: BlockFiles | None) -> None:
        self._files = files
        self._works = False
        self._report = Report()
        self._requests: dict[int, tuple[Any, int]] = {}  # With how many hashes were sent.
        self._from_disk: set[bytes] = set()  # Read, and not yet loaded for a request.

    def attach(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._stride = scheduler.block_size // scheduler.kv_cache_manager.block_pool.hash_block_size
        groups = scheduler.kv_cache_config.kv_cache_groups
        ranks = scheduler.parallel_config.tensor_parallel_size
        self._block_bytes = ranks * max(map(_bytes_of_block, groups))
        publisher = scheduler.kv_event_publisher
        publisher.publish = self._before(publisher.publish, self._published)
        scheduler.add_request = self._before(scheduler.add_request, self._added)
        scheduler._update_waiting_for_remote_kv = self._before(
            scheduler._update_waiting_for_remote_kv, self._loaded
        )
        self._works = True

    def take(self) -> dict[str, Any] | None:
        if not self._works:
            return None
        self._read_files()
        report, self._report = self._report, Report()
        report.block_tokens, report.block_bytes = self._scheduler.block_size, self._block_bytes
        report.disk_bytes = self._files.used_bytes if self._files else 0
        for serial, (request, sent) in list(self._requests.items()):
            new = request.block_hashes[(sent + 1) * self._stride - 1 :: self._stride]
            if new:
                report.hashes.append((serial, [_short(each) for each in new]))
            self._requests[serial] = request, sent + len(new)
            if request.is_finished():
                del self._requests[serial]
        return {name: getattr(report, name) for name in Report.__slots__}

    def _before(self, call: Callable[..., Any], note: Callable[[Any], None]) -> Callable[..., Any]:
        def noted(subject: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                if self._works:
                    note(subject)
            except Exception:  # Raised into the scheduler, it would end every stream.
                self._works = False
                logger.exception("Our reports of the KV cache do not fit this vLLM.")
            return call(subject, *args, **kwargs)

        return noted

    def _added(self, request: Any) -> None:
        extra = request.sampling_params and request.sampling_params.extra_args
        if extra and SERIAL in extra:
            self._requests[extra[SERIAL]] = request, 0

    def _published(self, batch: Any) -> None:
        if len(self._report.events) > _MOST_EVENTS:
            raise OverflowError("The replica has stopped taking reports.")
        for event in batch.events:
            kind = type(event).__name__
            if kind == "AllBlocksCleared":
                self._report.events.append((None, 0, False))
            elif kind in ("BlockStored", "BlockRemoved") and event.medium in _TIERS:
                tier, stored = int(_TIERS[event.medium]), kind == "BlockStored"
                self._report.events += [(tier, _short(each), stored) for each in event.block_hashes]

    def _loaded(self, request: Any) -> None:
        """A connector has ended a load for this request, well or not."""
        stats = None if request.num_preemptions else request.prefill_stats
        if request.request_id in self._scheduler.failed_recving_kv_req_ids:
            self._report.faults["load"] += 1
            if stats:  # Or the usage would count as cached what is now computed.
                stats.set(stats.num_prompt_tokens, stats.num_local_cached_tokens, 0)
        elif stats:
            self._report.loaded_tokens[self._source(request)] += stats.num_external_cached_tokens

    def _source(self, request: Any) -> Source:
        if "remote_engine_id" in (request.kv_transfer_params or ()):
            return "peer"
        self._read_files()
        read = self._from_disk.intersection(request.block_hashes)
        self._from_disk -= read
        return "disk" if read else "memory"

    def _read_files(self) -> None:
        if self._files is None:
            return
        changes = self._files.take_changes()
        if len(self._from_disk) > _REMEMBERED_READS:  # Of requests that were cancelled.
            self._from_disk.clear()
        self._from_disk.update(changes.read)
        for name, present in changes.present.items():
            self._report.events.append((int(Tier.DISK), _short(name), present))
        for fault, count in changes.faults.items():
            self._report.faults[fault] += count


def install() -> Reporter | None:
    """Call in the core's process before it builds its scheduler."""
    if SETTINGS_VARIABLE not in os.environ:
        return None
    from vllm.v1.core.sched.scheduler import Scheduler

    disk = json.loads(os.environ[SETTINGS_VARIABLE])
    reporter = Reporter(take_over_files(Path(disk[0]), disk[1]) if disk else None)
    construct = Scheduler.__init__

    @functools.wraps(construct)
    def constructed(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        construct(scheduler, *args, **kwargs)
        try:
            reporter.attach(scheduler)
        except Exception:
            logger.exception("Our reports of the KV cache do not fit this vLLM.")

    Scheduler.__init__ = constructed
    return reporter


def take_over_files(root: Path, capacity: int) -> BlockFiles:
    from vllm.v1.kv_offload.tiering.fs import manager

    files = BlockFiles(root, capacity)
    manager.batch_store_block, manager.batch_load_block = files.store, files.load
    return files


def _bytes_of_block(group: Any) -> int:
    if hasattr(group, "page_size_bytes"):  # From vLLM 0.35.
        return int(group.page_size_bytes)
    return int(group.kv_cache_spec.page_size_bytes) * len(group.layer_names)


def _short(block_hash: bytes | int) -> int:
    """Its last 64 bits, as in vLLM's events by default. A collision would only misroute."""
    return block_hash if isinstance(block_hash, int) else int.from_bytes(block_hash[-8:])
