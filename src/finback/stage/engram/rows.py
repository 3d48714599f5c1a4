"""Scattered rows of a table on the disk, behind a cache. Imports no torch."""

import threading
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from finback.weights.tensors import Bytes, TensorInfo, TensorReader

READERS = 16  # reads in flight; each waits for the disk without the GIL
TAG_BYTES = 4


class RowCache:
    """Reads rows of one table, and keeps the latest. Any thread may call it.

    Row numbers are hashes already, so a row's place in the cache is its number modulo the size.
    """

    def __init__(
        self, table: TensorInfo, budget: int, files: TensorReader, threads: Executor
    ) -> None:
        self.row_bytes = table.format.nbytes(table.shape[1:])
        self.hits = self.misses = 0
        self._table = table
        self._files = files
        self._threads = threads
        size = min(max(budget // (self.row_bytes + TAG_BYTES), 1), table.shape[0])
        self._numbers = np.full(size, -1, np.int32)
        self._rows = np.empty((size, self.row_bytes), np.uint8)
        self._lock = threading.Lock()

    def gather(self, numbers: NDArray[np.int32], out: Bytes) -> None:
        """Fill `out`, [n, row_bytes], with the rows that `numbers` name. Each is read only once."""
        distinct, uses = np.unique(numbers, return_inverse=True)
        places = distinct % len(self._numbers)
        with self._lock:
            rows = self._rows[places]
            missing = np.flatnonzero(self._numbers[places] != distinct)
        if len(missing):
            rows[missing] = self._read(distinct[missing])
        # Of the new rows that want one place, the first gets it.
        taken, first = np.unique(places[missing], return_index=True)
        with self._lock:
            self._numbers[taken], self._rows[taken] = distinct[missing[first]], rows[missing[first]]
            self.hits += len(numbers) - len(missing)
            self.misses += len(missing)
        np.take(rows, uses, axis=0, out=out, mode="clip")

    def _read(self, numbers: NDArray[np.int32]) -> Bytes:
        rows = np.empty((len(numbers), self.row_bytes), np.uint8)

        def read_share(first: int) -> None:
            for row, number in zip(rows[first::READERS], numbers[first::READERS], strict=True):
                self._files.read_into(row, self._table, int(number) * self.row_bytes)

        list(self._threads.map(read_share, range(min(READERS, len(numbers)))))
        return rows
