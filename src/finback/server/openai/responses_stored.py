"""What a client can do with stored responses: get, delete, continue, and refer to their items.

Another key's response gets the same error as one that never was.
"""

import re
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic_core import from_json, to_json
from starlette.exceptions import HTTPException

from finback.server.http.admission import Ticket
from finback.server.http.body import MAX_BYTES
from finback.server.http.delivery import Document
from finback.server.http.errors import FieldError, NotFoundError
from finback.server.openai.response_store import ResponseStore, Stored, packed, unpacked

_ITEM_ID = re.compile(r"[a-z]+_(?P<stem>[0-9a-f]{24})[0-9]+")
"""An output item's id, which has the same stem as its response's."""

_WHY = "It was deleted, not stored, or dropped for room or by a restart."


def get_response(store: ResponseStore, ticket: Ticket, body: bytes, response_id: str) -> Response:
    stored = store.get(ticket.key_name, response_id)
    if stored is None:
        raise _no_response(response_id)
    return Response(unpacked(stored.response), media_type="application/json")


def delete_response(
    store: ResponseStore, ticket: Ticket, body: bytes, response_id: str
) -> Response:
    if not store.delete(ticket.key_name, response_id):
        raise _no_response(response_id)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})


def _no_response(response_id: str) -> NotFoundError:
    return NotFoundError("response_id", f"Response with id {response_id!r} not found. {_WHY}")


def conversation_so_far(store: ResponseStore, ticket: Ticket, response_id: str) -> list[bytes]:
    """Return the JSON of a stored response's input and that of its output."""
    stored = store.get(ticket.key_name, response_id)
    if stored is None:
        message = f"Previous response with id {response_id!r} not found. {_WHY}"
        raise FieldError("previous_response_id", message, code="previous_response_not_found")
    return [unpacked(stored.input), unpacked(stored.output)]


def resolved(store: ResponseStore, ticket: Ticket, items: list[Any], size: int) -> list[Any]:
    """Return raw input items, with each reference replaced by the output item that it names.

    `size` is the request's bytes so far. What it refers to counts towards the limit of a body.
    """
    _check_size(size)
    known: dict[str, Document] = {}
    result = list(items)
    for at, item in enumerate(items):
        if not _is_reference(item):
            continue
        item_id = item.get("id")
        if not isinstance(item_id, str):
            raise FieldError(f"input.{at}.id", f"input.{at}: an item_reference needs an id.")
        if item_id not in known:
            output = _output_with(store, ticket, item_id)
            known |= {each["id"]: each for each in from_json(output)["items"]}
            size += len(output)
        else:
            size += len(to_json(known[item_id]))
        if item_id not in known:
            raise NotFoundError(f"input.{at}", f"Item with id {item_id!r} not found. {_WHY}")
        _check_size(size)
        result[at] = known[item_id]
    return result


def _is_reference(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    is_bare_id = "id" in item and item.get("type") is None and "role" not in item
    return is_bare_id or item.get("type") == "item_reference"


def _output_with(store: ResponseStore, ticket: Ticket, item_id: str) -> bytes:
    """Return the JSON of the output to which an item would belong. It is empty if that is gone."""
    match = _ITEM_ID.fullmatch(item_id)
    stored = store.get(ticket.key_name, f"resp_{match['stem']}") if match else None
    return b'{"items": []}' if stored is None else unpacked(stored.output)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise HTTPException(
            413,
            f"A request and the stored items that it uses may have {MAX_BYTES // 2**20} MiB.",
        )


class Keeper:
    """Stores one response when it ends. Until then it holds the input only in packed form."""

    def __init__(self, store: ResponseStore, ticket: Ticket, items: list[Any]) -> None:
        self._store = store
        self._owner = ticket.key_name
        self._input = packed({"items": items})

    def keep(self, response: Document) -> None:
        output = packed({"items": [_as_input(item) for item in response["output"]]})
        self._store.put(self._owner, response["id"], Stored(packed(response), self._input, output))


def _as_input(item: Document) -> Document:
    """Return an output item without the bulk that no prompt shows."""
    if item["type"] == "reasoning":
        return {**item, "summary": []}
    if item["type"] == "message":
        return {**item, "content": [{**part, "logprobs": []} for part in item["content"]]}
    return item
