"""Reads a node's heap from inside it, to tell memory in use from what `malloc` only keeps."""

import ctypes
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

MIB = 2**20
WAIT_SECONDS = 30
_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS.split()]


def answer_on(connection: Connection) -> None:
    """Start the thread that answers `read`. Before glibc 2.33, `read` raises instead."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        connection.close()
        return
    libc.mallinfo2.restype = _Mallinfo

    def answer() -> None:
        with suppress(EOFError, OSError):
            while True:
                if connection.recv():
                    libc.malloc_trim(0)
                heap = libc.mallinfo2()
                reading = {
                    "MiB that malloc has lent": (heap.uordblks + heap.hblkhd) / MIB,
                    "MiB that malloc keeps free": heap.fordblks / MIB,
                    "thousand Python objects": sys.getallocatedblocks() / 1000,
                }
                connection.send(reading)

    threading.Thread(target=answer, daemon=True).start()


def read(connection: Connection, *, trim: bool = False) -> dict[str, float]:
    """Ask a node for its heap's sizes. With `trim`, `malloc` first gives its free pages back."""
    connection.send(trim)
    if not connection.poll(WAIT_SECONDS):
        raise TimeoutError
    return connection.recv()
