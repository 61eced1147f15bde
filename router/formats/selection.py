"""Chooses a model's chat format and tool dialect, and says why."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from jinja2 import TemplateSyntaxError

from cluster.errors import ConfigError, ModelError
from router.formats.chat_format import ChatFormat, Writer
from router.formats.derivation import choose_dialect
from router.formats.markup import PlainMarkup, ToolMarkup
from router.formats.media_probe import probe_media
from router.formats.named import NAMED_FORMATS
from router.formats.parser import Dialect, dialect_named
from router.formats.parser.dialect import MARKER
from router.formats.placements import (
    BY_MODEL_TYPE,
    FOR_ANY_PROJECTOR,
    PLACEMENTS,
    Placement,
    in_text,
    placement_named,
)
from router.formats.probe import probe
from router.formats.sandbox import compile_template
from router.formats.template import ChatTemplate
from router.formats.turns import Abilities
from router.models.metadata import Metadata
from router.types.conversation import Conversation

__all__ = ["ChatFormat", "NoFormatError", "format_names", "select_format"]

# Architectures, the BOS token if it takes one to tell families apart, and their format.
_BY_ARCHITECTURE = (
    ({"llama"}, "<|begin_of_text|>", "llama-3"),
    ({"llama"}, "<s>", "llama-2"),
    ({"mistral", "mixtral"}, None, "mistral-instruct"),
    ({"qwen", "qwen2", "qwen2_moe", "qwen2moe", "qwen3", "qwen3_moe", "qwen3moe"}, None, "qwen"),
    ({"gemma", "gemma2", "gemma3", "gemma3_text"}, None, "gemma"),
    ({"chatglm"}, None, "chatglm3"),
    ({"baichuan"}, None, "baichuan-2"),
)
_CONFIGURED = "media_placement names it"
_BARE = PlainMarkup(system=None, user="{}", assistant="{}", stops=(), history=False)


class NoFormatError(ModelError):
    """Nothing says how to chat with this model, as is usual for a base model."""


def format_names() -> list[str]:
    return sorted(NAMED_FORMATS)


def select_format(
    metadata: Metadata,
    chat_format: str = "auto",
    tool_parser: str = "auto",
    media_placement: str = "auto",
    *,
    adds_bos: bool = True,
) -> ChatFormat:
    """In order: the configuration, the model's template, a format known for its architecture.

    `adds_bos` says whether the model's tokenizer starts a text with BOS. If so, a named format
    does too. A template decides for itself.
    """
    configured = None if tool_parser == "auto" else dialect_named(tool_parser)
    wanted = None if media_placement == "auto" else placement_named(media_placement)
    bos = metadata.special_tokens.get("bos_token", "") if adds_bos else ""
    known = BY_MODEL_TYPE.get(metadata.architecture)
    # A bare placement stands in for a format, unless the configuration names only the format.
    bare = wanted.bare if wanted else chat_format == "auto" and known and PLACEMENTS[known].bare
    try:
        chosen = _chosen(metadata, chat_format, bos, configured, wanted)
        if chosen.placement:
            # These families learnt with the image first, and their templates do not see to it.
            text_last = known == "parts-images-first"
            return replace(chosen, placement=replace(chosen.placement, text_last=text_last))
    except NoFormatError:
        if not bare:
            raise
    if bare:
        chosen = _marked_up("bare", _BARE, "its placement has no template", bos, configured)
    return _placed(chosen, metadata, wanted)


def _placed(chosen: ChatFormat, metadata: Metadata, wanted: Placement | None) -> ChatFormat:
    """Gives a placement to a format that writes no media by itself."""
    model_type = metadata.architecture
    if wanted:
        placement, reason = wanted, _CONFIGURED
    elif name := BY_MODEL_TYPE.get(model_type):
        placement, reason = PLACEMENTS[name], f"{model_type} takes {name}"
    elif metadata.takes_media is None:
        placement, reason = FOR_ANY_PROJECTOR, "as it was sent, if the model has a projector"
    elif metadata.takes_media:
        reason = f"No place for media is known in a {model_type} prompt. Set media_placement."
        return replace(chosen, placement_reason=reason)
    else:
        return replace(chosen, placement_reason="This model takes text alone, and no media.")
    return replace(chosen, placement=in_text(placement, model_type), placement_reason=reason)


def _chosen(
    metadata: Metadata,
    chat_format: str,
    bos: str,
    configured: Dialect | None,
    wanted: Placement | None,
) -> ChatFormat:
    """It has a placement only if it writes media by itself, and in the way that is wanted."""
    if chat_format in NAMED_FORMATS:
        named = _named(chat_format, "chat_format names it", bos, configured)
        return replace(named, placement=None) if wanted else named
    if chat_format != "auto":
        return _from_file(chat_format, metadata, configured, wanted)
    if metadata.templates:
        origin = metadata.template_origin or "its files"
        try:
            reason = f"the model has a template in {origin}"
            return _templated("template", reason, metadata.templates, metadata, configured, wanted)
        except ModelError as error:
            raise ModelError(
                f"The model's chat template in {origin} is unusable: {error}. "
                "Set chat_format to a format's name or a .jinja file."
            ) from error
    model_bos = metadata.special_tokens.get("bos_token", "")
    for architectures, family_bos, name in _BY_ARCHITECTURE:
        if metadata.architecture in architectures and family_bos in (None, model_bos):
            reason = f"the model has no template, and its architecture is {metadata.architecture}"
            return _named(name, reason, bos, configured)
    raise NoFormatError(
        f"The model has no chat template, and no format is known for this {metadata.architecture} "
        "model. Set chat_format to a format's name or a .jinja file."
    )


def _named(name: str, reason: str, bos: str, configured: Dialect | None) -> ChatFormat:
    return _marked_up(name, NAMED_FORMATS[name], reason, bos, configured)


def _marked_up(
    name: str, markup: PlainMarkup | ToolMarkup, reason: str, bos: str, configured: Dialect | None
) -> ChatFormat:
    if isinstance(markup, PlainMarkup) and markup.opening:
        bos = ""

    def write(conversation: Conversation) -> str:
        return bos + markup.write(conversation).removeprefix(bos)

    if configured:
        dialect, dialect_reason = configured, "tool_parser names it"
    elif isinstance(markup, ToolMarkup):
        dialect, dialect_reason = dialect_named(markup.dialect), "it is the format's own"
    else:
        dialect, dialect_reason = dialect_named("hermes"), "the format has no tools of its own"
    writer = Writer(write, markup.abilities)
    return ChatFormat(
        name=name,
        reason=reason,
        dialect=dialect,
        dialect_reason=dialect_reason,
        stops=markup.stops,
        can_reason=False,
        without_tools=writer,
        with_tools=writer,
        placement=markup.placement if isinstance(markup, PlainMarkup) else None,
        placement_reason="it is the format's own",
    )


def _from_file(
    chat_format: str, metadata: Metadata, configured: Dialect | None, wanted: Placement | None
) -> ChatFormat:
    path = Path(chat_format).expanduser()
    if path.suffix != ".jinja":
        raise ConfigError(
            f"chat_format {chat_format!r} is unknown. "
            f"Use auto, a .jinja file, or one of {', '.join(format_names())}."
        )
    try:
        sources = {"default": path.read_text(encoding="utf-8")}
        return _templated(
            path.name, "chat_format names the file", sources, metadata, configured, wanted
        )
    except (OSError, UnicodeError, ModelError) as error:
        raise ConfigError(f"chat_format {chat_format} is unusable: {error}.") from error


def _templated(
    name: str,
    reason: str,
    sources: Mapping[str, str],
    metadata: Metadata,
    configured: Dialect | None,
    wanted: Placement | None,
) -> ChatFormat:
    plain_source = sources.get("default") or sources.get("tool_use")
    if not plain_source:
        raise ModelError(f"it has the variants {', '.join(sources)}, but no default")
    tool_source = sources.get("tool_use") or plain_source
    probed = {source: _probed(source, metadata) for source in {plain_source, tool_source}}
    placement = _own_placement(probed[plain_source][0], wanted)
    if placement and (key := placement.text_key):
        probed = {
            source: (template.reading(key), can) for source, (template, can) in probed.items()
        }
    writers = {source: Writer(template.write, can) for source, (template, can) in probed.items()}
    writer = writers[tool_source]
    choice = choose_dialect(tool_source, writer.write, writer.abilities, configured)
    return ChatFormat(
        name=name,
        reason=reason,
        dialect=choice.dialect,
        dialect_reason=choice.reason,
        dialect_problem=choice.problem,
        proof=choice.proof,
        stops=(),
        can_reason=any(
            template.shapes.thinking
            or template.shapes.reasoning_key
            or any(tags.close.strip() in source for tags in choice.dialect.thinking)
            for source, (template, _) in probed.items()
        ),
        without_tools=writers[plain_source],
        with_tools=writers[tool_source],
        placement=placement,
        placement_reason=_CONFIGURED if wanted else "the template writes it",
        tags=frozenset(MARKER.findall(plain_source + tool_source)),
    )


def _own_placement(template: ChatTemplate, wanted: Placement | None) -> Placement | None:
    if wanted is None:
        return probe_media(template, "text") or probe_media(template, "content")
    own = probe_media(template, wanted.text_key) if wanted.text_key else None
    return own and replace(own, order=wanted.order)


def _probed(source: str, metadata: Metadata) -> tuple[ChatTemplate, Abilities]:
    try:
        jinja = compile_template(source)
    except TemplateSyntaxError as error:
        raise ModelError(f"line {error.lineno}: {str(error.message).rstrip('.')}") from error
    return probe(ChatTemplate(jinja, metadata.special_tokens))
