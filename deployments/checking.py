"""What the schema cannot check of a configuration: the things that it names."""

from pathlib import Path

from cluster.config.schema import Config
from cluster.config.yaml_file import read_yaml
from cluster.errors import ConfigError, ModelError
from cluster.models.files import Progress, is_local, silent
from cluster.models.lora import fetch_adapter
from cluster.protocol.engine import Adapter
from router.formats.parser import dialect_named
from router.formats.placements import placement_named
from router.formats.selection import select_format
from router.models.metadata import Metadata
from router.tenants.keys import Keys


def check_config(config: Config) -> None:
    """Its formats, dialects, placements, local adapters and key file. This needs no network."""
    for position, model in enumerate(config.models):
        key = "tool_parser"
        try:
            if model.tool_parser != "auto":
                dialect_named(model.tool_parser)
            key = "chat_format"
            if model.chat_format != "auto":
                tokens = {"bos_token": "<s>", "eos_token": "</s>"}
                select_format(Metadata("", special_tokens=tokens), model.chat_format)
            key = "media_placement"
            if model.media_placement != "auto":
                placement_named(model.media_placement)
        except ConfigError as error:
            raise ConfigError(f"models[{position}].{key}: {error}") from None
    check_adapters(config, local_only=True)
    if config.keys_file:
        read_yaml(Path(config.keys_file), Keys)


def check_adapters(
    config: Config, progress: Progress = silent, *, local_only: bool = False
) -> None:
    """Replicas load an adapter for its first request, which is late to learn of a typo."""
    for position, model in enumerate(config.models):
        for name, adapter in (model.adapters or {}).items():
            if local_only and not is_local(adapter.source):
                continue
            try:
                fetch_adapter(Adapter(adapter.source, adapter.revision), progress)
            except ModelError as error:
                raise ModelError(f"models[{position}].adapters.{name}: {error}") from None
