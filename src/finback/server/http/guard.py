"""Access control, from the headers alone, before a route is chosen or a body is read.

Any site that the user visits can make the browser send requests to loopback: directly, which its
`Origin` gives away, or under its own name pointed at 127.0.0.1, which its `Host` gives away.
"""

from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from finback.core.network import is_loopback
from finback.server.http.refusal import refusal
from finback.server.settings import Settings

KEY_NAME = "finback.key_name"
"""The key under which a request's scope holds the name of its API key."""


class Guard:
    """ASGI middleware that checks a request's `Host`, `Origin` and API key.

    Every path needs the key unless it is in `public`, so a new route starts out guarded.
    """

    def __init__(
        self, app: ASGIApp, settings: Settings, *, public: Collection[str], on_loopback: bool
    ) -> None:
        self._app = app
        self._settings = settings
        self._public = public
        self._on_loopback = on_loopback
        self._allowed = {host.lower().strip("[]") for host in settings.allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        app = self._app
        try:
            self._check_host(headers)
            self._check_origin(headers)
            if scope["path"] not in self._public:
                scope[KEY_NAME] = self._key_name(headers)
        except HTTPException as error:
            app = refusal(scope, error)
        await app(scope, receive, send)

    def _check_host(self, headers: Headers) -> None:
        host = headers.get("host")
        if self._on_loopback and host is not None and not self._is_ours(f"//{host}"):
            raise HTTPException(
                403, f"The host {host!r} is not this server's. Name it with --allowed-host."
            )

    def _check_origin(self, headers: Headers) -> None:
        origin = headers.get("origin")
        if origin is None or not {origin, "*"}.isdisjoint(self._settings.cors_origins):
            return
        if origin.partition("://")[2] != headers.get("host") and not self._is_ours(origin):
            raise HTTPException(
                403,
                f"Pages from {origin!r} may not use this server. "
                "Name the site with --cors-origin or --allowed-host.",
            )

    def _is_ours(self, url: str) -> bool:
        try:
            name = urlsplit(url).hostname or ""
        except ValueError:
            return False
        return name in self._allowed or is_loopback(name)

    def _key_name(self, headers: Headers) -> str:
        if not self._settings.keys:
            return ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", "")]
        if scheme.lower() == "bearer":
            offered.append(token.strip())
        name = self._settings.keys.name_of(offered)
        if name is None:
            raise HTTPException(
                401,
                "The API key is missing or wrong. "
                "Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return name
