"""Exceptions as OpenAI's and Anthropic's error objects."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from finback.core.errors import ContextLengthError, FinbackError, RequestError

MAX_MESSAGE_LENGTH = 1000
"""The longest message or `param`. Either may quote a part of the request, of any size."""

_ANTHROPIC_TYPES = MappingProxyType(
    {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        503: "overloaded_error",
    }
)


class FieldError(RequestError):
    """A request is invalid in one field, which clients find in the error's `param`."""

    def __init__(self, param: str, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class NotFoundError(FieldError):
    """A request names something stored that is not there, which gets a 404."""


def error_response(
    error: Exception, format_error: Callable[[Exception], dict[str, Any]]
) -> JSONResponse:
    headers = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse(format_error(error), _status(error), headers)


def openai_error(error: Exception) -> dict[str, Any]:
    status = _status(error)
    code = error.code if isinstance(error, FieldError) else None
    if isinstance(error, ContextLengthError):
        code = "context_length_exceeded"  # Codex knows an overflow by this alone
    elif status == 401:
        code = "invalid_api_key"
    elif status == 429:
        code = "rate_limit_exceeded"
    return {
        "error": {
            "message": _message(error),
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": _shortened(error.param) if isinstance(error, FieldError) else None,
            "code": code,
        }
    }


def anthropic_error(error: Exception) -> dict[str, Any]:
    status = _status(error)
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": _message(error)}}


def _status(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, NotFoundError):
        return 404
    return 400 if isinstance(error, RequestError) else 500


def _shortened(text: str) -> str:
    half = MAX_MESSAGE_LENGTH // 2
    return text if len(text) <= MAX_MESSAGE_LENGTH else f"{text[: half - 3]}...{text[-half:]}"


def _message(error: Exception) -> str:
    if isinstance(error, HTTPException):
        return error.detail
    if isinstance(error, FinbackError):
        return _shortened(str(error))
    return "The server met an internal error. Its log gives the cause."
