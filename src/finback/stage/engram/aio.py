"""Linux's asynchronous I/O, with which one system call starts hundreds of small reads.

A prompt reads 48 scattered rows a token. A Python call for each would bound it at a few hundred
tokens a second, and would keep the GIL from the thread that launches kernels. So the requests are
filled in as arrays. Python's libraries for this interface make an object for every read.
"""

import ctypes
import errno
import mmap
import os
import platform
import sys
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from finback.weights.tensors import Bytes

DEPTH = 256  # reads in flight on one queue


class _Calls(NamedTuple):
    """The numbers of the system calls, which the C library does not wrap."""

    setup: int
    destroy: int
    submit: int
    getevents: int


_CALLS = {"x86_64": _Calls(206, 207, 209, 208), "aarch64": _Calls(0, 1, 2, 4)}

# These are `struct iocb`, whose operation 0 is a read, and `struct io_event`.
_REQUEST = np.dtype(
    {
        "names": ["tag", "descriptor", "address", "size", "offset"],
        "formats": ["u8", "u4", "u8", "u8", "i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype([("tag", "u8"), ("request", "u8"), ("result", "i8"), ("unused", "i8")])


class ReadQueue:
    """A queue in the kernel, with a buffer for each read. One thread at a time may use it."""

    def __init__(self, buffer_bytes: int) -> None:
        """Raise `OSError` if the system has no such queues, or none left."""
        calls = _CALLS.get(platform.machine()) if sys.platform == "linux" else None
        if calls is None:
            raise OSError(errno.ENOSYS, "not on this system")
        self._calls = calls
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        memory = np.frombuffer(mmap.mmap(-1, DEPTH * buffer_bytes), np.uint8)
        self.buffers: Bytes = memory.reshape(DEPTH, buffer_bytes)
        self._requests, self._events = np.zeros(DEPTH, _REQUEST), np.zeros(DEPTH, _EVENT)
        tags = np.arange(DEPTH, dtype=np.uint64)
        self._requests["tag"] = tags
        self._requests["address"] = memory.ctypes.data + tags * buffer_bytes
        self._addresses = self._requests.ctypes.data + tags * _REQUEST.itemsize
        context = ctypes.c_ulong(0)
        self._call(calls.setup, DEPTH, ctypes.addressof(context))
        self._context = context.value

    def read(
        self, descriptor: int, offsets: NDArray[np.int64], sizes: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Read into the first `buffers`. Returns each read's bytes, or minus its error's number."""
        count, started, ended = len(offsets), 0, 0
        requests, results = self._requests[:count], np.empty(count, np.int64)
        requests["descriptor"], requests["offset"], requests["size"] = descriptor, offsets, sizes
        try:
            while started < count:
                first = self._addresses[started:].ctypes.data
                started += self._call(self._calls.submit, self._context, count - started, first)
        except OSError as error:
            results[started:] = -(error.errno or errno.EIO)
        while ended < started:
            left, events = started - ended, self._events[ended:].ctypes.data
            ended += self._call(self._calls.getevents, self._context, left, left, events, 0)
        results[self._events["tag"][:started]] = self._events["result"][:started]
        return results

    def close(self) -> None:
        self._call(self._calls.destroy, self._context)

    def _call(self, *arguments: int) -> int:
        while (result := self._syscall(*map(ctypes.c_long, arguments))) < 0:
            if (number := ctypes.get_errno()) != errno.EINTR:
                raise OSError(number, os.strerror(number))
        return int(result)
