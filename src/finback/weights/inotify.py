"""Linux's inotify, read without a thread: a check must see every event that came before it."""

import ctypes
import os
import select
import struct
import sys
from collections.abc import Iterator

MODIFY = 0x2
ATTRIB = 0x4
CLOSE_WRITE = 0x8
OPEN = 0x20
MOVE_SELF = 0x800
OVERFLOW = 0x4000  # events were lost; it belongs to no file

_EVENT = struct.Struct("iIII")  # the watch, the kind, and two fields that only folders use


class Inotify:
    """A queue of what happens to some open files. Where the system has none, it stays empty."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._poll = select.poll()
        self._descriptor = -1
        if sys.platform == "linux":
            self._descriptor = self._libc.inotify_init1(os.O_CLOEXEC)
        if self._descriptor >= 0:
            self._poll.register(self._descriptor, select.POLLIN)

    def add(self, descriptor: int) -> int | None:
        """Watch an open file. Returns the number that its events carry, or None if refused."""
        if self._descriptor < 0:
            return None
        kinds = MODIFY | ATTRIB | CLOSE_WRITE | OPEN | MOVE_SELF
        name = f"/proc/self/fd/{descriptor}".encode()
        number: int = self._libc.inotify_add_watch(self._descriptor, name, kinds)
        return number if number >= 0 else None

    def events(self, wait_ms: int = 0) -> Iterator[tuple[int, int]]:
        """Yield the (number, kind) of each queued event, after waiting a while for the first."""
        while self._poll.poll(wait_ms):
            wait_ms = 0
            for number, kind, *_ in _EVENT.iter_unpack(os.read(self._descriptor, 4096)):
                yield number, kind

    def close(self) -> None:
        if self._descriptor >= 0:
            self._poll.unregister(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1
