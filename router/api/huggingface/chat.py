"""Formats an answer as Hugging Face's chat completion, which is OpenAI's with small differences."""

from collections.abc import Iterator

from cluster.version import VERSION
from router.api.common.chat_reply import ChatFormatter
from router.api.common.reply import Json
from router.api.huggingface.reply import finish_reason
from router.types.response import Choice, Delta


class TgiChatFormatter(ChatFormatter):
    envelope = {"system_fingerprint": f"tokenyard-{VERSION}"}

    def whole(self, choice: Choice) -> Json:
        return super().whole(choice) | {"finish_reason": finish_reason(choice)}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        for chunk in super().chunks(delta):
            # Each delta is a whole message: a role, with either content or calls.
            filler = {} if "tool_calls" in chunk["delta"] else {"content": ""}
            chunk["delta"] = {"role": "assistant", **filler, **chunk["delta"]}
            if chunk["finish_reason"]:
                chunk["finish_reason"] = finish_reason(delta)
            yield chunk
