"""Keeps responses in memory, within a number of bytes and apart for each API key.

Each holds its whole history, so dropping one never breaks a conversation that has gone past it.
"""

import sys
import threading
import zlib
from collections import OrderedDict
from dataclasses import dataclass, field

from pydantic_core import to_json

MAX_STORED_BYTES = 256 * 2**20

_ENTRY_BYTES = 320  # of a response's id, its object and its place in the table


def packed(document: object) -> bytes:
    """Return a document as compressed JSON, whose size is known and a fraction of its objects'."""
    return zlib.compress(to_json(document, inf_nan_mode="null"), level=1)


def unpacked(blob: bytes) -> bytes:
    return zlib.decompress(blob)


@dataclass(frozen=True, slots=True)
class Stored:
    """One stored response. Each part is `packed` alone, since a request needs only some."""

    response: bytes  # the object that the client got
    input: bytes  # {"items": [...]}: all that came before it, with references resolved
    output: bytes  # {"items": [...]}: what it adds to the conversation

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + sum(map(sys.getsizeof, (self.response, self.input, self.output)))


@dataclass
class _Account:
    responses: OrderedDict[str, Stored] = field(default_factory=OrderedDict)  # last used last
    size: int = 0


class ResponseStore:
    """One server's thread-safe table of stored responses, by the key's name and their id.

    When it is full, the key that holds the most bytes loses its least recently used response. So a
    busy key cannot push out the conversations of a quiet one.
    """

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._size = 0
        self._lock = threading.Lock()

    def put(self, owner: str, response_id: str, stored: Stored) -> None:
        if stored.size > MAX_STORED_BYTES:  # it would push out all the others, and then itself
            return
        with self._lock:
            self._remove(owner, response_id)
            account = self._accounts.setdefault(owner, _Account())
            account.responses[response_id] = stored
            account.size += stored.size
            self._size += stored.size
            while self._size > MAX_STORED_BYTES:
                largest = max(self._accounts, key=lambda name: self._accounts[name].size)
                self._remove(largest, next(iter(self._accounts[largest].responses)))

    def get(self, owner: str, response_id: str) -> Stored | None:
        with self._lock:
            account = self._accounts.get(owner)
            if account is None or response_id not in account.responses:
                return None
            account.responses.move_to_end(response_id)
            return account.responses[response_id]

    def delete(self, owner: str, response_id: str) -> bool:
        """Drop a response, and return whether it was there."""
        with self._lock:
            return self._remove(owner, response_id)

    def _remove(self, owner: str, response_id: str) -> bool:
        account = self._accounts.get(owner)
        if account is None or response_id not in account.responses:
            return False
        size = account.responses.pop(response_id).size
        account.size -= size
        self._size -= size
        if not account.responses:
            del self._accounts[owner]
        return True
