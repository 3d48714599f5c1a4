"""The storage types that finback computes with, under ggml's names and ids."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Format:
    """A storage type, quantised or plain, such as Q8_0 or F16.

    Values are stored in blocks that run along a tensor's last (input) dimension.
    """

    name: str
    type_id: int | None  # none for a format that no GGUF holds
    block_values: int
    block_bytes: int

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_values * self.block_bytes


F32 = Format("F32", 0, 1, 4)
F16 = Format("F16", 1, 1, 2)
BF16 = Format("BF16", 30, 1, 2)
I32 = Format("I32", 26, 1, 4)
Q8_0 = Format("Q8_0", 8, 32, 34)
MXFP4 = Format("MXFP4", 39, 32, 17)
Q2_K = Format("Q2_K", 10, 256, 84)
Q3_K = Format("Q3_K", 11, 256, 110)
Q4_K = Format("Q4_K", 12, 256, 144)
Q5_K = Format("Q5_K", 13, 256, 176)
Q6_K = Format("Q6_K", 14, 256, 210)
IQ1_S = Format("IQ1_S", 19, 256, 50)
IQ1_M = Format("IQ1_M", 29, 256, 56)
IQ2_XXS = Format("IQ2_XXS", 16, 256, 66)
IQ2_XS = Format("IQ2_XS", 17, 256, 74)
IQ2_S = Format("IQ2_S", 22, 256, 82)
IQ3_XXS = Format("IQ3_XXS", 18, 256, 98)
IQ3_S = Format("IQ3_S", 21, 256, 110)
IQ4_NL = Format("IQ4_NL", 20, 32, 18)
FP8 = Format("FP8", None, 128, 132)  # our own: an f32 scale, then 128 e4m3fn codes
FP8_32 = Format("FP8_32", None, 128, 132)  # likewise, with four e8m0 scales, each for 32 codes
MXFP8 = Format("MXFP8", 43, 32, 33)  # unsloth's, for Engram: an e8m0 scale, then 32 e4m3fn codes
FP8_ROW = Format("FP8_ROW", None, 256, 264)  # an Engram row: e4m3fn codes, then an e8m0 for each 32

K_FORMATS = (Q2_K, Q3_K, Q4_K, Q5_K, Q6_K)
GRID_FORMATS = (IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S)
GGML_FORMATS = (F32, F16, BF16, I32, Q8_0, MXFP4, *K_FORMATS, *GRID_FORMATS, IQ1_S, IQ1_M, IQ4_NL)
FORMATS = (*GGML_FORMATS, FP8, FP8_32)
FLOAT_FORMATS = (F32, F16, BF16, FP8, FP8_32)  # the others' weights are integers with scales

TILE_COLUMNS = 128  # the GPU's kernels multiply so many of a matrix's inputs at a time

IQ4_NL_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def grid(format: Format) -> NDArray[np.uint8]:
    """Return the codebook of one of `GRID_FORMATS`: each code's magnitudes, as [codes, 8 or 4]."""
    return _points(format).view(np.uint8)


def ternary_grid() -> NDArray[np.int8]:
    """Return the codebook of IQ1_S and IQ1_M: -1, 0 or 1, as [2048, 8]."""
    return _points(IQ1_S)


def _points(format: Format) -> NDArray[np.int8]:
    from gguf import quants  # slow to import, and most commands never need it

    quantiser = getattr(quants, format.name)
    quantiser.init_grid()
    return np.array(quantiser.grid, dtype=np.int8).reshape(quantiser.grid_shape)


def type_name(type_id: int) -> str:
    """Return ggml's name for a type id, for messages about types that finback does not have."""
    from gguf import GGMLQuantizationType

    names = {kind.value: kind.name for kind in GGMLQuantizationType}
    return names.get(type_id, f"the unknown type {type_id}")
