"""Takes the port, loads the model and serves it until a signal or a fatal error."""

import asyncio
import errno
import logging
import math
import signal
import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from finback.api import Model
from finback.core.errors import EngineError, OptionError
from finback.server.app import create_app
from finback.server.http.admission import Admission
from finback.server.http.guard import is_loopback
from finback.server.settings import Settings

log = logging.getLogger(__name__)

_SHUTDOWN_GRACE_S = 5  # for clients to read their last bytes
_BACKLOG = 2048


def serve(load: Callable[[], Model], settings: Settings, *, host: str, port: int) -> None:
    """Block until SIGINT or SIGTERM, or raise `EngineError` after a step has failed for good.

    `load` is called once the port is ours, so a busy port does not cost a load of the weights.
    """
    with listen(host, port) as listener:
        on_loopback = is_loopback(listener.getsockname()[0])
        if not on_loopback and settings.api_key is None:
            log.warning(
                "Warning: listening on %s without --api-key or --api-key-file. "
                "Anyone who can reach this machine can use the model.",
                host,
            )
        with load() as model:
            server = Server(model, settings, on_loopback=on_loopback)
            # uvicorn installs the same handler only after the line that supervisors wait for.
            previous = signal.signal(signal.SIGTERM, server.handle_exit)
            try:
                log.info("Serving %s at %s", model.name, url_of(listener))
                server.run([listener])
            finally:
                signal.signal(signal.SIGTERM, previous)
            if model.fatal:
                raise EngineError(model.failure)


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket. Connections wait in its backlog until a server takes it."""
    if not 0 <= port <= 65535:
        raise OptionError(f"--port must be between 0 and 65535, not {port}.")
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # IPv4 first, since most clients that are given "localhost" try only that.
        family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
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
    """A uvicorn server that drains on SIGTERM, and exits after the model has failed for good.

    It goes on answering meanwhile, so that clients get a 503 with a cause.

    It closes the model as it stops, so that each open request ends with an error of its own.
    """

    def __init__(self, model: Model, settings: Settings, *, on_loopback: bool = True) -> None:
        self._model = model
        self._settings = settings
        self._admission = Admission(model, settings.max_queue)
        self._terminated = False
        self._deadline = math.inf
        config = uvicorn.Config(
            create_app(self._admission, settings, on_loopback=on_loopback),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start draining at the first SIGTERM, and leave any other signal to uvicorn.

        A signal handler may interrupt any line, so this only sets a flag.
        """
        if sig == signal.SIGTERM and not self._terminated:
            self._terminated = True
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        """Return whether to exit. uvicorn calls this ten times a second."""
        admission, now = self._admission, time.monotonic()
        if self._terminated and not admission.draining:
            admission.drain()
            self._deadline = min(self._deadline, now + self._settings.drain_s)
            log.info(
                "Draining: %d open requests have up to %g s to end.",
                admission.open_requests,
                self._settings.drain_s,
            )
        if self._model.fatal:
            self._deadline = min(self._deadline, now + self._settings.linger_s)
        drained = admission.draining and not admission.open_requests
        return await super().on_tick(counter) or drained or now >= self._deadline

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._model.close)
        await super().shutdown(sockets)
