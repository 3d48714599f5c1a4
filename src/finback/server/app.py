"""Assembles the ASGI app: the routes, the guard in front of them and the access log around all."""

from collections.abc import Awaitable, Callable, Mapping

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from finback.core.errors import FinbackError
from finback.server.http.access_log import ID_HEADERS, AccessLog
from finback.server.http.admission import Admission, try_later
from finback.server.http.connections import WORKING, Connections
from finback.server.http.endpoint import TICKET, Endpoint
from finback.server.http.failure import FAILURE, Failure
from finback.server.http.guard import Guard
from finback.server.http.refusal import refusal
from finback.server.http.uploads import Uploads
from finback.server.metrics import Metrics
from finback.server.models import model_card, model_list
from finback.server.openapi import openapi_document
from finback.server.routes import api_routes, canonical_path
from finback.server.settings import Settings
from finback.server.startup import Startup
from finback.server.status import ExpertPoller, loading_status, status
from finback.server.web_ui import WebUI

View = Callable[[Request], Response]
"""A route that answers from memory on the event loop, so it is quick on a busy server."""


class App:
    """The server's ASGI app. It answers from the start, and serves a model once `open` gives one.

    Until then it has only the page, `/health` and `/status`.
    """

    def __init__(self, settings: Settings, *, on_loopback: bool) -> None:
        self.startup = Startup(settings)
        self.connections = Connections(settings)
        self._settings = settings
        self._uploads = Uploads(settings)
        web_ui = WebUI()
        self._web_views: dict[str, View] = dict.fromkeys(
            web_ui.paths, lambda request: web_ui.response(request.scope["path"])
        )
        self._early_views: dict[str, View] = {
            "/health": self._health_while_loading,
            "/status": lambda _: JSONResponse(loading_status(self.startup.loading)),
            **self._web_views,
        }
        self._early_routes = _router(self._early_views, [])
        self._api_routes = api_routes()
        api_paths = [route.path for route in self._api_routes]
        counted = {*self._early_views, "/metrics", "/openapi.json", "/v1/models", *api_paths}
        self._metrics = Metrics(self.connections, self._uploads, routes=counted)

        public = {"/health", *web_ui.paths}
        app: ASGIApp = Guard(self._route, settings, public=public, on_loopback=on_loopback)
        if settings.cors_origins:  # outside the guard, since a preflight carries no key
            app = CORSMiddleware(
                app,
                allow_origins=settings.cors_origins,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                expose_headers=["Retry-After", *ID_HEADERS],
            )
        self._app = AccessLog(app, self._metrics.count)

    def open(self, admission: Admission) -> None:
        """Start serving a model. Any thread may call this."""
        model = admission.model
        # Built now, so that a damaged vocabulary fails the start and no stream waits for the GIL.
        model.tokenizer.token_trie  # noqa: B018
        model.tokenizer.format.check_effort(self._settings.defaults.effort)
        card, experts = model_card(admission.name, model.ctx), ExpertPoller(model)
        schema = openapi_document(self._api_routes, keyed=bool(self._settings.keys))
        self._metrics.add_model(admission, experts)
        views: dict[str, View] = {
            "/health": lambda _: self._health(admission.unavailable),
            "/metrics": lambda _: self._metrics.response(),
            "/openapi.json": lambda _: JSONResponse(schema),
            "/status": lambda _: JSONResponse(status(admission, experts.latest())),
            "/v1/models": lambda _: JSONResponse(model_list(card)),
            "/v1/models/{name:path}": lambda _: JSONResponse(card),
            **self._web_views,
        }
        endpoints = [
            Route(api.path, Endpoint(admission, self._uploads, api.handler), methods=[api.method])
            for api in self._api_routes
        ]
        self.startup.routes = _router(views, endpoints)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = canonical_path(scope["path"])
        await self._app(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        startup, path = self.startup, scope["path"]
        app = startup.routes
        if app is None and path in self._early_views:
            app = self._early_routes
        elif app is None:
            scope[WORKING] = True
            await startup.wait()
            app = startup.routes or refusal(scope, try_later(503, startup.loading.cause))
        await app(scope, receive, send)

    def _health_while_loading(self, _: Request) -> Response:
        return self._health(self.startup.loading.cause, "The model is loading or awaits a worker")

    def _health(self, cause: str | None, summary: str = "No request can be served now") -> Response:
        if cause:
            # This route needs no key, and a cause can name files and machines.
            hidden = f"{summary}. /status gives the cause."
            raise try_later(503, hidden if self._settings.keys else cause)
        return JSONResponse({"status": "ok"})


def _router(views: Mapping[str, View], endpoints: list[Route]) -> FastAPI:
    routes: list[BaseRoute] = [Route(path, _on_the_loop(view)) for path, view in views.items()]
    routes += endpoints
    app = FastAPI(routes=routes, openapi_url=None, redirect_slashes=False)
    for kind in (FinbackError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    return app


def _on_the_loop(view: View) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return view(request)

    return endpoint


async def _on_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if (
        isinstance(error, HTTPException)
        and error.status_code in (404, 405)
        and TICKET not in request.scope
    ):
        request.scope[FAILURE] = Failure("no_route")
        detail = f"{error.detail}: there is no route {request.method} {path}"
        error = HTTPException(error.status_code, detail, error.headers)
    return refusal(request.scope, error)
