"""The web page's files, and the headers with which they are served."""

import os
from importlib import resources

INDEX = "index.html"
_MEDIA = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{kind} 'none'" for kind in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # With no trusted type allowed, no string can become markup.
)
HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def files() -> dict[str, str]:
    found = (resources.files(__name__) / "static").iterdir()
    return {each.name: each.read_text("utf-8") for each in found if os.path.splitext(each.name)[1] in _MEDIA}


def media_type(name: str) -> str:
    return _MEDIA[os.path.splitext(name)[1]]
