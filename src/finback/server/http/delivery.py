"""Delivers an answer, whole or as server-sent events.

A response ends as soon as its client leaves, also while the request is queued and nothing is being
written. Its `Ticket` then cancels the work.
"""

import asyncio
import io
import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from finback.core.errors import FinbackError
from finback.server.http.failure import FAILURE, Failure

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 5.0
"""The longest silence in a stream. Agents would drop one during a long queue or prefill."""

Document = Mapping[str, Any]


class _Delivery(Response, ABC):
    """A response that stops being delivered as soon as its client disconnects."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        delivery = asyncio.create_task(self._deliver(scope, receive, send))
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([delivery, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if delivery.done():
                delivery.result()
        finally:
            delivery.cancel()
            disconnect.cancel()

    @abstractmethod
    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class WholeResponse(_Delivery):
    """A response of one JSON document, for a request that is not streamed.

    Nothing is sent until `answer` returns, so a failure still gets its own status.
    """

    def __init__(
        self, answer: Callable[[], Awaitable[Document]], headers: Mapping[str, str] = {}
    ) -> None:
        super().__init__()
        self._extra_headers = headers
        self._answer = answer

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await run_in_threadpool(_long_json, await self._answer(), ascii_only=False)
        await Response(body, 200, self._extra_headers, "application/json")(scope, receive, send)


class EventStream(_Delivery):
    """A response of server-sent events (SSE), with a keep-alive whenever it falls silent.

    `events` are already framed. A failure is sent as one last event in place of the rest.
    """

    def __init__(
        self,
        events: AsyncIterator[str],
        *,
        keep_alive: Callable[[], str],
        failure: Callable[[Exception], str],
        headers: Mapping[str, str] = {},
    ) -> None:
        super().__init__()
        self._extra_headers = headers
        self._events = events
        self._keep_alive = keep_alive
        self._failure = failure

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        written_at = time.monotonic()

        async def write(text: str, *, last: bool = False) -> None:
            nonlocal written_at
            written_at = time.monotonic()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

        async def keep_alive() -> None:
            while True:
                if (left := written_at + KEEP_ALIVE_S - time.monotonic()) > 0:
                    await asyncio.sleep(left)
                else:
                    await write(self._keep_alive())

        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
            *((name.encode(), value.encode()) for name, value in self._extra_headers.items()),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        keeping_alive = asyncio.create_task(keep_alive())
        ending = ""
        try:
            async for event in self._events:
                await write(event)
        except Exception as error:
            if not isinstance(error, FinbackError):
                log.exception("A stream failed")
            scope[FAILURE] = Failure.of(error)
            ending = self._failure(error)
        finally:
            keeping_alive.cancel()
        await write(ending, last=True)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def data_event(document: Document) -> str:
    # ASCII only: some clients also break lines at U+0085 and U+2028.
    return f"data: {json.dumps(document, separators=(',', ':'), allow_nan=False)}\n\n"


async def long_data_event(document: Document) -> str:
    """Frame a large document as `data_event` does, in a thread, so that other clients go on."""
    return f"data: {await run_in_threadpool(_long_json, document, ascii_only=True)}\n\n"


def _long_json(document: Document, *, ascii_only: bool) -> str:
    # `dumps` is one C call, which keeps the GIL from the event loop until it ends.
    text = io.StringIO()
    json.dump(document, text, ensure_ascii=ascii_only, separators=(",", ":"), allow_nan=False)
    return text.getvalue()


def named_event(document: Document) -> str:
    return f"event: {document['type']}\n{data_event(document)}"
