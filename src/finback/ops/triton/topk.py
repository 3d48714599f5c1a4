"""Selects each token's top-k entries from their ordinals (see `vectors.ordered`)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.ops.triton import vectors
from finback.ops.triton.candidates import count_ordinals
from finback.ops.triton.kv_cache import locate
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.topk_hopper import radix_topk_kernel

FOLD = 8  # a block of `topk_kernel` holds this many times top-k ordinals
MAX_BLOCK = 8192  # a larger one holds half as many, or its registers would spill


@triton.jit
def _load_ordinals(ordinals, first, count, BLOCK: tl.constexpr):
    """Loads BLOCK ordinals from `first` on, with 0 for those past `count`.

    It reads whole vectors of 16, which the scratch has room for.
    """
    place = first + tl.arange(0, BLOCK)
    return tl.where(
        place < count, tl.load(ordinals + place, mask=place < tl.cdiv(count, 16) * 16), 0
    )


@triton.jit
def _topk_threshold(ordinals, TOP_K: tl.constexpr):
    """Bisects for the top-k threshold, and returns it with how many ties at it may be kept."""
    low, high, better = tl.full((), 1, tl.uint32), tl.max(ordinals) + 1, 0
    probe = vectors.first_probe(low, high)
    while high - low > 1:
        count = tl.sum((ordinals >= probe).to(tl.int32))
        low = tl.where(count >= TOP_K, probe, low)
        high = tl.where(count > TOP_K, high, probe + (count == TOP_K).to(tl.uint32))
        better = tl.where(count < TOP_K, count, better)
        probe = low + (high - low) // 2
    return low, TOP_K - better


@triton.jit(do_not_specialize_on_alignment=["topk_indices"])
def topk_kernel(
    ordinals,
    shortlist,
    places,
    topk_indices,
    ordinal_stride,
    shortlist_stride,
    RATIO: tl.constexpr,
    OF_BLOCKS: tl.constexpr,
    AMONG: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Selects one token's top-k entries, in rounds that each shorten its shortlist in place.

    A round folds the list into one block of elementwise maxima, and finds that block's top-k
    threshold in registers. At least TOP_K entries reach it, and few more. A list that fits one
    block gets its exact threshold, and is the last.
    """
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    position, _, _ = locate(places, token)
    count = count_ordinals(position, RATIO, OF_BLOCKS, AMONG)
    ordinals, shortlist = ordinals + token * ordinal_stride, shortlist + token * shortlist_stride
    topk_indices += token * TOP_K
    done, shortened = count <= TOP_K, count < 0
    if done:
        entry = tl.arange(0, triton.next_power_of_2(TOP_K))
        tl.store(topk_indices + entry, entry, mask=entry < count)
    while not done:
        maxima = _load_ordinals(ordinals, 0, count, BLOCK)
        for first in tl.range(BLOCK, count, BLOCK, loop_unroll_factor=4):
            maxima = tl.maximum(maxima, _load_ordinals(ordinals, first, count, BLOCK))
        threshold, ties_wanted = _topk_threshold(maxima, TOP_K)
        done = count <= BLOCK
        ties_wanted = tl.where(done, ties_wanted, TOP_K)
        better_before, ties_before = 0, 0
        for first in range(0, count, BLOCK):
            entry = first + tl.arange(0, BLOCK)
            block = tl.load(ordinals + entry, mask=entry < count, other=0)
            if shortened:
                entry = tl.load(shortlist + entry, mask=entry < count)
            marks = (block > threshold).to(tl.int32) + ((block == threshold).to(tl.int32) << 16)
            running, totals = tl.cumsum(marks, 0), tl.sum(marks)
            better, ties = better_before + (running & 0xFFFF), ties_before + (running >> 16)
            wins = (block > threshold) | ((block == threshold) & (ties <= ties_wanted))
            place = better + tl.minimum(ties, ties_wanted) - 1
            tl.debug_barrier()
            if done:
                tl.store(topk_indices + place, entry, mask=wins)
            else:
                tl.store(shortlist + place, entry, mask=wins)
                tl.store(ordinals + place, block, mask=wins)
            better_before += totals & 0xFFFF
            ties_before += totals >> 16
        count, shortened = better_before + tl.minimum(ties_before, ties_wanted), count > 0
        tl.debug_barrier()


def select_topk(
    launch: Launcher,
    ordinals: Tensor,
    places: Tensor,
    ratio: int,
    topk_indices: Tensor,
    *,
    of_blocks: bool = False,
    among: int = 0,
) -> None:
    """Writes the indices of each token's highest ordinals, ascending, into i32 [T, top_k].

    `ordinals` is u32 [T, a multiple of 128], and is overwritten. Past a token's entries it must
    hold zeros, up to a multiple of 16. Ties go to the lower index. See `count_ordinals` for the
    options.
    """
    tokens, width = ordinals.shape
    top_k = topk_indices.shape[1]
    counts = {"RATIO": ratio, "OF_BLOCKS": of_blocks, "AMONG": among, "TOP_K": top_k}
    if launch.target.hopper_kernels:
        options = {**counts, "num_warps": 16, **launch.registers(64)}
        launch(radix_topk_kernel, (tokens,), ordinals, places, topk_indices, width, **options)
        return
    padded_top_k = triton.next_power_of_2(top_k)
    fold = FOLD if FOLD * padded_top_k <= MAX_BLOCK else FOLD // 2
    shortlist_room = triton.cdiv(width // fold + 2 * padded_top_k, 128) * 128
    launch(
        topk_kernel,
        (tokens,),
        ordinals,
        launch.empty(tokens, shortlist_room, dtype=torch.int32),
        places,
        topk_indices,
        width,
        shortlist_room,
        **counts,
        BLOCK=fold * padded_top_k,
        num_warps=8 if top_k <= 512 else 16,
    )
