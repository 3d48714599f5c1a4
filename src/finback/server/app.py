"""The table of routes, and the guards in front of them."""

import secrets
import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from finback.api import Model
from finback.core.errors import FinbackError
from finback.server.admission import Admission
from finback.server.endpoint import Endpoint
from finback.server.routes import GET_ROUTES, POST_ROUTES, refusal


def create_app(model: Model, *, api_key: str | None = None) -> FastAPI:
    model.tokenizer  # noqa: B018  (built now, so that a damaged vocabulary fails the start)
    card = {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "finback",
        "max_model_len": model.ctx,
    }

    async def health() -> Response:
        if model.failure is not None:
            raise HTTPException(503, "The engine has stopped. The server's log gives the cause.")
        return JSONResponse({"status": "ok"})

    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def show_model() -> Response:
        return JSONResponse(card)

    app = FastAPI(openapi_url=None)
    app.get("/health")(health)
    app.get("/v1/models")(list_models)
    app.get("/v1/models/{name:path}")(show_model)
    admission = Admission(model, max_queue=256)
    for method, routes in (("GET", GET_ROUTES), ("POST", POST_ROUTES)):
        for path, handler in routes.items():
            app.router.add_route(path, Endpoint(admission, handler), [method])
    if api_key is not None:
        check = _key_check(api_key)

        @app.middleware("http")
        async def keyed(request: Request, call_next):
            try:
                if request.scope["path"] != "/health":
                    await check(request)
            except HTTPException as error:
                return refusal(request.scope["path"], error)
            return await call_next(request)

    for kind in (FinbackError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    return app


def _key_check(api_key: str) -> Callable[[Request], Awaitable[None]]:
    async def check(request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = [request.headers.get("x-api-key", "")]
        if scheme.lower() == "bearer":
            offered.append(token.strip())
        if not any(secrets.compare_digest(key.encode(), api_key.encode()) for key in offered):
            raise HTTPException(
                401,
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
                headers={"WWW-Authenticate": "Bearer"},
            )

    return check


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        detail = f"{error.detail}: there is no route {request.method} {request.scope['path']}"
        error = HTTPException(error.status_code, detail, error.headers)
    return refusal(request.scope["path"], error)
