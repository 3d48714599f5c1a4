"""Why a request failed, in words that are safe to log.

The message of an invalid request may quote it. So the log gets only the field's name or the
function that refused it, and the message goes to the client alone.
"""

import re
import traceback
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

from starlette.exceptions import HTTPException

from finback.core.errors import ContextLengthError, FinbackError, RequestError, WorkerLostError
from finback.server.http.errors import FieldError, NotFoundError

FAILURE = "finback.failure"
"""The key under which a request's scope holds its `Failure`."""

_REASONS = MappingProxyType(
    {
        401: "invalid_api_key",
        403: "forbidden",
        404: "not_found",
        408: "slow_body",
        413: "body_too_large",
        429: "queue_full",
        503: "unavailable",
    }
)
_QUOTING_NOTHING = (408, 413, 429, 503)  # the statuses whose messages are all the server's own


@dataclass(frozen=True)
class Failure:
    """The cause of one request's failure. Reasons are few, so they can label a metric."""

    reason: str
    detail: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, HTTPException):
            reason = _REASONS.get(error.status_code, "invalid_request")
            own = error.status_code in _QUOTING_NOTHING
            return cls(reason, error.detail if own else _origin(error))
        if isinstance(error, ContextLengthError):
            return cls("context_length_exceeded", str(error))
        if isinstance(error, FieldError):
            # What follows the first name may be a key that the client chose.
            field = re.split(r"[.\[]", error.param)[0]
            reason = "not_found" if isinstance(error, NotFoundError) else "invalid_request"
            return cls(reason, f"in the field {field}")
        if isinstance(error, RequestError):
            return cls("invalid_request", _origin(error))
        if isinstance(error, FinbackError):
            reason = "worker_lost" if isinstance(error, WorkerLostError) else "engine_error"
            return cls(reason, str(error))
        return cls("internal_error", type(error).__name__)


def _origin(error: Exception) -> str | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return None
    return f"refused by {frames[-1].f_globals.get('__name__')}.{frames[-1].f_code.co_qualname}"
