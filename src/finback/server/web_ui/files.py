"""The web page's files, read once from the package. No request's path ever reaches the disk."""

from importlib.resources import files
from pathlib import PurePath
from types import MappingProxyType

from fastapi import Response

_TYPES = MappingProxyType(
    {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}
)
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy to make one trusted, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = MappingProxyType(
    {
        "Content-Security-Policy": "; ".join(_POLICY),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-cache",  # or an upgrade would mix old modules with new ones
    }
)


class WebUI:
    """The static files of the chat and status page, held in memory by their URL paths."""

    def __init__(self) -> None:
        self._files = {
            "/" if file.name == "index.html" else f"/static/{file.name}": (file.read_bytes(), kind)
            for file in (files("finback.server") / "static").iterdir()
            if (kind := _TYPES.get(PurePath(file.name).suffix))
        }
        self.paths = frozenset(self._files)

    def response(self, path: str) -> Response:
        content, kind = self._files[path]
        return Response(content, headers=_HEADERS, media_type=kind)
