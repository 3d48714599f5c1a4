"""Reads tensors with `O_DIRECT`, so that they neither come from the page cache nor fill it."""

import errno
import fcntl
import logging
import mmap
import os
import threading
from pathlib import Path

import numpy as np

from finback.core.errors import ModelFileError
from finback.weights.tensors import Bytes, Extent, TensorReader

BLOCK = 4096  # a direct read's offset, size and address are multiples of this
SLOWEST_DISK = 20e6  # bytes a second, which deadlines for loading must allow for
BOUNCE_BYTES = 256 * BLOCK

_log = logging.getLogger(__name__)


class DirectReader(TensorReader):
    """A `TensorReader` that bypasses the page cache, or says once that it cannot.

    The disk writes straight into a buffer whose address and file offset are equal modulo `BLOCK`.
    Any other is filled through a copy.
    """

    def __init__(self) -> None:
        super().__init__()
        self.refused = False  # by some file, which is then read through the page cache
        self._asked: set[Path] = set()
        self._asking = threading.Lock()
        self._local = threading.local()

    def descriptor(self, path: Path) -> int:
        descriptor = super().descriptor(path)
        with self._asking:
            if path not in self._asked:
                self._asked.add(path)
                self._ask(path, descriptor)
        return descriptor

    def _fill(self, out: Bytes, run: Extent) -> Bytes:
        if not self._fill_in_place(out, run):
            self._fill_by_copying(out, run)
        return out

    def _fill_in_place(self, out: Bytes, run: Extent) -> bool:
        """Read the whole blocks into `out`, and the two edges beside it. False if it cannot."""
        head = -run.offset % BLOCK
        tail = (run.size - head) % BLOCK
        if (out.ctypes.data - run.offset) % BLOCK or run.size < head + BLOCK:
            return False
        bounce, skipped = self._bounce(), run.offset % BLOCK
        before, after = bounce[: skipped + head], bounce[BLOCK : 2 * BLOCK if tail else 0]
        buffers = [before, out[head : run.size - tail], after]
        if self._read(run.path, buffers, run.offset - skipped) < skipped + run.size:
            return False
        out[:head], out[run.size - tail :] = before[skipped:], after[:tail]
        return True

    def _fill_by_copying(self, out: Bytes, run: Extent) -> None:
        bounce, done = self._bounce(), 0
        while done < run.size:
            skipped = (run.offset + done) % BLOCK
            wanted = min(skipped + run.size - done, len(bounce))
            blocks = bounce[: wanted + -wanted % BLOCK]
            count = min(self._read(run.path, [blocks], run.offset + done - skipped), wanted)
            if count <= skipped:
                raise ModelFileError(f"Cannot read {run.path}: the file has been cut short.")
            out[done : done + count - skipped] = blocks[skipped:count]
            done += count - skipped

    def _read(self, path: Path, buffers: list[Bytes], offset: int) -> int:
        descriptor, views = self.descriptor(path), [each.data for each in buffers if len(each)]
        try:
            try:
                return os.preadv(descriptor, views, offset)
            except OSError as error:
                # Some file systems take the flag and refuse the read, or refuse this memory.
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                with self._asking:
                    self._do_without(path, descriptor, os.strerror(error.errno))
                return os.preadv(descriptor, views, offset)
        except OSError as error:
            raise ModelFileError(f"Cannot read {path}: {error.strerror}.") from None

    def _ask(self, path: Path, descriptor: int) -> None:
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        except (OSError, AttributeError) as error:
            self._do_without(path, descriptor, getattr(error, "strerror", "not on this system"))

    def _do_without(self, path: Path, descriptor: int, why: str) -> None:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        if not self.refused:
            _log.warning(
                "Direct reads of %s are refused (%s), so experts come through the page cache, "
                "which is slower when RAM is short.",
                path,
                why,
            )
        self.refused = True

    def _bounce(self) -> Bytes:
        """This thread's own buffer, which starts on a page."""
        if not hasattr(self._local, "bounce"):
            self._local.bounce = np.frombuffer(mmap.mmap(-1, BOUNCE_BYTES), np.uint8)
        bounce: Bytes = self._local.bounce
        return bounce
