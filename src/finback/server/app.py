"""The table of routes, and the guards in front of them."""

import secrets
import time
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from finback.api import Model
from finback.core.errors import FinbackError
from finback.server.chat_completions import chat_completion
from finback.server.completions import completion
from finback.server.errors import error_response
from finback.server.tokens import detokenize, tokenize

Handler = Callable[[Model, bytes], Response]
"""Checks a POST's body and starts its work. Raises `FinbackError` before anything is sent."""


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

    keyed = APIRouter(dependencies=[] if api_key is None else [Depends(_key_check(api_key))])
    keyed.get("/v1/models")(list_models)
    keyed.get("/v1/models/{name:path}")(show_model)
    keyed.post("/v1/chat/completions")(_endpoint(model, chat_completion))
    keyed.post("/v1/completions")(_endpoint(model, completion))
    keyed.post("/tokenize")(_endpoint(model, tokenize))
    keyed.post("/detokenize")(_endpoint(model, detokenize))

    app = FastAPI(openapi_url=None)
    app.get("/health")(health)
    app.include_router(keyed)
    for kind in (FinbackError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    return app


def _endpoint(model: Model, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            body = await request.body()
        except ClientDisconnect:
            raise HTTPException(400, "The client left before its request was complete.") from None
        # A long prompt takes seconds to tokenize, and other streams must flow meanwhile.
        return await run_in_threadpool(handler, model, body)

    return endpoint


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
    return error_response(error)
