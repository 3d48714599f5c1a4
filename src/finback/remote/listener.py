"""The coordinator's listening socket. Each caller gets a thread, so a slow one holds up nobody."""

import logging
import socket
import threading
from contextlib import suppress

from finback.core.errors import FinbackError, OptionError
from finback.core.network import resolve
from finback.core.user_input import Address
from finback.remote.handshake import COORDINATOR, Handshake
from finback.remote.messages import Hello
from finback.remote.registry import WorkerRegistry

MAX_CALLERS = 32
POLL_SECONDS = 0.2

_log = logging.getLogger(__name__)


def listen_on(address: Address) -> socket.socket:
    try:
        family, place = resolve(*address)
        return socket.create_server(place, family=family)
    except (OSError, UnicodeError) as error:
        raise OptionError(
            f"Cannot listen for workers on {address[0]}, port {address[1]}: {error}. "
            "Choose another address with --listen."
        ) from None


class Listener:
    """Accepts workers' connections, shakes hands with each, and gives its link to the registry."""

    def __init__(self, listener: socket.socket, secret: bytes, registry: WorkerRegistry) -> None:
        self._listener = listener
        self._secret = secret
        self._registry = registry
        self._callers: dict[threading.Thread, socket.socket] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._accept, name="finback-listener", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._listener.close()
        self._registry.disconnect()
        for thread, connection in self._callers.items():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()
        self._registry.tidy()

    def _accept(self) -> None:
        self._listener.settimeout(POLL_SECONDS)
        while not self._closing.is_set():
            try:
                self._registry.tidy()
                self._accept_one()
            except TimeoutError:
                continue
            except OSError:  # the process may be out of descriptors for a while
                self._closing.wait(POLL_SECONDS)
            except Exception:  # without this thread, no worker could ever join again
                _log.exception("The listener for workers met an error, and goes on")
                self._closing.wait(POLL_SECONDS)

    def _accept_one(self) -> None:
        connection, (host, *_) = self._listener.accept()
        self._callers = {t: c for t, c in self._callers.items() if t.is_alive()}
        if len(self._callers) >= MAX_CALLERS:
            connection.close()
            return
        thread = threading.Thread(target=self._greet, args=(connection, host), daemon=True)
        try:
            thread.start()
        except RuntimeError:
            connection.close()
            raise
        self._callers[thread] = connection

    def _greet(self, connection: socket.socket, host: str) -> None:
        try:
            with connection:
                handshake = Handshake(connection, COORDINATOR, self._secret)
                hello = handshake.receive(Hello)
                verdict, _ = self._registry.judge(hello)
                if verdict.decision == "refused":
                    _log.warning("Refused a worker from %s. %s", host, verdict.reason)
                handshake.send(verdict)
                if verdict.decision == "admitted":
                    self._registry.admit(hello, handshake.open_link())
        except FinbackError as error:
            if not self._closing.is_set():
                _log.warning("A worker from %s could not join: %s", host, error)
