"""Gathers rows of a table in pinned host memory, such as an embedding that is not on the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs

BLOCK = 2048  # of a row's 16-bit words for a program


@triton.jit(do_not_specialize_on_alignment=["indices"])
def gather_rows_kernel(
    table, indices, out, WORDS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    await_inputs(PDL)
    row, word = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = table + tl.load(indices + row).to(tl.int64) * WORDS
    tl.store(out + row * WORDS + word, tl.load(source + word, mask=word < WORDS), mask=word < WORDS)


def gather_rows(launch: Launcher, table: Tensor, indices: Tensor) -> Tensor:
    """Returns the rows of u8 [n, an even number of bytes] that i32 [T] names, on the device."""
    words = table.view(torch.int16)
    count, width = len(indices), words.shape[1]
    out = launch.empty(count, width, dtype=torch.int16)
    grid = (count, triton.cdiv(width, BLOCK))
    launch(gather_rows_kernel, grid, words, indices.contiguous(), out, WORDS=width, BLOCK=BLOCK)
    return out.view(torch.uint8)
