"""Adds up partial outputs in a fixed order, for a tensor split."""

import triton
import triton.language as tl
from torch import Tensor

from finback.ops.operands import Held
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs

BLOCK = 1024


@triton.jit(do_not_specialize=["first", "stop"])
def sum_parts_kernel(
    parts,
    chosen,
    first,
    stop,
    out,
    width,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Sums a block of one token's parts, or with `chosen` those of experts `first` to `stop`."""
    block, blocks = tl.program_id(0), tl.cdiv(width, BLOCK)
    token, column = (block // blocks).to(tl.int64), block % blocks * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    place, total = parts + token * PARTS * width + column, tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        present = column < width
        if chosen is not None:
            expert = tl.load(chosen + token * PARTS + part)
            present &= (expert >= first) & (expert < stop)
        total += tl.load(place, mask=present, other=0.0).to(tl.float32)
        place += width
    tl.store(out + token * width + column, total, mask=column < width)


def sum_parts(launch: Launcher, parts: Tensor, held: Held | None) -> Tensor:
    """Implements `Ops.sum_parts`: [T, parts, D] of any float type -> f32 [T, 1, D]."""
    tokens, count, width = parts.shape
    out = launch.empty(tokens, 1, width)
    only = (held.chosen, held.experts.start, held.experts.stop) if held else (None, 0, 0)
    launch(
        sum_parts_kernel,
        (tokens * triton.cdiv(width, BLOCK),),
        parts,
        *only,
        out,
        width,
        PARTS=count,
        BLOCK=BLOCK,
    )
    return out
