"""Runs a route's handler with a `Job` that lasts exactly as long as the response."""

import asyncio

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.types import Message, Receive, Scope, Send

from finback.server.http.admission import Admission, Job
from finback.server.http.body import read_body
from finback.server.routes import Handler

JOB = "finback.job"
"""The key under which a request's scope holds its `Job`, for the log and the metrics."""


class Endpoint:
    """The ASGI app of one route: it reads the body, runs the handler and sends the response."""

    def __init__(self, admission: Admission, handler: Handler) -> None:
        self._admission = admission
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await read_body(Request(scope, receive))
        job = Job(self._admission)
        scope[JOB] = job
        try:
            # A long prompt takes seconds to tokenize, and other streams must flow meanwhile.
            response = await run_in_threadpool(self._handler, job, body)
            await response(scope, receive, _yielding(send))
        finally:
            job.close()


def _yielding(send: Send) -> Send:
    """Wrap `send` so that it yields to the event loop after each part of a stream.

    A stream with a backlog of tokens never has to wait, and would hold up every other task.
    """

    async def send_and_yield(message: Message) -> None:
        await send(message)
        if message.get("more_body"):
            await asyncio.sleep(0)

    return send_and_yield
