"""What the indexer's kernels take, on any GPU."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

INDEX_DIM = tl.constexpr(128)
HALF = tl.constexpr(64)  # RoPE rotates a head's second half


class IndexerInputs(NamedTuple):
    """The first arguments of the kernels that score keys."""

    queries: Tensor  # f16 [T, heads * INDEX_DIM]
    weights: Tensor  # f32 [T, heads]
    cos_sin: Tensor
    signs: Tensor | None  # the Hadamard matrix, if the model has that transform
    candidates: Tensor | None = None  # i32 [T, blocks]: the only blocks to score

    @property
    def among(self) -> int:
        return 0 if self.candidates is None else self.candidates.shape[1]
