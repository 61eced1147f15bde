"""Start vLLM, and turn a failed start into one line."""

import copy
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cluster.contract import Load
from cluster.errors import ConfigError, ModelError
from worker.vllm.settings import check_known, prepare_environment

_LOGGING = "VLLM_LOGGING_CONFIG_PATH"
# The first exception that a child logs as fatal. Those after it only report the child's death.
_CAUSE = re.compile(
    r"(?:failed to start|hit an exception).*?^[\w.]*(?:Error|Exception): ([^\n]+)", re.S | re.M
)
_ABOUT_MEMORY = re.compile(r"out of memory|(?:free|available)\b.* memory|allocate memory", re.I)


def launch(arguments: Mapping[str, Any], scratch: Path) -> tuple[Any, Callable[[], Load]]:
    """Block until an `AsyncLLM` is ready, and return it with a gauge. `scratch` must outlive it."""
    prepare_environment()
    try:
        from vllm.config import PoolerConfig, StructuredOutputsConfig
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        from worker.vllm.core import EXECUTORS
        from worker.vllm.meter import Meter
    except ImportError as error:
        raise ConfigError(
            f"vLLM cannot be imported ({one_line(error)}). "
            "Install tokenyard[cuda], or use the llamacpp engine."
        ) from error

    check_known(arguments, [field.name for field in dataclasses.fields(AsyncEngineArgs)])
    meter = Meter()
    with _errors_copied_to(scratch / "errors.log") as log:
        try:
            if pooler := arguments.get("pooler_config"):
                arguments = {**arguments, "pooler_config": PoolerConfig(**pooler)}
            grammars = StructuredOutputsConfig(backend="guidance")
            parsed = AsyncEngineArgs(**arguments, structured_outputs_config=grammars)
            # vLLM chooses batch sizes by how it is used. These are those of `vllm serve`.
            config = parsed.create_engine_config(UsageContext.OPENAI_API_SERVER)
        except Exception as error:
            raise ConfigError(f"vLLM refuses this model or setting: {one_line(error)}") from error
        try:
            llm = AsyncLLM(
                config,
                EXECUTORS[config.parallel_config.distributed_executor_backend],
                log_stats=not parsed.disable_log_stats,
                log_requests=parsed.enable_log_requests,
                stat_loggers=[lambda *_, **__: meter],
            )
        except Exception as error:
            raise explain_failure(log.read_text(errors="replace"), error) from error
    return llm, lambda: meter.load


def explain_failure(log: str, error: Exception) -> ModelError:
    """vLLM's own exception says only to look for the cause in the log."""
    cause = found[1] if (found := _CAUSE.search(log)) else one_line(error)
    if _ABOUT_MEMORY.search(cause):
        return ModelError(
            "Too little memory for vLLM: lower context_length or max_sequences, raise gpus, "
            f"or choose a smaller model. vLLM says: {cause}"
        )
    return ModelError(f"vLLM failed to start: {cause}")


def one_line(error: BaseException) -> str:
    if isinstance(error, ValidationError):
        # Its own text has a link and the whole input in it.
        first = error.errors()[0]
        text = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
    else:
        text = str(error) or type(error).__name__
    return " ".join(text.split())


@contextmanager
def _errors_copied_to(log: Path) -> Iterator[Path]:
    """Make the processes that vLLM starts meanwhile write their errors to a file as well."""
    from vllm.logger import DEFAULT_LOGGING_CONFIG

    own = os.environ.get(_LOGGING)
    config = json.loads(Path(own).read_bytes()) if own else copy.deepcopy(DEFAULT_LOGGING_CONFIG)
    handler = {"class": "logging.FileHandler", "level": "ERROR", "filename": str(log)}
    config.setdefault("handlers", {})["tokenyard"] = handler
    logger = config.setdefault("loggers", {}).setdefault("vllm", {})
    logger.setdefault("handlers", []).append("tokenyard")
    log.touch()
    path = log.with_name("logging.json")
    path.write_text(json.dumps(config))
    os.environ[_LOGGING] = str(path)
    try:
        yield log
    finally:
        if own:
            os.environ[_LOGGING] = own
        else:
            del os.environ[_LOGGING]
