"""A stderr that never blocks, for the commands that serve others."""

import io
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

MAX_QUEUED_BYTES = 256 * 2**10
_EXIT_WAIT_S = 1.0


class LogQueue(io.TextIOBase):
    """A text file that queues what is written, for a thread that passes it on to `target`.

    Once the queue is full, lines are dropped until it has drained, and then their number is
    written. The descriptor itself stays blocking, since other processes share its flags.
    """

    def __init__(self, target: TextIO) -> None:
        self._descriptor = target.fileno()
        self._encoding = target.encoding
        self._changed = threading.Condition()
        self._queued = bytearray()
        self._dropped: int | None = None  # lines, or None while none are being dropped
        self._writing_since: float | None = None
        self._stopping = False
        self.format_notice: Callable[[str], str] = str  # for the line that counts dropped ones
        # A daemon, so that the exit does not wait for a reader.
        threading.Thread(target=self._pass_on, name="finback-log", daemon=True).start()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._encoding

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        data = text.encode(self._encoding, "backslashreplace")
        with self._changed:
            if len(self._queued) < MAX_QUEUED_BYTES:
                self._queued += data
            else:
                self._dropped = (self._dropped or 0) + text.count("\n")
            self._changed.notify_all()
        return len(text)

    def drain(self, seconds: float) -> None:
        """Wait up to `seconds` for all to be written, less the time that a write has been stuck."""
        with self._changed:
            stuck = time.monotonic() - self._writing_since if self._writing_since else 0
            self._changed.wait_for(self._is_empty, seconds - stuck)

    def stop(self) -> bool:
        """Give the reader a last moment. Returns whether it took all, which ends the thread."""
        with self._changed:
            self._stopping = self._changed.wait_for(self._is_empty, _EXIT_WAIT_S)
            self._changed.notify_all()
            return self._stopping

    def _is_empty(self) -> bool:
        return not self._queued and self._writing_since is None

    def _pass_on(self) -> None:
        while data := self._take():
            with suppress(OSError):  # a full disk or a closed pipe costs only these lines
                self._write_all(data)

    def _take(self) -> bytearray:
        with self._changed:
            self._writing_since = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._queued or self._stopping)
            data, self._queued = self._queued, bytearray()
            if self._dropped is not None:
                if not data.endswith(b"\n"):
                    data += b"\n"
                notice = f"Dropped {self._dropped} log lines, because stderr was not being read."
                data += f"{self.format_notice(notice)}\n".encode(self._encoding)
                self._dropped = None
            self._writing_since = time.monotonic()
            return data

    def _write_all(self, data: bytearray) -> None:
        while data:
            try:
                del data[: os.write(self._descriptor, data)]
            except BlockingIOError:  # the parent has made it non-blocking
                select.select([], [self._descriptor], [])


@contextmanager
def queued_stderr() -> Iterator[None]:
    """Put a `LogQueue` in the place of `sys.stderr`, for libraries' warnings as for our log."""
    original = sys.stderr
    try:
        queue = LogQueue(original)
    except io.UnsupportedOperation:  # a file in memory, which cannot block
        queue = None
    if queue is None:
        yield
        return
    sys.stderr = queue
    try:
        yield
    finally:
        # With no reader it stays in place, or a last traceback would block the exit.
        if queue.stop():
            sys.stderr = original
