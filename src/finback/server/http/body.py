"""A request's body as JSON. Its size and depth are checked before anything parses it."""

import json
from typing import Any

import numpy as np
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from finback.core.errors import RequestError

MAX_BYTES = 32 * 2**20  # four times a million token ids
MAX_NESTING = 100

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


async def read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            _check_size(len(body))
    except ClientDisconnect:
        raise HTTPException(400, "The client left before its request was complete.") from None
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise HTTPException(413, f"A request's body may have at most {MAX_BYTES // 2**20} MiB.")


def read_json(body: bytes) -> dict[str, Any]:
    if nesting(body) > MAX_NESTING:
        raise RequestError(
            f"A request's JSON may nest arrays and objects at most {MAX_NESTING} levels deep."
        )
    try:
        document = from_json(body, allow_inf_nan=False)  # unlike `json`, refuses lone surrogates
    except ValueError as error:
        raise RequestError(
            f"The request's body is not valid JSON: {_json_error(body, error)}"
        ) from None
    if not isinstance(document, dict):
        raise RequestError("The request's body must be a JSON object.")
    return document


def _json_error(body: bytes, error: ValueError) -> str:
    """Say why a body is not valid JSON.

    The parser reports a lone surrogate as a broken escape, which would mislead.
    """
    try:
        json.dumps(json.loads(body), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return f"a string has a lone surrogate, which is not Unicode text ({error})."
    except (ValueError, RecursionError):
        pass
    return f"{error}."


def nesting(text: bytes) -> int:
    """The depth of a JSON text, in linear time whatever the text holds."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    marks = marks[~in_string]
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    return int(np.cumsum(opens.view(np.int8) - closes, dtype=np.int32).max(initial=0))
