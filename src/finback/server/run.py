"""Takes the port, loads the model and serves it until a signal or a fatal error.

The event loop has a thread of its own, so that it answers during the load. The load stays on the
main thread, since only that one can be interrupted by Ctrl-C.
"""

import asyncio
import logging
import math
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import cast

import uvicorn

from finback.api import Model
from finback.core.errors import EngineError, OptionError
from finback.core.network import is_loopback
from finback.core.progress import Progress
from finback.server.app import App
from finback.server.http.admission import Admission
from finback.server.http.connections import MAX_HEADER_BYTES, Connection, raise_descriptor_limit
from finback.server.http.listening import listen, url_of
from finback.server.settings import Settings

log = logging.getLogger(__name__)

_SHUTDOWN_GRACE_S = 5  # for clients to read their last bytes
_ACCEPTS_AT_ONCE = 8  # each takes a descriptor before the limit on connections sees it


def serve(load: Callable[[Progress], Model], settings: Settings, *, host: str, port: int) -> None:
    """Block until SIGINT or SIGTERM, or raise `EngineError` after a step has failed for good.

    `load` is called once the port is ours, so a busy port does not cost a load of the weights.
    """
    with listen(host, port) as listener:
        on_loopback = is_loopback(listener.getsockname()[0])
        if not on_loopback and not settings.keys:
            log.warning(
                "Warning: listening on %s without --api-key or --api-key-file. "
                "Anyone who can reach this machine can use the model.",
                host,
            )
        raise_descriptor_limit(settings)
        server = Server(settings, on_loopback=on_loopback)
        url = url_of(listener, "https" if settings.tls else "http")
        with server.reloading_keys_on_sighup(), ThreadPoolExecutor(1, "finback-http") as thread:
            try:
                running = thread.submit(server.run, [listener])
                with load(server.app.startup.report) as model:
                    _serve_model(server, running, model, url)
            finally:
                server.should_exit = True


def _serve_model(server: "Server", running: Future[None], model: Model, url: str) -> None:
    # uvicorn raises each signal again as it ends, and a SIGTERM must not kill the process then.
    previous = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        with server.capture_signals():
            server.open(model)
            log.info("Serving %s at %s", server.settings.alias or model.name, url)
            while not running.done():
                wait([running], 0.1)  # a signal that another thread takes does not end a wait
            running.result()
    finally:
        signal.signal(signal.SIGTERM, previous)
    if model.fatal:
        raise EngineError(model.failure)


class Server(uvicorn.Server):
    """A uvicorn server that drains on SIGTERM, and exits after the model has failed for good.

    It goes on answering meanwhile, so that clients get a 503 with a cause.

    It closes the model as it stops, so that each open request ends with an error of its own.
    """

    def __init__(self, settings: Settings, *, on_loopback: bool) -> None:
        self.app = App(settings, on_loopback=on_loopback)
        self.settings = settings
        self._admission: Admission | None = None
        self._terminated = False
        self._keys_changed = False
        self._reloading: threading.Thread | None = None
        self._deadline = math.inf
        config = uvicorn.Config(
            self.app,
            loop="asyncio",
            http=cast(type[asyncio.Protocol], partial(Connection, self.app.connections)),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=_ACCEPTS_AT_ONCE,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            timeout_keep_alive=settings.keep_alive_s,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
        )
        super().__init__(config)

    def open(self, model: Model) -> None:
        """Start serving a model that has loaded. The server may be running already."""
        self._admission = Admission(model, self.settings)
        self.app.open(self._admission)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start draining at the first SIGTERM, and leave any other signal to uvicorn.

        A signal handler may interrupt any line, so this only sets a flag.
        """
        if sig == signal.SIGTERM and not self._terminated:
            self._terminated = True
        else:
            super().handle_exit(sig, frame)

    @contextmanager
    def reloading_keys_on_sighup(self) -> Iterator[None]:
        """Have SIGHUP reload the file of keys. Without such a file, it still ends the process."""
        if not self.settings.keys.has_file:
            yield
            return

        def note(_: int, __: FrameType | None) -> None:
            self._keys_changed = True

        previous = signal.signal(signal.SIGHUP, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGHUP, previous)

    def _reload_keys(self) -> None:
        try:
            self.settings.keys.reload()
        except OptionError as error:
            log.warning("Warning: the keys stay as they were. %s", error)
        else:
            log.info("Read the keys again. The server takes %d.", len(self.settings.keys))

    async def on_tick(self, counter: int) -> bool:
        """Return whether to exit. uvicorn calls this ten times a second."""
        self.app.connections.sweep()
        if self._keys_changed and not (self._reloading and self._reloading.is_alive()):
            self._keys_changed = False
            # A daemon, so that a file system that hangs holds up neither clients nor the exit.
            self._reloading = threading.Thread(target=self._reload_keys, daemon=True)
            self._reloading.start()
        admission, now = self._admission, time.monotonic()
        if admission is None:
            return await super().on_tick(counter)
        if self._terminated and not admission.draining:
            admission.drain()
            self._deadline = min(self._deadline, now + self.settings.drain_s)
            log.info(
                "Draining: %d open requests have up to %g s to end.",
                admission.open_requests,
                self.settings.drain_s,
            )
        if admission.model.fatal:
            self._deadline = min(self._deadline, now + self.settings.linger_s)
        drained = admission.draining and not admission.open_requests
        return await super().on_tick(counter) or drained or now >= self._deadline

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.app.startup.abandoned = True
        if self._admission is not None:
            await asyncio.to_thread(self._admission.model.close)
        await super().shutdown(sockets)
