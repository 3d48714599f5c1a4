"""Where a step's rows find their sequence's rings and pages, and the writing of rings."""

from collections.abc import Sequence

import triton
import triton.language as tl

from finback.ops.operands import Recent, Step
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs


@triton.jit
def locate(places, row):
    """A row's position and slot, and its span's start."""
    place = places + 4 * row
    return tl.load(place), tl.load(place + 1).to(tl.int64), tl.load(place + 2)


@triton.jit
def paged_place(pages, number, present, PAGE_ROWS: tl.constexpr):
    """A sequence's row numbers -> places in the pool, given its own page table."""
    page = tl.load(pages + number // PAGE_ROWS, mask=present, other=0)
    return page.to(tl.int64) * PAGE_ROWS + number % PAGE_ROWS


@triton.jit
def remember_kernel(fresh, strides, rings, places, SHAPES: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    position, slot, _ = locate(places, row)
    remaining = tl.load(places + 4 * row + 3) - position
    for i in tl.static_range(len(rings)):
        column = tl.arange(0, SHAPES[2 * i + 1])
        kept = remaining <= SHAPES[2 * i]
        values = tl.load(fresh[i] + row * strides[i] + column, mask=kept)
        place = slot * SHAPES[2 * i] + position % SHAPES[2 * i]
        tl.store(rings[i] + place * SHAPES[2 * i + 1] + column, values, mask=kept)


def store_window(launch: Launcher, recents: Sequence[Recent], step: Step) -> None:
    launch(
        remember_kernel,
        (len(step.places),),
        tuple(recent.fresh for recent in recents),
        tuple(recent.fresh.stride(0) for recent in recents),
        tuple(recent.ring for recent in recents),
        step.places,
        SHAPES=tuple(size for recent in recents for size in recent.ring.shape[1:]),
    )
