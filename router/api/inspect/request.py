"""An inspection request: a chat's or a completion's fields, and what to show."""

from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field, StrictInt

from cluster.errors import RequestError
from cluster.protocol.inspection import HiddenForm, Inspection, Output
from router.api.common.chat_request import ChatMessage, ChatRequest
from router.api.common.prompts import RawPrompt
from router.api.common.unsupported import Harmless
from router.inputs.truncation import ANSWER_TOKENS
from router.types.request import Task

DEFAULT_MAX_TOKENS = 16
MAX_TOP = 1000

_Selection = Annotated[tuple[StrictInt, ...], Field(min_length=1, max_length=1024)]


class InspectRequest(ChatRequest):
    unsupported: ClassVar[Harmless] = {
        **ChatRequest.unsupported,
        "prompt_logprobs": (),
        "n_predict": (),
    }

    prompt: RawPrompt | None = None
    messages: list[ChatMessage] = []
    outputs: list[Output] = []
    targets: tuple[StrictInt, ...] = Field((), min_length=1)
    last: int | None = Field(None, ge=1)
    top: int | None = Field(None, ge=1, le=MAX_TOP)
    layers: _Selection | None = None
    heads: _Selection | None = None
    hidden_states_as: HiddenForm = "embedding"

    def inspection_task(self, max_bytes: int) -> Task:
        self._check()
        task = self.task() if self.prompt is None else self._task((self.prompt,))
        most = self.max_completion_tokens or self.max_tokens
        targets = self.targets[:most]
        unreported = max(len(targets) - self.last, 0) if self.last else 0
        inspection = Inspection(
            frozenset(self.outputs),
            targets[unreported:],
            self.top,
            self.layers,
            self.heads,
            self.hidden_states_as,
            max_bytes,
        )
        task = replace(
            task,
            max_tokens=most or DEFAULT_MAX_TOKENS,
            logprobs=None,
            confidence=False,
            every_token=True,
            inspection=inspection,
            lead_in=targets[:unreported],
        )
        if not targets:
            return task
        # The targets set the length. This is the room that truncation leaves, which must be that of
        # the chat whose answer they are, or another prompt would be inspected.
        room = most or (len(targets) if len(targets) > ANSWER_TOKENS else None)
        # Nothing may end the sequence before its targets do.
        choice = replace(task.tool_choice, parallel=True)
        return replace(task, max_tokens=room, ignore_eos=True, stop=(), tool_choice=choice)

    def _check(self) -> None:
        if (self.prompt is not None) == bool(self.messages):
            raise RequestError("Send either prompt or messages.", "prompt")
        if self.n > 1:
            raise RequestError("An inspection follows one sequence: n must be 1.", "n")
        if "loss" in self.outputs and not self.targets:
            raise RequestError("loss needs targets: the token ids to score.", "targets")
        if self.last and not self.targets:
            raise RequestError("last selects among targets: send those too.", "last")
