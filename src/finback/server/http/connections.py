"""Bounds the number of connections, their buffers, and how long a client may keep one waiting.

Only waits for the client are timed: for a request's headers, and for it to take bytes that are
ready. A client that waits for the model is never dropped. `uploads.py` times the bodies.
"""

import asyncio
import fcntl
import resource
import socket
import ssl
import struct
import termios
import time
from collections import Counter
from contextlib import suppress
from typing import Any, Literal, cast, get_args

from uvicorn.protocols.http.h11_impl import H11Protocol

from finback.server.http.transport import Transport
from finback.server.settings import Settings

WORKING = "finback.working"
"""The key that marks the scope of a request for the model, which no newcomer may displace."""

MAX_HEADER_BYTES = 64 * 2**10
MAX_PIPELINED_BYTES = 64 * 2**10
_RESERVED_DESCRIPTORS = 512  # for the weights, the disk cache and workers

Cause = Literal["silent", "unread", "displaced"]


def raise_descriptor_limit(settings: Settings) -> None:
    """Raise this process's limit on open files to what the settings need, as far as it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = settings.max_connections + _RESERVED_DESCRIPTORS
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def connection_limit(settings: Settings) -> int:
    """Return how many connections may be open, which leaves descriptors for all else."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return settings.max_connections
    return min(settings.max_connections, max(soft // 2, soft - _RESERVED_DESCRIPTORS))


class Connection(H11Protocol):
    """One client's HTTP connection, which knows since when it has waited for that client."""

    def __init__(self, connections: "Connections", **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connections = connections
        self._delivered = 0
        self._handshake: asyncio.Task[None] | None = None
        self._early = b""  # what came with the end of a TLS handshake, before we can answer it
        self.address = ""
        self.idle_since = time.monotonic()  # when the last answer was taken, or the client came
        self.unread_since: float | None = None  # since when it has taken none of what is ready

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._output = Transport(transport)
        super().connection_made(cast(asyncio.Transport, self._output))
        self.address = self.client[0] if self.client else ""
        self._connections.add(self)
        if self._connections.tls and not transport.is_closing():
            transport.pause_reading()
            self._handshake = self.loop.create_task(self._shake_hands(self._connections.tls))

    async def _shake_hands(self, context: ssl.SSLContext) -> None:
        worked = await self._output.start_tls(self, context)
        early, self._early, self._handshake = self._early, b"", None
        if not worked:
            self._output.abort()
            self.connection_lost(None)  # which asyncio does not always call during a handshake
        elif early:
            self.data_received(early)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._handshake:
            self._early += data
            return
        super().data_received(data)
        # uvicorn reads on for each pipelined request, however many it has not yet parsed.
        if self.answering and len(self.conn.trailing_data[0]) > MAX_PIPELINED_BYTES:
            self.cycle.keep_alive = False

    def on_response_complete(self) -> None:
        self.idle_since = time.monotonic()
        self.cycle.body = bytearray()  # a refused request leaves the start of its body here
        super().on_response_complete()  # type: ignore[no-untyped-call, unused-ignore]

    @property
    def answering(self) -> bool:
        """Whether a request's headers have come, and the app has not finished its response."""
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def working(self) -> bool:
        """Whether a request for the model is open, or its answer is still on its way."""
        for_the_model = self.scope is not None and WORKING in self.scope
        return for_the_model and (self.answering or self.unsent > 0)

    @property
    def unsent(self) -> int:
        """The bytes of output that wait in this process's memory."""
        return self.transport.get_write_buffer_size()

    def measure(self, now: float) -> None:
        """Note whether the client has taken any output since the last call."""
        if self._delivered == self._output.written:
            return
        delivered = self._output.written - self.unsent - self._unacknowledged()
        self.idle_since = now
        if delivered == self._output.written:
            self.unread_since = None
        elif delivered > self._delivered or self.unread_since is None:
            self.unread_since = now
        self._delivered = delivered

    def _unacknowledged(self) -> int:
        """Return the bytes in the kernel's buffer, which could hide a stalled stream for hours."""
        try:
            answer = fcntl.ioctl(self.transport.get_extra_info("socket"), termios.TIOCOUTQ, b"0000")
        except (OSError, ValueError):  # only Linux tells, and TLS reports a closed socket late
            return 0
        return int(struct.unpack("i", answer)[0])

    def abort(self) -> None:
        """Close at once. A request that is open sees its client leave."""
        if self.unread_since is not None:
            # Without a reset, the kernel would go on holding what the client does not take.
            with suppress(OSError):
                self.transport.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
        self.transport.abort()


class Connections:
    """A server's open connections, and the rules for dropping one. It lives on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.tls = settings.tls
        self._open: set[Connection] = set()
        self.dropped: dict[Cause, int] = dict.fromkeys(get_args(Cause), 0)

    def __len__(self) -> int:
        return len(self._open)

    def add(self, newcomer: Connection) -> None:
        """Count a new connection, which displaces another if there is no room.

        Refusing the newcomer would let whoever came first lock all others out.
        """
        if len(self._open) >= connection_limit(self._settings):
            displaced = self._least_useful()
            self._drop(displaced or newcomer, "displaced")
            if displaced is None:
                return
        self._open.add(newcomer)

    def discard(self, connection: Connection) -> None:
        self._open.discard(connection)

    def sweep(self) -> None:
        """Drop the connections whose time is up, and those that hold too much unread output."""
        now, settings = time.monotonic(), self._settings
        for connection in list(self._open):
            connection.measure(now)
            if connection.unread_since is not None:
                if now - connection.unread_since > settings.unread_s:
                    self._drop(connection, "unread")
            elif not connection.answering and now - connection.idle_since > settings.headers_s:
                self._drop(connection, "silent")

        holders = [each for each in self._open if each.unsent]
        holders.sort(key=lambda each: (each.unread_since or now, -each.unsent))
        held = sum(each.unsent for each in holders)
        for connection in holders[:-1]:  # one answer may be of any size
            if held <= settings.max_unsent_bytes:
                break
            held -= connection.unsent
            self._drop(connection, "unread")

    def _least_useful(self) -> Connection | None:
        """Choose the longest idle of the dispensable connections, from the address with most."""
        lagging_before = time.monotonic() - self._settings.lag_s
        candidates = [
            each
            for each in self._open
            if not each.working or (each.unread_since and each.unread_since < lagging_before)
        ]
        # Nothing else limits how many finished answers are being read slowly.
        candidates = candidates or [each for each in self._open if not each.answering]
        counts = Counter(each.address for each in candidates)
        return min(
            candidates,
            key=lambda each: (-counts[each.address], each.unread_since or each.idle_since),
            default=None,
        )

    def _drop(self, connection: Connection, cause: Cause) -> None:
        self._open.discard(connection)
        self.dropped[cause] += 1
        connection.abort()
