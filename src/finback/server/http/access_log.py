"""The access log: one record of each request's sizes and timings, and none of its text."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from finback.chat.divergence import explain_divergence
from finback.server.http.admission import Job
from finback.server.http.endpoint import JOB

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for a response that nobody waited for
_MAX_PATH_LENGTH = 80


@dataclass(frozen=True, kw_only=True)
class Record:
    """The measurements of one finished request. Its `str` is the log line."""

    method: str
    path: str
    status: int
    seconds: float
    prompt_tokens: int
    cached_tokens: int  # of the prompt's tokens, those that the prefix cache held
    completion_tokens: int
    first_token_s: float | None  # TTFT from the request's arrival, so it includes the queue
    decode_tok_s: float | None  # of one sequence, after its first token
    divergence: str | None  # where and why the prompt left the cached one

    def __str__(self) -> str:
        path = quote(self.path[:_MAX_PATH_LENGTH], errors="replace")
        parts = [f"{self.method} {path} {self.status} in {self.seconds:.3f} s"]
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
    """ASGI middleware that logs each request as it ends, and passes its `Record` to `count`.

    It wraps the whole app, so that refusals are recorded too.
    """

    def __init__(self, app: ASGIApp, count: Callable[[Record], None]) -> None:
        self._app = app
        self._count = count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = time.perf_counter()
        announced = status = CLIENT_LEFT

        async def watched_send(message: Message) -> None:
            nonlocal announced, status
            if message["type"] == "http.response.start":
                announced = message["status"]
            elif not message.get("more_body"):
                status = announced
            await send(message)

        try:
            await self._app(scope, receive, watched_send)
        except Exception:
            status = 500
            raise
        finally:
            record = _record(scope, status, begun)
            self._count(record)
            # Monitors and the page poll every few seconds, which would bury all else.
            is_poll = record.method in ("GET", "HEAD") and status in (200, 503)
            log.log(logging.DEBUG if is_poll else logging.INFO, "%s", record)


def _record(scope: Scope, status: int, begun: float) -> Record:
    job: Job | None = scope.get(JOB)
    generations = job.generations if job else []
    # Copied, since the engine may still add a token or two after a cancellation.
    times = [list(each.sampled_at) for each in generations if each.sampled_at]
    decode_s = sum(each[-1] - each[0] for each in times)
    return Record(
        method=scope["method"],
        path=scope["path"],
        status=status,
        seconds=time.perf_counter() - begun,
        prompt_tokens=sum(each.prompt_tokens for each in generations),
        cached_tokens=sum(each.cached_tokens for each in generations),
        completion_tokens=sum(map(len, times)),
        first_token_s=min(each[0] for each in times) - begun if times else None,
        decode_tok_s=sum(len(each) - 1 for each in times) / decode_s if decode_s else None,
        divergence=_divergence(job) if job else None,
    )


def _divergence(job: Job) -> str | None:
    """Describe where the request's first prompt diverged from the cached one, if it did."""
    if not job.generations:
        return None
    first = job.generations[0]
    position, instead = first.departure, first.cached_instead
    if position is None or not instead:  # a cancelled request may be starting just now
        return None
    place = f"left the cached prompt at token {position}"
    if job.prompt is None:
        return place
    return f"{place} {explain_divergence(job.tokenizer, job.prompt, position, instead)}"
