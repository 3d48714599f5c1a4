"""Reads scattered rows of tables from the disk, many at a time. Imports no torch."""

import errno
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from queue import SimpleQueue

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from finback.stage.engram.aio import DEPTH, ReadQueue
from finback.weights.direct import BLOCK, DirectReader
from finback.weights.tensors import Bytes, Extent, TensorInfo

THREADS = 4  # for a prompt's rows, each with a queue
QUEUES = THREADS + 2  # so that a decode need not wait for a prompt's
OWN_ROWS = 8 * DEPTH  # as many as any decode step has, which their caller reads itself
SECTOR = 512  # most disks allow direct reads of so few bytes

_log = logging.getLogger(__name__)


class RowReader(DirectReader):
    """A `DirectReader` for the rows of some tables. Any number of threads may read at once."""

    def __init__(self, tables: Sequence[TensorInfo]) -> None:
        super().__init__()
        # The files stay open, so that a model keeps its tables if its file is replaced.
        self.hold(tables)
        for table in tables:
            self.read(table, 0, row_bytes(table))  # which settles whether its reads are direct
        self._alignment = SECTOR
        self._threads = ThreadPoolExecutor(THREADS, "finback-engram")
        self._queues: list[ReadQueue] = []
        self._idle: SimpleQueue[ReadQueue] = SimpleQueue()
        widest = max(map(row_bytes, tables))
        try:
            while len(self._queues) < QUEUES:
                self._queues.append(ReadQueue(widest + -widest % BLOCK + BLOCK))
                self._idle.put(self._queues[-1])
        except OSError as error:
            if not self._queues:
                _log.warning(
                    "Asynchronous reads are refused (%s), so Engram's rows are read one by one, "
                    "which makes prompts much slower.",
                    error.strerror,
                )

    def read_rows(self, table: TensorInfo, numbers: NDArray[np.int32]) -> Bytes:
        """Return the rows that `numbers` name, as [n, the bytes of a row]."""
        [source], size = table.sources, row_bytes(table)
        if isinstance(source, Extent):
            return self._gather(source.part(0, size), numbers)
        # A table's conversion treats all rows alike, so it can be given any of them.
        out = np.empty((len(numbers), size), np.uint8)
        firsts = source.inputs(range(size // source.unit_bytes))
        inputs = [self._gather(first, numbers).ravel() for first in firsts]
        units = out.reshape(-1, source.unit_bytes)
        source.convert(range(len(units)), inputs, units)
        return out

    def close(self) -> None:
        self._threads.shutdown()
        # Each takes the kernel tens of milliseconds.
        with ThreadPoolExecutor(QUEUES, "finback-engram") as threads:
            list(threads.map(ReadQueue.close, self._queues))
        self._queues = []
        super().close()

    def _gather(self, first: Extent, numbers: NDArray[np.int32]) -> Bytes:
        """Read some of the equal runs that follow one another from `first` on."""
        out = np.empty((len(numbers), first.size), np.uint8)
        offsets = first.offset + numbers.astype(np.int64) * first.size
        if len(numbers) <= OWN_ROWS and self._queues:
            for at in range(0, len(numbers), DEPTH):
                self._read_batch(first, offsets[at:][:DEPTH], out[at:][:DEPTH])
            return out
        size = DEPTH if self._queues else -(-len(numbers) // THREADS)
        batches = [
            self._threads.submit(self._read_batch, first, offsets[at:][:size], out[at:][:size])
            for at in range(0, len(numbers), size)
        ]
        wait(batches)
        for batch in batches:
            batch.result()
        return out

    def _read_batch(self, first: Extent, offsets: NDArray[np.int64], out: Bytes) -> None:
        lacking = np.ones(len(offsets), bool)
        if self._queues:
            alignment = self._alignment
            skipped = offsets % alignment
            wanted, queue = skipped + first.size, self._idle.get()
            try:
                sizes = wanted + -wanted % alignment
                results = queue.read(self.descriptor(first.path), offsets - skipped, sizes)
                runs = sliding_window_view(queue.buffers, first.size, axis=1)
                out[:] = runs[np.arange(len(offsets)), skipped]
            finally:
                self._idle.put(queue)
            if (results == -errno.EINVAL).any():
                self._alignment = BLOCK
            lacking = results < wanted
        for index in np.flatnonzero(lacking):  # a plain read mends it, or names the fault
            self._fill(out[index], first._replace(offset=int(offsets[index])))


def row_bytes(table: TensorInfo) -> int:
    return table.format.nbytes(table.shape[1:])
