"""Finding damage in a model's values, which its header cannot show. Needs no torch.

Any bits are valid codes in a quantised block, so only the floats in it can be seen to be wrong.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from finback.core.errors import ModelFileError
from finback.core.progress import Progress, no_progress
from finback.core.units import MIB
from finback.weights import formats
from finback.weights.formats import Format
from finback.weights.schema import ENGRAM_TABLE
from finback.weights.tensors import Bytes, TensorInfo, TensorReader

SLAB_BYTES = 4 * MIB  # read at a time

# These tensors only select experts or KV entries, so a NaN in one need not reach the logits.
_SELECTORS = re.compile(r"\.(indexer|ffn_gate_inp|ffn_gate_tid2eid)")


@dataclass(frozen=True)
class _Floats:
    """A run of floats in each block. One is NaN or infinite if it has all the bits of `mask`."""

    dtype: str
    mask: int
    offset: int = 0
    count: int = 1

    def broken(self, blocks: Bytes) -> NDArray[np.bool_]:
        size = np.dtype(self.dtype).itemsize
        shape, strides = (len(blocks), self.count), (blocks.strides[0], size)
        bits = np.ndarray(shape, self.dtype, blocks, self.offset, strides)
        return np.asarray(bits & self.mask == self.mask)


def _halves(offset: int, count: int = 1) -> _Floats:
    return _Floats("<u2", 0x7C00, offset, count)


_SINGLE = _Floats("<u4", 0x7F800000)
_FLOATS: Mapping[Format, tuple[_Floats, ...]] = {
    formats.F32: (_SINGLE,),
    formats.F16: (_halves(0),),
    formats.BF16: (_Floats("<u2", 0x7F80),),
    formats.FP8: (_SINGLE, _Floats("u1", 0x7F, offset=4, count=128)),
    formats.FP8_32: (_Floats("u1", 0xFF, count=4), _Floats("u1", 0x7F, offset=4, count=128)),
    formats.FP8_ROW: (_Floats("u1", 0xFF, offset=256, count=8), _Floats("u1", 0x7F, count=256)),
    formats.MXFP4: (_Floats("u1", 0xFF),),
    formats.Q8_0: (_halves(0),),
    formats.Q2_K: (_halves(80, count=2),),
    formats.Q3_K: (_halves(108),),
    formats.Q4_K: (_halves(0, count=2),),
    formats.Q5_K: (_halves(0, count=2),),
    formats.Q6_K: (_halves(208),),
    formats.IQ1_M: (_Floats("<u4", 0x7000C000, offset=52),),  # its f16 lies in four nibbles
    **dict.fromkeys((*formats.GRID_FORMATS, formats.IQ1_S, formats.IQ4_NL), (_halves(0),)),
}


@dataclass(frozen=True)
class Fault:
    """The first damage that was found in one tensor."""

    tensor: TensorInfo
    cause: str

    def __str__(self) -> str:
        return f"{self.tensor.path}: tensor {self.tensor.name} {self.cause}"


def find_faults(
    tensors: Sequence[TensorInfo], experts: int, progress: Progress = no_progress
) -> Iterator[Fault]:
    """Read every byte of `tensors`, and yield one fault for each damaged tensor.

    A hash table may name the experts that its layer's router has rows for. `experts` is the bound
    for a table whose router is not among `tensors`.
    """
    rows = {tensor.name: tensor.shape[0] for tensor in tensors}
    done, total = 0, sum(tensor.nbytes for tensor in tensors)
    with TensorReader() as reader:
        for tensor in tensors:
            bound = rows.get(f"{tensor.name.rpartition('ffn_')[0]}ffn_gate_inp.weight", experts)
            for start, size in _slabs(tensor):
                if cause := _examine(tensor, start, reader.read(tensor, start, size), bound):
                    yield Fault(tensor, cause)
                    break
                progress("Checking weights", done + start + size, total)
            done += tensor.nbytes


def refuse_hidden_faults(tensors: Sequence[TensorInfo], experts: int) -> None:
    """Check, at a load, the few tensors whose damage would give wrong text and no error."""
    # A vector's NaN stays in one channel, where a rounding may lose it. Norms spread a matrix's.
    few = [each for each in tensors if len(each.shape) == 1 or _SELECTORS.search(each.name)]
    for fault in find_faults(few, experts):
        raise ModelFileError(f"Cannot load {fault}.")


def _slabs(tensor: TensorInfo) -> Iterator[tuple[int, int]]:
    """Yield the (start, size) ranges to read a tensor in: whole rows, of one expert at a time."""
    row, matrix = tensor.format.nbytes(tensor.shape[-1:]), tensor.format.nbytes(tensor.shape[-2:])
    step = row * math.ceil(matrix // row / math.ceil(matrix / SLAB_BYTES))
    for first in range(0, tensor.nbytes, matrix):
        for start in range(0, matrix, step):
            yield first + start, min(step, matrix - start)


def _examine(tensor: TensorInfo, start: int, data: Bytes, experts: int) -> str | None:
    format = tensor.format
    if format == formats.I32:  # a hash layer's table
        ids = data.view("<i4")
        out_of_range = np.flatnonzero((ids < 0) | (ids >= experts))
        if out_of_range.size:
            index = out_of_range[0]
            token = (start // ids.itemsize + index) // tensor.shape[-1]
            return f"sends token {token} to expert {ids[index]}, outside 0 to {experts - 1}"
        return None
    blocks = data.reshape(-1, format.block_bytes)
    for floats in _FLOATS[format]:
        if (broken := floats.broken(blocks)).any():
            where = _place(tensor, start + int(broken.argmax()) // floats.count * blocks.shape[1])
            kind = "scale" if format.block_values > floats.count else "value"
            return f"has a NaN or infinite {format.name} {kind} {where}"
    if (len(tensor.shape) == 3 or tensor.name.endswith(ENGRAM_TABLE)) and not data.max():
        return f"is all zeros {_place(tensor, start)} and on, as in an unfinished download"
    return None


def _place(tensor: TensorInfo, offset: int) -> str:
    row = offset // tensor.format.nbytes(tensor.shape[-1:])
    if len(tensor.shape) == 3:
        return "in expert {}, row {}".format(*divmod(row, tensor.shape[1]))
    return (
        f"in row {row}" if len(tensor.shape) == 2 else f"at {offset // tensor.format.block_bytes}"
    )
