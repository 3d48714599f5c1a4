"""The one way from a route to the engine, and the limit on how many requests may be open.

A handler gets a `Ticket` in place of the `Model`, and submits through it as often as it needs. The
request is admitted or refused as a whole, before its prompt is tokenized. When its response has
ended, however that came about, all that it submitted is cancelled.
"""

import threading
from collections.abc import Iterable
from typing import Any, SupportsIndex

from starlette.exceptions import HTTPException

from finback.api import Model
from finback.chat.length import TokenLimit
from finback.chat.prompt import Prompt
from finback.engine.generation import Generation
from finback.server.http.timings import Timings
from finback.server.settings import Settings

RETRY_AFTER_S = 5


def try_later(status: int, message: str) -> HTTPException:
    return HTTPException(status, message, {"Retry-After": str(RETRY_AFTER_S)})


class Admission:
    """The server's thread-safe count of open requests, which refuses those beyond the limit.

    The limit is one request for each of the model's slots, and `max_queue` more.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.name = settings.alias or model.name
        self.defaults = settings.defaults
        self.draining = False
        self.large_body_lock = threading.Lock()
        self._max_queue = settings.max_queue
        self._open = 0
        self._lock = threading.Lock()

    @property
    def open_requests(self) -> int:
        return self._open

    @property
    def unavailable(self) -> str | None:
        """The reason why no request would be admitted even with room for it, or None."""
        return "The server is shutting down." if self.draining else self.model.failure

    def drain(self) -> None:
        """Stop admitting requests. After this returns, `open_requests` only falls."""
        with self._lock:
            self.draining = True

    def enter(self) -> None:
        """Count one more open request, or raise a 429 or a 503."""
        with self._lock:
            if cause := self.unavailable:
                raise try_later(503, cause)
            if self._open >= self.model.placement.capacity.slots + self._max_queue:
                raise try_later(
                    429,
                    f"The queue is full: {self._open} requests are open. Try again shortly, "
                    "or raise --max-queue.",
                )
            self._open += 1

    def leave(self) -> None:
        with self._lock:
            self._open -= 1


class Ticket:
    """One HTTP request's handle on the model, which tracks its generations to cancel them."""

    def __init__(self, admission: Admission, key_name: str = "") -> None:
        model = admission.model
        self.name = admission.name
        self.key_name = key_name  # empty on a server without keys
        self.defaults = admission.defaults
        self.ctx = model.ctx
        self.limit = TokenLimit.of_context(model.ctx)
        self.large_body_lock = admission.large_body_lock
        self.tokenizer = model.tokenizer
        self.vocabulary = model.vocabulary
        self.generations: list[Generation] = []
        self.prompt: Prompt | None = None  # a chat's prompt, for the access log
        self._admission = admission
        self._admitted = False
        self._group = object()  # not the ticket itself, which the engine would then keep alive

    def admit(self) -> None:
        """Count the request as open. A full queue raises a 429, and a failed server a 503."""
        if not self._admitted:
            self._admission.enter()
            self._admitted = True

    def submit(self, token_ids: Iterable[SupportsIndex], **options: Any) -> Generation:
        """Call `Model.submit`, with one `group` for all of the request's sequences."""
        self.admit()
        generation = self._admission.model.submit(token_ids, group=self._group, **options)
        self.generations.append(generation)
        return generation

    def timings(self) -> dict[str, float]:
        """Return the counts, times and rates so far, as a reply's `timings`."""
        return Timings.of(self.generations).document()

    def close(self) -> None:
        # The queued ones go first, or each would be started in the slot of the one before it.
        for generation in reversed(self.generations):
            generation.cancel()
        if self._admitted:
            self._admitted = False
            self._admission.leave()
