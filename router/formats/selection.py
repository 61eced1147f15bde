"""Chooses a model's chat format and tool dialect, and says why."""

from collections.abc import Mapping
from pathlib import Path

from jinja2 import TemplateSyntaxError

from cluster.errors import ConfigError, ModelError
from router.conversation import Conversation
from router.formats.chat_format import ChatFormat, Writer
from router.formats.markup import ToolMarkup
from router.formats.named import NAMED_FORMATS
from router.formats.parser import Dialect, dialect_named, identify
from router.formats.probe import probe
from router.formats.sandbox import compile_template
from router.formats.template import ChatTemplate
from router.formats.turns import Abilities
from router.metadata import Metadata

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


class NoFormatError(ModelError):
    """Nothing says how to chat with this model, as is usual for a base model."""


def format_names() -> list[str]:
    return sorted(NAMED_FORMATS)


def select_format(
    metadata: Metadata,
    chat_format: str = "auto",
    tool_parser: str = "auto",
    *,
    adds_bos: bool = True,
) -> ChatFormat:
    """In order: the configuration, the model's template, a format known for its architecture.

    `adds_bos` says whether the model's tokenizer starts a text with BOS. If so, a named format
    does too. A template decides for itself.
    """
    configured = None if tool_parser == "auto" else dialect_named(tool_parser)
    model_bos = metadata.special_tokens.get("bos_token", "")
    bos = model_bos if adds_bos else ""
    if chat_format in NAMED_FORMATS:
        return _named(chat_format, "chat_format names it", bos, configured)
    if chat_format != "auto":
        return _from_file(chat_format, metadata, configured)
    if metadata.templates:
        origin = metadata.template_origin or "its files"
        try:
            reason = f"the model has a template in {origin}"
            return _templated("template", reason, metadata.templates, metadata, configured)
        except ModelError as error:
            raise ModelError(
                f"The model's chat template in {origin} is unusable: {error}. "
                "Set chat_format to a format's name or a .jinja file."
            ) from error
    for architectures, family_bos, name in _BY_ARCHITECTURE:
        if metadata.architecture in architectures and family_bos in (None, model_bos):
            reason = f"the model has no template, and its architecture is {metadata.architecture}"
            return _named(name, reason, bos, configured)
    raise NoFormatError(
        f"The model has no chat template, and no format is known for this {metadata.architecture} "
        "model. Set chat_format to a format's name or a .jinja file."
    )


def _named(name: str, reason: str, bos: str, configured: Dialect | None) -> ChatFormat:
    markup = NAMED_FORMATS[name]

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
    )


def _from_file(chat_format: str, metadata: Metadata, configured: Dialect | None) -> ChatFormat:
    path = Path(chat_format).expanduser()
    if path.suffix != ".jinja":
        raise ConfigError(
            f"chat_format {chat_format!r} is unknown. "
            f"Use auto, a .jinja file, or one of {', '.join(format_names())}."
        )
    try:
        sources = {"default": path.read_text(encoding="utf-8")}
        return _templated(path.name, "chat_format names the file", sources, metadata, configured)
    except (OSError, UnicodeError, ModelError) as error:
        raise ConfigError(f"chat_format {chat_format} is unusable: {error}.") from error


def _templated(
    name: str,
    reason: str,
    sources: Mapping[str, str],
    metadata: Metadata,
    configured: Dialect | None,
) -> ChatFormat:
    plain_source = sources.get("default") or sources.get("tool_use")
    if not plain_source:
        raise ModelError(f"it has the variants {', '.join(sources)}, but no default")
    tool_source = sources.get("tool_use") or plain_source
    probed = {source: _probed(source, metadata) for source in {plain_source, tool_source}}
    writers = {source: Writer(template.write, can) for source, (template, can) in probed.items()}
    if configured:
        dialect, dialect_reason = configured, "tool_parser names it"
    else:
        dialect, dialect_reason = _dialect_of(tool_source, writers[tool_source].abilities)
    return ChatFormat(
        name=name,
        reason=reason,
        dialect=dialect,
        dialect_reason=dialect_reason,
        stops=(),
        can_reason=any(
            template.shapes.thinking
            or template.shapes.reasoning_key
            or any(tags.close.strip() in source for tags in dialect.thinking)
            for source, (template, _) in probed.items()
        ),
        without_tools=writers[plain_source],
        with_tools=writers[tool_source],
    )


def _probed(source: str, metadata: Metadata) -> tuple[ChatTemplate, Abilities]:
    try:
        jinja = compile_template(source)
    except TemplateSyntaxError as error:
        raise ModelError(f"line {error.lineno}: {str(error.message).rstrip('.')}") from error
    return probe(ChatTemplate(jinja, metadata.special_tokens))


def _dialect_of(source: str, abilities: Abilities) -> tuple[Dialect, str]:
    found = identify(source)
    # GLM-4 is known by its opening tokens, which templates that have no tools share.
    if found and (abilities.tools or found[0].name != "glm4"):
        return found
    if abilities.tools:
        reason = "the template has tools in no known dialect; set tool_parser if calls are missed"
    else:
        reason = "the template has no tools of its own"
    return dialect_named("hermes"), reason
