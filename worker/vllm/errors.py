"""vLLM's errors in the contract's terms."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cluster.errors import EngineError, RequestError, TokenyardError, UnavailableError
from worker.vllm.launch import one_line


@contextmanager
def translated(has_stopped: Callable[[], bool]) -> Iterator[None]:
    try:
        yield
    except TokenyardError:
        raise
    except Exception as error:
        if has_stopped():
            message = "vLLM's engine stopped before the answer was complete."
            raise UnavailableError(message) from error
        raise _translate(error) from error


def _translate(error: Exception) -> TokenyardError:
    from vllm.exceptions import VLLMValidationError

    # Older releases of vLLM refuse a request with a plain ValueError.
    if isinstance(error, VLLMValidationError | ValueError):
        return RequestError(one_line(error), getattr(error, "parameter", None))
    return EngineError(f"vLLM failed on this request: {one_line(error.__cause__ or error)}")
