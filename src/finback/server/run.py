"""Takes the port, loads the model and serves it until the process is told to stop."""

import asyncio
import errno
import logging
import socket
from collections.abc import Callable

import uvicorn

from finback.api import Model
from finback.core.errors import OptionError
from finback.server.app import create_app

log = logging.getLogger(__name__)

_SHUTDOWN_GRACE_S = 5  # for clients to read their last bytes


def serve(
    load: Callable[[], Model],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
) -> None:
    """Block until SIGINT or SIGTERM. Port 0 takes any free port, and the address is logged.

    `load` is called once the port is ours, so a busy port does not cost a load of the weights.
    """
    if api_key is not None and not (api_key and all("!" <= letter <= "~" for letter in api_key)):
        raise OptionError("--api-key must be printable ASCII without spaces, and not empty.")
    with listen(host, port) as listener, load() as model:
        server = Server(model, api_key=api_key)
        log.info("Serving %s at %s", model.name, url_of(listener))
        server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    """Connections that arrive before a server takes this socket wait for it."""
    if not 0 <= port <= 65535:
        raise OptionError(f"--port must be between 0 and 65535, not {port}.")
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # IPv4 first, since most clients that are given "localhost" try only that.
        family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise OptionError(
                f"Port {port} on {host} is in use. Choose another with --port, "
                "or any free one with --port 0."
            ) from None
        raise OptionError(f"Cannot listen on {host!r}, port {port}: {error}") from None
    # Connections inherit this. Without it, a token waits until the last is acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """Closes the model as it stops, so that each open request ends with an error of its own."""

    def __init__(self, model: Model, *, api_key: str | None = None) -> None:
        config = uvicorn.Config(
            create_app(model, api_key=api_key),
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
        )
        super().__init__(config)
        self._model = model

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._model.close)
        await super().shutdown(sockets)
