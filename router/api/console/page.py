"""Joins the console's files into one page, which may run nothing but its own script."""

import base64
import hashlib
from dataclasses import dataclass
from importlib.resources import files
from string import Template

# They become one module, so each may use what the others declare.
_SCRIPTS = (
    "dom.js",
    "api.js",
    "metrics.js",
    "charts.js",
    "cluster.js",
    "tabs.js",
    "tokens.js",
    "prompt.js",
    "inspector.js",
    "answer.js",
    "settings.js",
    "playground.js",
    "main.js",
)


@dataclass(frozen=True, slots=True)
class Page:
    html: str
    headers: dict[str, str]


def build_page() -> Page:
    style, script = _read("style.css"), "\n".join(map(_read, _SCRIPTS))
    policy = (
        "default-src 'none'",
        f"script-src {_digest(script)}",
        f"style-src {_digest(style)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # With these the browser refuses to parse any string as markup, so a slip cannot either.
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    )
    return Page(
        Template(_read("page.html")).substitute(style=style, script=script),
        {
            "content-security-policy": "; ".join(policy),
            "x-content-type-options": "nosniff",
            "cache-control": "no-cache",
        },
    )


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
