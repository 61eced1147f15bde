"""Learns whether a template writes media by itself, and what it writes in its place."""

import re
from dataclasses import replace
from typing import get_args

from cluster.errors import RequestError
from cluster.protocol.media import Kind
from router.formats.placements import MEDIA_FIRST, Placement
from router.formats.template import ChatTemplate
from router.types.conversation import Attachment, Conversation, Message, Piece

# The spellings of special tokens: `<|image|>`, Mistral's `[IMG]` and MiniMax's `]<]image[>[`.
_TOKEN = re.compile(r"\]<\]\w+\[>\[|<[^<>\s]+>|\[[A-Z_]+\]")
_BEFORE, _AFTER = "zqbefore", "zqafter"


def probe_media(template: ChatTemplate, text_key: str) -> Placement | None:
    """The template's own placement, if it writes media and finds a part's text under that key."""
    template = template.reading(text_key)
    plain = set(_TOKEN.findall(_prompt(template, _BEFORE, _AFTER)))
    placeholders: dict[str, str] = {}
    in_place = True
    for kind in get_args(Kind):
        prompt = _prompt(template, _BEFORE, Attachment(kind, ""), _AFTER)
        new = [token for token in _TOKEN.finditer(prompt) if token[0] not in plain]
        if not (new and _BEFORE in prompt and _AFTER in prompt):
            continue
        start, end = new[0].start(), new[-1].end()
        if _BEFORE not in prompt[start:end] and _AFTER not in prompt[start:end]:
            placeholders[kind] = prompt[start:end]
            in_place &= prompt.index(_BEFORE) < start < prompt.index(_AFTER)
    if not placeholders:
        return None
    # A template that moves media joins the text around it, which must then be quoted as one.
    own = Placement((), placeholders, text_key=text_key)
    return own if in_place else replace(own, order=MEDIA_FIRST)


def _prompt(template: ChatTemplate, *pieces: Piece) -> str:
    try:
        return template.write(Conversation((Message("user").holding(pieces),)))
    except RequestError:
        return ""
