"""An error as a response, in the protocol of the path that was asked for."""

from fastapi import Response

from finback.server.http.errors import anthropic_error, error_response, openai_error


def refusal(path: str, error: Exception) -> Response:
    """Return the response for an error, in the protocol of `path`.

    Every error that is sent as a status comes through here, the guard's too.
    """
    format_error = anthropic_error if path.startswith("/v1/messages") else openai_error
    return error_response(error, format_error)
