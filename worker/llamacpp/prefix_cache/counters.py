"""What the prefix cache counts, from any thread."""

import logging
import math
import threading
import time
from typing import get_args

from cluster.protocol.kv_cache import Fault, Source

logger = logging.getLogger(__name__)

_WARN_EVERY_S = 60.0


class Counters:
    def __init__(self) -> None:
        self.loaded_tokens: dict[Source, int] = dict.fromkeys(get_args(Source), 0)
        self.faults: dict[Fault, int] = dict.fromkeys(get_args(Fault), 0)
        self._warned: dict[Fault, float] = {}
        self._lock = threading.Lock()

    def fault(self, kind: Fault, cause: object) -> None:
        with self._lock:
            self.faults[kind] += 1
            if (now := time.monotonic()) - self._warned.get(kind, -math.inf) >= _WARN_EVERY_S:
                self._warned[kind] = now
                logger.warning("A cached prefix will be computed again (%s): %s", kind, cause)
