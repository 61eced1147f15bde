"""Turns a prompt into ids, with the rules by which its answer is written and read."""

import re
import secrets
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from cluster.errors import ContextLengthError, RequestError
from cluster.protocol.media import Placed
from router.formats.attachments import Spot
from router.formats.parser import Parser, dialect_named, reasoning_is_open
from router.grammar import build_grammar
from router.models.model import Model
from router.outputs.processor import Parsing
from router.tokenizer import Tokenizer, TooManyTokensError
from router.types.conversation import Conversation, Message, ToolChoice
from router.types.request import Prompt, Task

_OPENING_TOKENS = 64
_BILLING = re.compile(r"x-anthropic-billing-header:( *[\w.-]+=[^;\n]*;?)*\s*")


@dataclass(frozen=True, slots=True)
class Rendered:
    text: str  # In which the client's own text is quoted.
    spots: tuple[Spot, ...]  # Where in the text the attachments go.


@dataclass(frozen=True, slots=True)
class Prepared:
    source: Rendered | str | tuple[int, ...]  # `tokenized` makes `ids` of it.
    param: str  # The request's field that the prompt came in.
    affinity_key: int
    grammar: str | None
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...]  # The format's own.
    hidden_ids: frozenset[int]
    parsing: Callable[[], Parsing | None]  # Each choice needs a parser of its own.
    ids: tuple[int, ...] = ()
    cache_salt: str = ""  # The request's own, to which failover adds the caller's.
    history_salt: str | None = None  # Under which the tokenizer remembers its turns, if at all.
    dropped_messages: int = 0
    spots: tuple[Spot, ...] = ()  # Where in the ids the attachments go.
    media: tuple[Placed, ...] = ()  # The same, once they are loaded.


@dataclass(frozen=True, slots=True)
class Encoded:
    text: str  # In which the client's own text is quoted.
    ids: tuple[int, ...]
    spots: tuple[Spot, ...]


def prepare(model: Model, task: Task, prompt: Prompt, callers_salt: str | None = None) -> Prepared:
    """All that can be done, and refused, before the context's length is known."""
    salt = callers_salt if task.cache_prompt else None
    if isinstance(prompt, Conversation):
        prepared = _prepare_chat(model, task, prompt, salt)
    else:
        prepared = _prepare_completion(model, task, prompt, salt)
    hidden = prepared.hidden_ids | prepared.stop_ids
    if task.ignore_eos:
        prepared = replace(prepared, stop_ids=frozenset(), stop_strings=())
    check_ids(model, task.stop_ids, "stop_token_ids")
    stop_ids = prepared.stop_ids.union(task.stop_ids)
    return replace(
        prepared,
        stop_ids=stop_ids,
        hidden_ids=hidden | stop_ids if task.skip_special_tokens else stop_ids,
        # Nothing is cached under a new salt, and no later request will find what this one leaves.
        cache_salt="" if task.cache_prompt else secrets.token_hex(16),
    )


def tokenized(model: Model, task: Task, prepared: Prepared, context_length: int) -> Prepared:
    """A prompt that is far too long is refused without being read to its end."""
    source = prepared.source
    try:
        if isinstance(source, Rendered):
            prompt = _encoded(model.tokenizer, source, prepared.history_salt, context_length)
            prepared = replace(prepared, ids=prompt.ids, spots=prompt.spots)
        else:
            ids = _raw_ids(model.tokenizer, source, task.last_tokens, context_length)
            prepared = replace(prepared, ids=ids, affinity_key=_affinity_key(ids[:_OPENING_TOKENS]))
    except TooManyTokensError:
        raise too_long(context_length, "more than that", prepared.param) from None
    if not prepared.ids:
        raise RequestError("The prompt is empty, and this model adds no token.", prepared.param)
    return replace(prepared, source=())  # The text would stay for as long as the answer runs.


def too_long(context_length: int, count: int | str, param: str) -> ContextLengthError:
    return ContextLengthError(
        f"This model's maximum context length is {context_length} tokens, and the prompt "
        f"has {count}, which leaves no room for an answer. Shorten the prompt.",
        param,
        count if isinstance(count, int) else None,
    )


def render(model: Model, conversation: Conversation, choice: ToolChoice) -> Rendered:
    # With "none", a model that is shown tools would call them, and the call come back as content.
    tools = tuple(tool for tool in conversation.tools if tool.listed and choice.mode != "none")
    conversation = replace(conversation, tools=tools, messages=_without_billing(conversation))
    return Rendered(*model.chat_format.render_with_media(conversation, model.tokenizer.quote))


def _without_billing(conversation: Conversation) -> tuple[Message, ...]:
    """Claude Code's first line changes with every request, so no prefix would be reused."""
    first, *rest = conversation.messages
    if first.role != "system" or first.media or not (line := _BILLING.match(first.content)):
        return conversation.messages
    text = first.content[line.end() :]
    return (replace(first, content=text), *rest) if text or not rest else tuple(rest)


def encode(
    model: Model, conversation: Conversation, choice: ToolChoice, limit: int | None = None
) -> Encoded:
    """Far past `limit`, it raises `TooManyTokensError`."""
    return _encoded(model.tokenizer, render(model, conversation, choice), None, limit)


def prompt_length(model: Model, conversation: Conversation, choice: ToolChoice) -> int:
    """Of a conversation with no attachments, however long."""
    return model.tokenizer.count_rendered(render(model, conversation, choice).text)


