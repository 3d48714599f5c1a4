"""What the attention kernels share: which KV entries a token sees, and where they are."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from finback.ops.triton.kv_cache import PADDING_END

LOG2_E = tl.constexpr(math.log2(math.e))


class Sources(NamedTuple):
    """The KV cache of one layer, and the step's way into it."""

    places: Tensor  # as in `Step`
    page_table: Tensor
    fresh: Tensor  # the window KV, as in `Recent`
    ring: Tensor
    pool: Tensor | None  # the compressed KV, as in `PagedKV`, or None
    exponents: Tensor | None
    topk_indices: Tensor | None  # None if every visible entry counts


class Shape(NamedTuple):
    """The compile-time constants of one layer's attention."""

    heads: int
    head_dim: int
    window: int
    ring: int  # positions in a slot's ring
    causal: bool
    ratio: int  # 0 without compressed KV
    page_entries: int
    top_k: int  # 0 without `topk_indices`
    query_norm: bool  # whether each head of a query is RMS-normalised, as in V4
    fp4: bool  # whether the compressed KV is V4.1's


@triton.jit
def locate_token(sources, token):
    """Returns a token's *place*: its position, its slot, and its span's start and end.

    It reads past the L1 cache, so a kernel may call it before `await_inputs`.
    """
    place = ()
    for field in tl.static_range(4):
        place += (tl.load(sources.places + 4 * token + field, cache_modifier=".cg"),)
    return place[0], place[1].to(tl.int64), place[2], place[3]


@triton.jit
def newest_position(place, SHAPE: tl.constexpr):
    """Returns the last position in a token's window."""
    position, _, _, end = place
    return position if SHAPE.causal else end - 1


@triton.jit
def count_entries(place, SHAPE: tl.constexpr):
    """Returns how many entries of the window KV, and of the compressed KV, a token attends to."""
    position, _, start, end = place
    oldest = position + 1 - SHAPE.window if SHAPE.causal else start - SHAPE.window
    count = (position + 1) // SHAPE.ratio if SHAPE.ratio else 0 * position
    if SHAPE.ratio == 1:  # position 0 has an entry then, but padding must read none
        count = tl.where(end == PADDING_END, 0, count)
    if SHAPE.top_k:
        count = tl.minimum(count, SHAPE.top_k)
    return newest_position(place, SHAPE) + 1 - tl.maximum(oldest, 0), count


@triton.jit
def window_addresses(sources, token, place, age, length, SHAPE: tl.constexpr):
    """Returns pointers [n, 1] to a token's window KV, counted from its newest entry.

    Ages past `length` repeat the oldest entry, so that no unwritten one is read.
    """
    BYTES: tl.constexpr = 2 * SHAPE.head_dim
    position, slot, start, _ = place
    kv_position = newest_position(place, SHAPE) - tl.minimum(age, length - 1)[:, None]
    source = tl.where(
        kv_position >= start,
        sources.fresh.to(tl.int64) + (token + kv_position - position) * BYTES,
        sources.ring.to(tl.int64) + (slot * SHAPE.ring + kv_position % SHAPE.ring) * BYTES,
    )
    return tl.multiple_of(source.to(sources.fresh.dtype), (16, 16))


@triton.jit
def listed_entries(sources, token, nth, count, SHAPE: tl.constexpr):
    """Returns the numbers of the `nth` entries in a token's list of compressed KV entries.

    The list is its `topk_indices`, or else all visible entries. Past `count`, its last repeats.
    """
    nth = tl.maximum(tl.minimum(nth, count - 1), 0)
    if SHAPE.top_k:
        nth = tl.load(sources.topk_indices + token * SHAPE.top_k + nth, mask=count > 0, other=0)
    return nth
