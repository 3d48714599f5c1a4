"""Bounds request bodies together: their number, their bytes, and how slowly they may arrive.

A body counts from its request's headers until its handler has returned. It counts by the bytes
that have come, since announcing a length costs a client nothing.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope

from finback.server.http.admission import try_later
from finback.server.http.connections import connection_limit
from finback.server.settings import Settings

SMALL_BYTES = 128 * 2**10
"""A body up to this size is not refused for lack of memory, so large ones cannot crowd it out."""

_LAST_LOOK_S = 0.05


class _Upload:
    """One request's body, as far as it has come."""

    def __init__(self, address: str, deadline: float) -> None:
        self.address = address
        self.deadline = deadline
        self.size = 0
        self.complete = False
        self.displaced: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class Uploads:
    """The bodies that a server holds, and the rules for giving one up. It lives on the loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._held: list[_Upload] = []  # the oldest first
        self.bytes = 0

    @contextmanager
    def hold(self, scope: Scope, receive: Receive) -> Iterator[Receive]:
        """Count a request's body for a `with` block, and yield the `receive` to read it with.

        That raises a 408 if the body comes too slowly, and a 503 if there is no room for it.
        """
        self._make_room_for_one()
        address = scope["client"][0] if scope.get("client") else ""
        upload = _Upload(address, time.monotonic() + self._settings.upload_s)
        self._held.append(upload)
        try:
            yield partial(self._receive, upload, receive)
        finally:
            if not upload.displaced.done():
                self._release(upload)

    async def _receive(self, upload: _Upload, receive: Receive) -> Message:
        settings = self._settings
        message = await self._next_part(upload, receive)
        size, now = len(message.get("body", b"")), time.monotonic()
        upload.size += size
        self.bytes += size
        # Bytes buy time, but only so much: a fast start does not pay for a long stall.
        upload.deadline = min(
            upload.deadline + size / settings.min_upload_rate, now + settings.upload_s
        )
        self._make_room_in_memory()
        if upload.displaced.done():
            raise _no_room()
        upload.complete = not message.get("more_body")
        if not upload.complete and upload.deadline < now:
            raise self._too_slow(upload)
        return message

    async def _next_part(self, upload: _Upload, receive: Receive) -> Message:
        arrival = asyncio.ensure_future(receive())
        outcomes: list[asyncio.Future[Any]] = [arrival, upload.displaced]
        try:
            # The second wait is for bytes that came in time, but while the loop was busy.
            for timeout in (upload.deadline - time.monotonic(), _LAST_LOOK_S):
                await asyncio.wait(outcomes, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                if upload.displaced.done():
                    raise _no_room()
                if arrival.done():
                    return arrival.result()
        finally:
            arrival.cancel()
        raise self._too_slow(upload)

    def _too_slow(self, upload: _Upload) -> HTTPException:
        settings = self._settings
        return HTTPException(
            408,
            f"The request's body stalled after {upload.size} bytes. It may fall at most "
            f"{settings.upload_s:g} s behind {settings.min_upload_rate:g} bytes a second.",
            {"Connection": "close"},
        )

    def _make_room_for_one(self) -> None:
        # The other half of the connections is left for answers and for monitors.
        if len(self._held) < connection_limit(self._settings) // 2:
            return
        arriving = [each for each in self._held if not each.complete]
        if not arriving:
            raise _no_room()
        candidates = self._lagging(arriving) or arriving
        counts = Counter(each.address for each in candidates)
        self._displace(min(candidates, key=lambda each: (-counts[each.address], each.size)))

    def _make_room_in_memory(self) -> None:
        while self.bytes > self._settings.max_upload_bytes:
            arriving = [each for each in self._held if not each.complete and each.size]
            large = [each for each in arriving if each.size > SMALL_BYTES]
            candidates = self._lagging(arriving) or large
            if not candidates:
                return
            sizes: Counter[str] = Counter()
            for each in candidates:
                sizes[each.address] += each.size
            # The newest goes, so that an upload that keeps moving is sure to finish.
            self._displace(max(reversed(candidates), key=lambda each: sizes[each.address]))

    def _lagging(self, uploads: list[_Upload]) -> list[_Upload]:
        on_time = time.monotonic() + self._settings.upload_s - self._settings.lag_s
        return [each for each in uploads if each.deadline < on_time]

    def _displace(self, upload: _Upload) -> None:
        self._release(upload)
        upload.displaced.set_result(None)

    def _release(self, upload: _Upload) -> None:
        self._held.remove(upload)
        self.bytes -= upload.size


def _no_room() -> HTTPException:
    return try_later(503, "The server is receiving too many request bodies. Try again shortly.")
