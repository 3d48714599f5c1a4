"""Assembles the ASGI app: the routes, the guard in front of them and the access log around all."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp

from finback.api import Model
from finback.core.errors import FinbackError
from finback.server.http.access_log import AccessLog
from finback.server.http.admission import Admission, try_later
from finback.server.http.delivery import Document
from finback.server.http.endpoint import Endpoint
from finback.server.http.guard import Guard
from finback.server.metrics import Metrics
from finback.server.page import Page
from finback.server.routes import GET_ROUTES, POST_ROUTES, refusal
from finback.server.settings import Settings
from finback.server.status import ExpertWatch, status

View = Callable[[Request], Response]
"""A route that answers from memory on the event loop, so it is quick on a busy server."""


def create_app(admission: Admission, settings: Settings, *, on_loopback: bool) -> ASGIApp:
    model = admission.model
    # Built now, so that a damaged vocabulary fails the start and no stream waits for the GIL.
    model.tokenizer.token_trie  # noqa: B018
    card, page, experts = _model_card(model), Page(), ExpertWatch(model)

    def health(_: Request) -> Response:
        if cause := admission.unavailable:
            # This route needs no key, and a cause can name files and machines.
            hidden = "No request can be served now. /status gives the cause."
            raise try_later(503, cause if settings.api_key is None else hidden)
        return JSONResponse({"status": "ok"})

    views: dict[str, View] = {
        "/health": health,
        "/metrics": lambda _: metrics.response(),
        "/status": lambda _: JSONResponse(status(admission, experts.latest())),
        "/v1/models": lambda _: JSONResponse(_model_list(card)),
        "/v1/models/{name:path}": lambda _: JSONResponse(card),
        **dict.fromkeys(page.paths, lambda request: page.response(request.scope["path"])),
    }
    metrics = Metrics(admission, experts, routes={*views, *GET_ROUTES, *POST_ROUTES})

    public = {"/health", *page.paths}
    app: ASGIApp = Guard(
        _router(admission, views), settings, public=public, on_loopback=on_loopback
    )
    if settings.cors_origins:  # outside the guard, since a preflight carries no key
        app = CORSMiddleware(
            app,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return AccessLog(app, metrics.count)


def _router(admission: Admission, views: Mapping[str, View]) -> FastAPI:
    routes: list[BaseRoute] = [Route(path, _on_the_loop(view)) for path, view in views.items()]
    for method, table in (("GET", GET_ROUTES), ("POST", POST_ROUTES)):
        for path, handler in table.items():
            routes.append(Route(path, Endpoint(admission, handler), methods=[method]))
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
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        detail = f"{error.detail}: there is no route {request.method} {path}"
        error = HTTPException(error.status_code, detail, error.headers)
    return refusal(path, error)


def _model_card(model: Model) -> Document:
    """Describe the model for `/v1/models`, with both OpenAI's and Anthropic's fields."""
    created = datetime.now(UTC).replace(microsecond=0)
    return {
        "id": model.name,
        # OpenAI's
        "object": "model",
        "created": int(created.timestamp()),
        "owned_by": "finback",
        # Anthropic's
        "type": "model",
        "created_at": created.isoformat(),
        "display_name": model.name,
        "lifecycle": "active",
        "max_input_tokens": model.ctx,
        # Other clients look for the context under vLLM's name or under OpenRouter's.
        "max_model_len": model.ctx,
        "context_length": model.ctx,
    }


def _model_list(card: Document) -> Document:
    page = {"has_more": False, "first_id": card["id"], "last_id": card["id"]}
    return {"object": "list", "data": [card], **page}
