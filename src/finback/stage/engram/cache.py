"""A cache of the rows of a table on the disk. Imports no torch."""

import threading

import numpy as np
from numpy.typing import NDArray

from finback.stage.engram.reader import RowReader, row_bytes
from finback.weights.tensors import Bytes, TensorInfo

TAG_BYTES = 4


class RowCache:
    """Reads rows of one table, and keeps the latest. Any thread may call it.

    Row numbers are hashes already, so a row's place in the cache is its number modulo the size.
    """

    def __init__(self, table: TensorInfo, budget: int, reader: RowReader) -> None:
        self.row_bytes = row_bytes(table)
        self.table = table
        self._reader = reader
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
            rows[missing] = self._reader.read_rows(self.table, distinct[missing])
        # Of the new rows that want one place, the first gets it.
        taken, first = np.unique(places[missing], return_index=True)
        with self._lock:
            self._numbers[taken], self._rows[taken] = distinct[missing[first]], rows[missing[first]]
        np.take(rows, uses, axis=0, out=out, mode="clip")
