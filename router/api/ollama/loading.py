"""The empty request, which has a model loaded."""

from cluster.errors import RequestError
from router.api.ollama.models import is_running
from router.api.ollama.request import ModelRequest
from router.context.request import RequestContext
from router.inference import Inference
from router.models.registry import Served
from router.types.request import Task
from router.types.response import collect

_SHORTEST_INPUT = "a"


async def load(
    inference: Inference, context: RequestContext, served: Served, body: ModelRequest
) -> None:
    """Returns once a replica is up."""
    if body.unloads:
        raise RequestError(
            "keep_alive: 0 cannot unload a model: its replicas are shared, and scale as its "
            "pools' configuration says.",
            "keep_alive",
        )
    if is_running(served):
        return
    # Only demand wakes a pool, and this demand is under the key's rate and the queue's limits.
    if served.model.metadata.embedder:
        await inference.embed(context, served, [_SHORTEST_INPUT], None, None)
        return
    task = Task((_SHORTEST_INPUT,), max_tokens=0)
    async with inference.generate(context, served, task) as generation:
        await collect(generation)
