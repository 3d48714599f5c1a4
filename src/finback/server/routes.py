"""The table of routes that take a body, and the protocol in which each path's errors are worded."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from fastapi import Response

from finback.server.admission import Job
from finback.server.chat_completions import chat_completion
from finback.server.completions import completion
from finback.server.errors import error_response
from finback.server.tokens import detokenize, tokenize

Handler = Callable[[Job, bytes], Response]
"""Checks a body and starts its work, off the event loop. Raises before anything is sent."""

POST_ROUTES: Mapping[str, Handler] = MappingProxyType(
    {
        "/v1/chat/completions": chat_completion,
        "/v1/completions": completion,
        "/tokenize": tokenize,
        "/detokenize": detokenize,
    }
)

GET_ROUTES: Mapping[str, Handler] = MappingProxyType({})


def refusal(path: str, error: Exception) -> Response:
    """Every error that is sent as a status comes through here, the guards' too."""
    return error_response(error)
