"""An error as a response, in the protocol of the path that was asked for."""

from fastapi import Response
from starlette.types import Scope

from finback.server.http.errors import anthropic_error, error_response, openai_error
from finback.server.http.failure import FAILURE, Failure


def refusal(scope: Scope, error: Exception) -> Response:
    """Return the response for an error, in the protocol of the path, and note it for the log.

    Every error that is sent as a status comes through here, the guard's too.
    """
    scope.setdefault(FAILURE, Failure.of(error))
    path = scope["path"]
    format_error = anthropic_error if path.startswith("/v1/messages") else openai_error
    return error_response(error, format_error)
