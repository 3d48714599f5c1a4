"""The server's listening socket, and the URL under which clients find it."""

import errno
import socket

from finback.core.errors import OptionError
from finback.core.network import resolve

_BACKLOG = 2048


class _Listener(socket.socket):
    """A socket with a long backlog, which asyncio would cut to the number it accepts at once."""

    def listen(self, backlog: int = 0, /) -> None:
        super().listen(_BACKLOG)


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket. Connections wait in its backlog until a server takes it."""
    if not 0 <= port <= 65535:
        raise OptionError(f"--port must be between 0 and 65535, not {port}.")
    try:
        family, address = resolve(host, port)
        bound = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise OptionError(
                f"Port {port} on {host} is in use. Choose another with --port, "
                "or any free one with --port 0."
            ) from None
        raise OptionError(f"Cannot listen on {host!r}, port {port}: {error}") from None
    listener = _Listener(fileno=bound.detach())
    # Connections inherit this. Without it, a token waits until the last is acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port, *_ = listener.getsockname()
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
