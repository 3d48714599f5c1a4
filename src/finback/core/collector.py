"""Pauses Python's garbage collector, which all threads share."""

import gc
import threading
from contextlib import AbstractContextManager


class _Pause(AbstractContextManager[None]):
    """A pause that any number of blocks hold at once, and that ends with the last of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders and self._was_enabled:
                gc.enable()


COLLECTOR_PAUSED = _Pause()  # there is one for the process, as there is one collector