def _encoded(
    tokenizer: Tokenizer, prompt: Rendered, salt: str | None, limit: int | None
) -> Encoded:
    """No token reaches across the edge of a placeholder, even one that is spelled in letters."""
    text, spots = prompt.text, prompt.spots

    def ids_of(part: str) -> list[int]:
        return tokenizer.encode_rendered(part, salt, limit)

    starts = [*(spot.start for spot in spots), len(text)]
    ids, placed = ids_of(text[: starts[0]]), []
    for spot, following in zip(spots, starts[1:], strict=True):
        if limit is not None and len(ids) > limit:
            raise TooManyTokensError
        own = ids_of(text[spot.start : spot.end])
        placed.append(Spot(spot.attachment, len(ids), len(ids) + len(own)))
        # Alone, the text after it could get the space that SentencePiece puts at a start.
        run = ids_of(text[spot.start : following])
        if run[: len(own)] != own:
            run = own + ids_of(text[spot.end : following])
        ids += run
    return Encoded(text, tuple(ids), tuple(placed))


def _raw_ids(
    tokenizer: Tokenizer, prompt: str | tuple[int, ...], last: int | None, limit: int
) -> tuple[int, ...]:
    if not isinstance(prompt, str):
        return prompt[-last:] if last else prompt
    if last and last < limit:
        ids = tokenizer.encode_last(prompt, last)
    else:
        ids = tokenizer.encode(prompt, limit)
        ids = ids[-last:] if last else ids
    # A text that was cut keeps its BOS, without which many models write nonsense.
    if len(ids) > len(leading := tokenizer.leading_ids):
        ids[: len(leading)] = leading
    return tuple(ids)


def _prepare_chat(
    model: Model, task: Task, conversation: Conversation, salt: str | None
) -> Prepared:
    choice, dialect = task.tool_choice, model.chat_format.dialect
    tools = () if choice.mode == "none" else conversation.tools
    prompt = render(model, conversation, choice)
    reasoning_open = reasoning_is_open(dialect, prompt.text) or _continues_reasoning(
        model, conversation
    )
    grammar = _chat_grammar(model, task, conversation, reasoning_open, salt)
    earlier_calls = sum(len(message.tool_calls) for message in conversation.messages)
    stream_arguments = task.stream_tool_arguments
    if stream_arguments is None:
        stream_arguments = model.config.stream_tool_arguments

    def parsing() -> Parsing:
        parser = Parser(
            dialect,
            tools,
            reasoning_open=reasoning_open,
            constrained=task.constraint is not None,
            dedupe=model.config.dedupe_tool_calls,
            stream_arguments=stream_arguments,
            begun=conversation.messages[-1].content if conversation.continues else "",
        )
        max_calls = None if choice.parallel else 1
        return Parsing(
            parser, dialect, earlier_calls, max_calls, stream_arguments, conversation.continues
        )

    # A grammar says itself where the answer ends, and a format's "###" may be part of it.
    bound = task.constraint is not None or choice.mode == "required"
    return Prepared(
        source=prompt,
        param="messages",
        affinity_key=_affinity_key(_opening(conversation)),
        grammar=grammar,
        stop_ids=model.chat_stop_ids,
        stop_strings=() if bound else model.chat_stop_strings,
        hidden_ids=model.chat_hidden_ids,
        parsing=parsing,
        history_salt=salt,
    )


def _chat_grammar(
    model: Model, task: Task, conversation: Conversation, reasoning_open: bool, salt: str | None
) -> str | None:
    mid_message = conversation.continues or not conversation.generation_prompt
    grammar = build_grammar(
        task.constraint,
        conversation.tools,
        task.tool_choice,
        dialect=model.chat_format.dialect,
        may_reason=model.chat_format.can_reason and conversation.thinking is not False,
        reasoning_open=reasoning_open,
        tokenizer=model.tokenizer,
        # A grammar starts with its message, masks the end of a turn, and changes inspected scores.
        only_if_asked=mid_message or task.ignore_eos or task.inspection is not None,
        cache_salt=salt,
    )
    if grammar and conversation.continues:
        raise RequestError(
            "A message that has begun cannot be held to a format, a required call or a strict "
            "tool. Leave those out, or do not continue it.",
            "continue_final_message",
        )
    return grammar


def _prepare_completion(
    model: Model, task: Task, prompt: str | tuple[int, ...], salt: str | None
) -> Prepared:
    if not isinstance(prompt, str):
        check_ids(model, prompt, "prompt")
    grammar = build_grammar(
        task.constraint,
        (),
        task.tool_choice,
        dialect=dialect_named("hermes"),  # Any dialect that puts no framing round an answer.
        may_reason=False,
        reasoning_open=False,
        cache_salt=salt,
        tokenizer=model.tokenizer,
    )
    return Prepared(
        source=prompt,
        param="prompt",
        affinity_key=0,  # It comes from the ids.
        grammar=grammar,
        stop_ids=model.metadata.eos_ids,
        stop_strings=(),
        hidden_ids=model.tokenizer.control_ids,
        parsing=lambda: None,
    )


def _continues_reasoning(model: Model, conversation: Conversation) -> bool:
    if not conversation.continues:
        return False
    begun = model.tokenizer.quote(conversation.messages[-1].content)
    return any(
        begun.rfind(tags.open.strip()) > begun.rfind(tags.close.strip())
        for tags in model.chat_format.dialect.thinking
    )


def _opening(conversation: Conversation) -> list[str]:
    """The messages through the user's first: later turns repeat them, other conversations don't."""
    opening: list[str] = []
    for message in _without_billing(conversation):
        opening += message.content, *(attachment.url for _, attachment in message.media)
        if message.role == "user":
            break
    return opening


def _affinity_key(opening: object) -> int:
    return zlib.crc32(repr(opening).encode())


def check_ids(model: Model, ids: tuple[int, ...], param: str) -> None:
    size = model.tokenizer.size
    for token in ids:
        if not 0 <= token < size:
            raise RequestError(f"{param} has the token id {token}, outside 0 to {size - 1}.", param)
