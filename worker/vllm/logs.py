"""Keeps vLLM's logging from harming the replica's, and collects the errors of its processes."""

import copy
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_CONFIG_PATH = "VLLM_LOGGING_CONFIG_PATH"


@contextmanager
def handlers_kept_open() -> Iterator[None]:
    """vLLM calls `dictConfig`, which closes every handler on the process's list, Serve's too.

    Closed, Serve's handler keeps all later records in memory and writes none.
    """
    listed = logging._handlerList  # type: ignore[attr-defined]
    earlier = listed[:]
    listed.clear()
    try:
        yield
    finally:
        listed[:0] = earlier


@contextmanager
def errors_copied_to(log: Path) -> Iterator[Path]:
    """Make the processes that vLLM starts meanwhile write their errors to a file as well."""
    from vllm import logger as vllm_logger

    log.touch()
    own = os.environ.get(_CONFIG_PATH)
    default = getattr(vllm_logger, "DEFAULT_LOGGING_CONFIG", None)
    config = json.loads(Path(own).read_bytes()) if own else copy.deepcopy(default)
    # vLLM refuses a file when it is told not to configure logging.
    if config is None or os.environ.get("VLLM_CONFIGURE_LOGGING") == "0":
        yield log
        return
    handler = {"class": "logging.FileHandler", "level": "ERROR", "filename": str(log)}
    config.setdefault("handlers", {})["tokenyard"] = handler
    logger = config.setdefault("loggers", {}).setdefault("vllm", {})
    logger.setdefault("handlers", []).append("tokenyard")
    path = log.with_name("logging.json")
    path.write_text(json.dumps(config))
    os.environ[_CONFIG_PATH] = str(path)
    try:
        yield log
    finally:
        if own:
            os.environ[_CONFIG_PATH] = own
        else:
            del os.environ[_CONFIG_PATH]
