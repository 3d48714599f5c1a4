"""A connection's transport, which counts its output and can move onto TLS.

Left to asyncio, TLS would hide a connection until its handshake ends, and hide the socket's buffer
after that. So a connection starts as plain TCP, under all the server's limits, and then upgrades.
"""

import asyncio
import math
import ssl
from typing import Any


class Transport:
    """An asyncio transport that counts the bytes written to it, and sees both of TLS's buffers."""

    def __init__(self, tcp: asyncio.Transport) -> None:
        self._tcp = tcp
        self._outer = tcp  # TLS's, once the handshake has ended
        self.written = 0

    async def start_tls(self, protocol: asyncio.Protocol, context: ssl.SSLContext) -> bool:
        """Shake hands with the client, and return whether that worked."""
        try:
            # The server times its clients itself, and never cuts off one that still reads.
            tls = await asyncio.get_running_loop().start_tls(
                self._tcp,
                protocol,
                context,
                server_side=True,
                ssl_handshake_timeout=math.inf,
                ssl_shutdown_timeout=math.inf,
            )
        except OSError:
            return False
        if tls is None or self._tcp.is_closing():
            return False
        self._outer = tls
        return True

    def write(self, data: bytes) -> None:
        self.written += len(data)
        self._outer.write(data)

    def get_write_buffer_size(self) -> int:
        return sum(each.get_write_buffer_size() for each in {self._tcp, self._outer})

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._tcp.get_extra_info(name, default)

    def is_closing(self) -> bool:
        return self._outer.is_closing() or self._tcp.is_closing()

    def close(self) -> None:
        if self.is_closing():
            return
        self._outer.close()
        # TLS would wait for the client's own farewell, which an idle client never sends.
        if not self._outer.get_write_buffer_size():
            self._tcp.close()

    def abort(self) -> None:
        self._tcp.abort()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._outer, name)
