"""Delivers a generation's answer, whole or as server-sent events.

However a response ends, its generation is cancelled. A client's leaving is seen at once, also
while its request is queued and nothing is being written.
"""

import asyncio
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from finback.core.errors import FinbackError
from finback.engine.generation import Generation
from finback.server.errors import error_body

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 5.0
"""Agents drop a stream that is silent for minutes, which a queue or a long prefill can take."""

Document = Mapping[str, Any]


class _GenerationResponse(Response, ABC):
    def __init__(self, generation: Generation) -> None:
        super().__init__()
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        delivery = asyncio.create_task(self._deliver(scope, receive, send))
        departure = asyncio.create_task(_departure(receive))
        try:
            await asyncio.wait([delivery, departure], return_when=asyncio.FIRST_COMPLETED)
            if delivery.done():
                delivery.result()
        finally:
            delivery.cancel()
            departure.cancel()
            self._generation.cancel()

    @abstractmethod
    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class WholeResponse(_GenerationResponse):
    """Nothing is sent until `answer` returns, so a failure still gets its own status."""

    def __init__(self, generation: Generation, answer: Callable[[], Awaitable[Document]]) -> None:
        super().__init__(generation)
        self._answer = answer

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        await JSONResponse(await self._answer())(scope, receive, send)


class EventStream(_GenerationResponse):
    """OpenAI's framing: each chunk, then `[DONE]`. A failure is an error event in its place."""

    def __init__(self, generation: Generation, chunks: AsyncIterator[Document]) -> None:
        super().__init__(generation)
        self._chunks = chunks

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        silent = True

        async def write(text: str, *, last: bool = False) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

        async def keep_alive() -> None:
            nonlocal silent
            while True:
                silent = True
                await asyncio.sleep(KEEP_ALIVE_S)
                if silent:
                    await write(": keep-alive\n\n")

        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        keeping_alive = asyncio.create_task(keep_alive())
        ending = "data: [DONE]\n\n"
        try:
            async for chunk in self._chunks:
                silent = False
                await write(_event(chunk))
        except Exception as error:
            if not isinstance(error, FinbackError):
                log.exception("A stream failed")
            ending = _event(error_body(error))
        finally:
            keeping_alive.cancel()
        await write(ending, last=True)


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(document: Document) -> str:
    # ASCII only: some clients also break lines at U+0085 and U+2028.
    return f"data: {json.dumps(document, separators=(',', ':'), allow_nan=False)}\n\n"
