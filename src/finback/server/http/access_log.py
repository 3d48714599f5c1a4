"""The access log: one record of each request's sizes and timings, and none of its text."""

import logging
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from finback.chat.divergence import explain_divergence
from finback.server.http.admission import Ticket
from finback.server.http.endpoint import TICKET
from finback.server.http.failure import FAILURE, Failure
from finback.server.http.guard import KEY_NAME
from finback.server.http.timings import Timings

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for a response that nobody waited for
_MAX_PATH_LENGTH = 80
_REQUEST_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)

ID_HEADERS = ("X-Request-Id", "Request-Id")
"""Where OpenAI's and Anthropic's SDKs look for a request's id."""


@dataclass(frozen=True, kw_only=True)
class Record:
    """The measurements of one finished request. Its `str` is the log line."""

    request_id: str
    key: str | None  # the API key's name
    method: str
    path: str
    status: int
    reason: str | None  # why it failed, which a stream can do after its 200
    detail: str | None
    seconds: float
    prompt_tokens: int
    cached_tokens: int  # of the prompt's tokens, those that the prefix cache held
    completion_tokens: int
    first_token_s: float | None  # TTFT from the request's arrival, so it includes the queue
    decode_tok_s: float | None  # of one sequence, after its first token
    divergence: str | None  # where and why the prompt left the cached one

    def fields(self) -> dict[str, object]:
        """Return what is known of the request, for a structured log."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        parts = [f"{self.method} {self.path} {self.status} in {self.seconds:.3f} s"]
        if self.prompt_tokens:
            parts.append(f"{self.prompt_tokens} tokens in ({self.cached_tokens} cached)")
            parts.append(f"{self.completion_tokens} out")
        if self.first_token_s is not None:
            parts.append(f"first after {self.first_token_s:.3f} s")
        if self.decode_tok_s is not None:
            parts.append(f"then {self.decode_tok_s:.1f} tokens/s")
        if self.divergence is not None:
            parts.append(self.divergence)
        return ", ".join(parts)


class AccessLog:
    """ASGI middleware that gives each request an id, logs it, and passes its `Record` to `count`.

    It wraps the whole app, so that refusals are recorded too.
    """

    def __init__(self, app: ASGIApp, count: Callable[[Record], None]) -> None:
        self._app = app
        self._count = count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = time.perf_counter()
        announced = status = CLIENT_LEFT
        request_id = _request_id(scope)
        id_headers = [(name.lower().encode(), request_id.encode()) for name in ID_HEADERS]

        async def watched_send(message: Message) -> None:
            nonlocal announced, status
            if message["type"] == "http.response.start":
                announced = message["status"]
                message = {**message, "headers": [*message.get("headers", ()), *id_headers]}
            elif not message.get("more_body"):
                status = announced
            await send(message)

        try:
            await self._app(scope, receive, watched_send)
        except Exception as error:
            scope.setdefault(FAILURE, Failure.of(error))
            status = 500
            raise
        finally:
            record = _record(scope, request_id, status, begun)
            self._count(record)
            # Monitors and the page poll every few seconds, which would bury all else.
            is_poll = record.method in ("GET", "HEAD") and status in (200, 503)
            is_poll = is_poll or (record.path == "/page/markdown" and status == 200)
            level = logging.DEBUG if is_poll else logging.INFO
            log.log(level, "%s", record, extra={"fields": record.fields()})


def _request_id(scope: Scope) -> str:
    """Return the client's id for the request if it is fit for a log, and else a new one."""
    offered = Headers(scope=scope).get("x-request-id", "")
    return offered if _REQUEST_ID.fullmatch(offered) else f"req_{secrets.token_hex(12)}"


def _record(scope: Scope, request_id: str, status: int, begun: float) -> Record:
    ticket: Ticket | None = scope.get(TICKET)
    timings = Timings.of(ticket.generations if ticket else [])
    failure: Failure | None = scope.get(FAILURE)
    if failure is None and status == CLIENT_LEFT:
        failure = Failure("client_left")
    first_at = timings.first_token_at
    return Record(
        request_id=request_id,
        key=scope.get(KEY_NAME) or None,
        method=scope["method"],
        path=quote(scope["path"][:_MAX_PATH_LENGTH], errors="replace"),
        status=status,
        reason=failure.reason if failure else None,
        detail=failure.detail if failure else None,
        seconds=time.perf_counter() - begun,
        prompt_tokens=timings.prompt_tokens,
        cached_tokens=timings.cached_tokens,
        completion_tokens=timings.completion_tokens,
        first_token_s=None if first_at is None else first_at - begun,
        decode_tok_s=timings.decode_tok_s,
        divergence=_divergence(ticket) if ticket else None,
    )


def _divergence(ticket: Ticket) -> str | None:
    """Describe where the request's first prompt diverged from the cached one, if it did."""
    if not ticket.generations:
        return None
    first = ticket.generations[0]
    position, instead = first.departure, first.cached_instead
    if position is None or not instead:  # a cancelled request may be starting just now
        return None
    place = f"left the cached prompt at token {position}"
    if ticket.prompt is None:
        return place
    return f"{place} {explain_divergence(ticket.tokenizer, ticket.prompt, position, instead)}"
