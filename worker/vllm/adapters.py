"""How vLLM gets a LoRA adapter.

Left to itself, vLLM loads an adapter in the middle of a step, where a broken one ends the engine,
and lets busy adapters keep a waiting one out forever. So no request reaches it before its adapter.
"""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from cluster.errors import ModelError
from cluster.models.files import read_json
from cluster.models.lora import CONFIG, fetch_adapter
from cluster.protocol.engine import Adapter
from worker.vllm.launch import one_line

_FIRST_NUMBER = 2**20  # vLLM numbers the dummies that it warms up with from 1.


class LoraLoader:
    """A `worker.adapters.Loader` whose handle is a `LoRARequest`."""

    def __init__(self, llm: Any, has_stopped: Callable[[], bool]) -> None:
        self._llm = llm
        self._has_stopped = has_stopped

    def prepare(self, adapter: Adapter) -> Path:
        from vllm.lora.peft_helper import PEFTHelper

        folder = fetch_adapter(adapter)
        config, known = read_json(folder / CONFIG), {field.name for field in fields(PEFTHelper)}
        # A vLLM that does not read one of these would scale the modules that it names wrongly.
        for key in "rank_pattern", "alpha_pattern":
            if config.get(key) and key not in known:
                raise ModelError(f"it sets {key}, which this vLLM ignores: use a newer vLLM")
        return folder

    async def load(self, number: int, path: Path) -> Any:
        from vllm.lora.request import LoRARequest

        lora = LoRARequest(f"adapter-{number}", _FIRST_NUMBER + number, str(path))
        try:
            await self._llm.add_lora(lora)
        except Exception as error:
            if self._has_stopped():
                raise
            cause = one_line(error).removeprefix("Call to add_lora method failed: ")
            raise ModelError(cause) from error
        return lora

    async def free(self, handle: Any) -> None:
        await self._llm.remove_lora(handle.lora_int_id)
