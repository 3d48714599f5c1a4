"""The storage types that finback computes with, under ggml's names and ids."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Format:
    """Values are stored in blocks that run along a tensor's last (input) dimension."""

    name: str
    type_id: int
    block_values: int
    block_bytes: int

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_values * self.block_bytes


F32 = Format("F32", 0, 1, 4)
F16 = Format("F16", 1, 1, 2)
I32 = Format("I32", 26, 1, 4)
Q8_0 = Format("Q8_0", 8, 32, 34)
IQ2_XXS = Format("IQ2_XXS", 16, 256, 66)
Q2_K = Format("Q2_K", 10, 256, 84)
Q4_K = Format("Q4_K", 12, 256, 144)

FORMATS = (F32, F16, I32, Q8_0, IQ2_XXS, Q2_K, Q4_K)


def iq2_xxs_grid() -> NDArray[np.uint8]:
    """IQ2_XXS's codebook, [256, 8]: the magnitudes (8, 25 or 43) that each code stands for."""
    from gguf import quants  # slow to import, and most commands never need it

    quants.IQ2_XXS.init_grid()
    return np.array(quants.IQ2_XXS.grid, dtype=np.uint8).reshape(256, 8)


def type_name(type_id: int) -> str:
    """What ggml calls any type, for messages about those that finback does not have."""
    from gguf import GGMLQuantizationType

    names = {kind.value: kind.name for kind in GGMLQuantizationType}
    return names.get(type_id, f"the unknown type {type_id}")
