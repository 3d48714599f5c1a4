"""Reads of experts from their files into pinned memory, as a `Service` that a GPU asks.

A request lists experts, each with a host slot. Its reads are cut into installments of whole
blocks, as `O_DIRECT` needs. Each is an item, so that all threads keep the disk's queue full.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finback.ops import doorbell
from finback.ops.cpu.arguments import Count, Integers, Longs
from finback.ops.cpu.atomics import address_of, call, function_address, libc
from finback.ops.cpu.launcher import Launcher
from finback.ops.cpu.responders import Service
from finback.ops.cpu.values import Value, i64, u8
from finback.ops.cpu.writer import Writer
from finback.weights.direct import BLOCK
from finback.weights.tensors import Bytes

INSTALLMENT_BYTES = 96 * BLOCK

SlowRead = Callable[[Bytes, int], None]
"""Fills an array with a tensor's bytes from some start on. It must not raise."""

_FIELDS = 6  # of a matrix in a layer's table


class StoredMatrix(NamedTuple):
    """Where one of a layer's three matrices is read from, and to."""

    descriptor: int  # -1 if no file holds the tensor as it is
    offset: int  # of the tensor in that file
    slots: Tensor  # u8 [host slots, an expert's bytes]
    spares: Tensor  # the same, for experts that only pass through
    slow_read: SlowRead  # for an installment that one `pread` does not deliver


class ReadService(Service):
    """Answers requests whose pairs of expert and host slot are in `requests`, i32 [most, 2]."""

    def __init__(self, launcher: Launcher, bell: Tensor, requests: Tensor) -> None:
        super().__init__(bell)
        self._launcher = launcher
        self._requests = requests
        self._matrices: list[StoredMatrix] = []
        self._callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self._read_slowly)

    def add_layer(self, matrices: Sequence[StoredMatrix]) -> int:
        """Adds a layer's gate, up and down, and returns its number."""
        rows = []
        for matrix in matrices:
            places = matrix.slots.data_ptr(), matrix.spares.data_ptr()
            size, number = matrix.spares.shape[1], len(self._matrices)
            rows.append([matrix.descriptor, matrix.offset, size, *places, number])
            self._matrices.append(matrix)
        table = torch.tensor(rows, dtype=torch.int64, device="cpu")
        installments = max(
            math.ceil((each.spares.shape[1] + BLOCK) / INSTALLMENT_BYTES) for each in matrices
        )
        functions = libc("pread"), libc("memcpy"), function_address(self._callback)
        kernel = self._launcher.kernel
        return self.add(
            [
                kernel(count_installments).bind(self.bell, len(rows) * installments, self.items),
                kernel(read_installment).bind(
                    self._requests, table, len(rows), installments, *functions
                ),
            ]
        )

    def _read_slowly(self, matrix: int, address: int, start: int, size: int) -> None:
        out = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,))
        self._matrices[matrix].slow_read(out, start)


def count_installments(k: Writer, _: Value, bell: Longs, each: Count, items: Longs) -> None:
    items[1] = bell[doorbell.COUNT] * each


def read_installment(
    k: Writer,
    item: Value,
    requests: Integers,
    table: Longs,
    matrices: Count,
    installments: Count,
    pread: Count,
    memcpy: Count,
    read_slowly: Count,
) -> None:
    """Reads an installment of one expert's matrix: in place if its ends allow, else by a copy."""
    request = item // (matrices * installments)
    row = table + item // installments % matrices * _FIELDS
    expert, slot = (requests[2 * request + field].to(i64) for field in range(2))
    descriptor, offset, size, slots, spares, number = (row[field] for field in range(_FIELDS))
    first = offset + expert * size
    installment = (first & -BLOCK) + item % installments * INSTALLMENT_BYTES
    start = installment.at_least(first)
    stop = (installment + INSTALLMENT_BYTES).at_most(first + size)
    place = (slot >= 0).where(slots + slot * size, spares + (doorbell.FIRST_SPARE - slot) * size)
    with k.when(start < stop):
        out = place + (start - first)
        in_place = ((start | stop | out) & (BLOCK - 1)).equals(0)
        bounce = _whole_blocks(address_of(k.scratch(u8, INSTALLMENT_BYTES + BLOCK)))
        buffer, wanted = in_place.where(out, bounce), stop - installment
        came = call(k, pread, descriptor, buffer, _whole_blocks(wanted), installment) >= wanted
        with k.when(came & (in_place ^ 1)):
            call(k, memcpy, out, bounce + (start - installment), stop - start)
        with k.when(came ^ 1):
            call(k, read_slowly, number, out, start - offset, stop - start)


def _whole_blocks(size: Value) -> Value:
    return (size + (BLOCK - 1)) & -BLOCK
