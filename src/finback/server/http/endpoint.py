"""Runs a route's handler with a `Ticket` that lasts exactly as long as the response."""

import asyncio
from collections.abc import Callable

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Message, Receive, Scope, Send

from finback.core.errors import RequestError
from finback.server.http.admission import Admission, Ticket
from finback.server.http.body import read_body
from finback.server.http.connections import WORKING
from finback.server.http.guard import KEY_NAME
from finback.server.http.uploads import Uploads

Handler = Callable[..., Response]
"""A function that validates a body and submits its work, off the event loop.

It gets the `Ticket`, the body's bytes, and the parameters of its path as keywords.
"""

TICKET = "finback.ticket"
"""The key under which a request's scope holds its `Ticket`, for the log and the metrics."""


class Endpoint:
    """The ASGI app of one route: it reads the body, runs the handler and sends the response."""

    def __init__(self, admission: Admission, uploads: Uploads, handler: Handler) -> None:
        self._uploads = uploads
        self._admission = admission
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket = Ticket(self._admission, scope.get(KEY_NAME, ""))
        scope[TICKET] = ticket
        scope[WORKING] = True
        try:
            response = await self._handle(ticket, scope, receive)
            await response(scope, receive, _yielding(send))
        finally:
            ticket.close()

    async def _handle(self, ticket: Ticket, scope: Scope, receive: Receive) -> Response:
        """Read the body and run the handler. The body is let go before a long response starts."""
        if scope["method"] == "GET" and Request(scope).query_params.get("stream") == "true":
            raise RequestError("What is stored cannot be streamed again. Get it without `stream`.")
        with self._uploads.hold(scope, receive) as bounded:
            body = await read_body(Request(scope, bounded))
            # A long prompt takes seconds to tokenize, and other streams must flow meanwhile.
            return await run_in_threadpool(self._handler, ticket, body, **scope["path_params"])


def _yielding(send: Send) -> Send:
    """Wrap `send` so that it yields to the event loop after each part of a stream.

    A stream with a backlog of tokens never has to wait, and would hold up every other task.
    """

    async def send_and_yield(message: Message) -> None:
        await send(message)
        if message.get("more_body"):
            await asyncio.sleep(0)

    return send_and_yield
