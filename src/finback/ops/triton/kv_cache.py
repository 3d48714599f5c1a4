"""KV cache addressing for a step's tokens, and the kernel that writes the rings."""

from collections.abc import Sequence

import triton
import triton.language as tl

from finback.ops import operands
from finback.ops.operands import Recent, Step
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs

PADDING_END = tl.constexpr(operands.PADDING_END)


@triton.jit
def locate(places, token):
    """Returns a token's position, its sequence's slot and its span's start, from `Step.places`."""
    place = places + 4 * token
    return tl.load(place), tl.load(place + 1).to(tl.int64), tl.load(place + 2)


@triton.jit
def is_live(places, token):
    """Whether a token of the step is not padding."""
    return tl.load(places + 4 * token + 3) != PADDING_END


@triton.jit
def pool_index(pages, entry, present, PAGE_ENTRIES: tl.constexpr):
    """Maps a sequence's KV entry numbers to i64 indices in the pool, through its page table."""
    page = tl.load(pages + entry // PAGE_ENTRIES, mask=present, other=0)
    return page.to(tl.int64) * PAGE_ENTRIES + entry % PAGE_ENTRIES


@triton.jit
def store_window_kernel(fresh, strides, rings, places, SHAPES: tl.constexpr, PDL: tl.constexpr):
    """Copies one token's values into each ring, unless a later token of its span would land there.

    SHAPES holds each ring's size and then its width.
    """
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    position, slot, _ = locate(places, token)
    remaining = tl.load(places + 4 * token + 3) - position
    for i in tl.static_range(len(rings)):
        column = tl.arange(0, SHAPES[2 * i + 1])
        kept = remaining <= SHAPES[2 * i]
        values = tl.load(fresh[i] + token * strides[i] + column, mask=kept)
        place = slot * SHAPES[2 * i] + position % SHAPES[2 * i]
        tl.store(rings[i] + place * SHAPES[2 * i + 1] + column, values, mask=kept)


def store_window(launch: Launcher, recents: Sequence[Recent], step: Step) -> None:
    """Implements `Ops.store_window` for all of a layer's rings in one launch."""
    launch(
        store_window_kernel,
        (len(step.places),),
        tuple(recent.fresh for recent in recents),
        tuple(recent.fresh.stride(0) for recent in recents),
        tuple(recent.ring for recent in recents),
        step.places,
        SHAPES=tuple(size for recent in recents for size in recent.ring.shape[1:]),
    )
