"""A request's body as JSON. Its size and shape are checked before anything parses it."""

import codecs
from collections.abc import Callable
from functools import wraps
from typing import Any

from fastapi import Response
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from finback.chat.json_text import depth, punctuation, without_lone_surrogates
from finback.chat.length import OversizeError
from finback.core.errors import RequestError
from finback.server.http.admission import Ticket

MAX_BYTES = 32 * 2**20  # four times a million token ids
MAX_NESTING = 100

LARGE_BYTES = 4 * 2**20
"""The size above which bodies are handled one at a time, since parsing multiplies their memory."""

MAX_SPARE_CONTAINERS = 2**16
"""The arrays and objects that a body may have besides two for each token of the context."""

MAX_KEYS_PER_CONTAINER = 4
"""The most keys in a body, as a multiple of the most arrays and objects."""


async def read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            _check_size(len(body))
    except ClientDisconnect:
        raise HTTPException(400, "The client left before its request was complete.") from None
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise HTTPException(413, f"A request's body may have at most {MAX_BYTES // 2**20} MiB.")


def parses_body(
    handler: Callable[[Ticket, bytes], Response],
) -> Callable[[Ticket, bytes], Response]:
    """Wrap a route's handler so that at most one large body is in memory as Python objects."""

    @wraps(handler)
    def handle(ticket: Ticket, body: bytes) -> Response:
        if len(body) <= LARGE_BYTES:
            return handler(ticket, body)
        with ticket.large_body_lock:
            try:
                return handler(ticket, body)
            except (RequestError, HTTPException) as error:
                # Its frames hold the parsed body, and would until the refusal has been sent.
                error.__context__ = None
                raise error.with_traceback(None) from None

    return handle


def read_json(body: bytes, ctx: int | None = None) -> dict[str, Any]:
    """Parse a body, unless it has more parts than a prompt of `ctx` tokens could need."""
    text = _in_utf8(body)
    _check_shape(punctuation(text), ctx)
    if b"\\ud" in text or b"\\uD" in text:
        text = without_lone_surrogates(text)
    try:
        document = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise RequestError("The request's body must be a JSON object.")
    return document


def _in_utf8(body: bytes) -> bytes:
    """Return a body without a byte-order mark, such as Windows' tools write."""
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return body.decode("utf-16", errors="replace").encode()
    return body.removeprefix(codecs.BOM_UTF8)


def _check_shape(marks: bytes, ctx: int | None) -> None:
    if depth(marks) > MAX_NESTING:
        raise RequestError(
            f"A request's JSON may nest arrays and objects at most {MAX_NESTING} levels deep."
        )
    if ctx is None:
        return
    containers = MAX_SPARE_CONTAINERS + 2 * ctx
    for count, most, what in (
        (marks.count(b"[") + marks.count(b"{"), containers, "arrays and objects"),
        (marks.count(b":"), MAX_KEYS_PER_CONTAINER * containers, "keys"),
    ):
        if count > most:
            raise OversizeError(ctx, f"The request has {count} {what}, and may have {most}.")
