"""V4.1's top-k in two levels: one indexer picks blocks of entries, and later ones choose in them.

Both levels select as `topk.py` does. The first selects from each block's best ordinal. The second
scores only a token's *candidates*, as if they were all of its keys, and then renumbers its choice.
The candidates ascend and end with the newest block, so only their last can be partly visible.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.config import Sharing
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs

BLOCK_ENTRIES = tl.constexpr(Sharing.block_entries)
BLOCKS = tl.constexpr(128)  # that a program scores at a time
BEST_ORDINAL = tl.constexpr(0xFFFFFFFE)  # that `vectors.ordered` can give


@triton.jit
def count_ordinals(position, RATIO: tl.constexpr, OF_BLOCKS: tl.constexpr, AMONG: tl.constexpr):
    """Returns how many ordinals the token at a position selects from.

    They are those of its visible entries, OF_BLOCKS of them, or of those AMONG so many blocks.
    """
    count = (position + 1) // RATIO
    if OF_BLOCKS:
        count = (count + BLOCK_ENTRIES - 1) // BLOCK_ENTRIES
    elif AMONG:
        in_newest = (count + BLOCK_ENTRIES - 1) % BLOCK_ENTRIES + 1
        count = tl.minimum(count, (AMONG - 1) * BLOCK_ENTRIES + in_newest)
    return count


@triton.jit
def locate_blocks(pages, listed, PAGE_ENTRIES: tl.constexpr):
    """Maps pointers into a list of candidates to those blocks' numbers in the pool."""
    PAGE_BLOCKS: tl.constexpr = PAGE_ENTRIES // BLOCK_ENTRIES
    block = tl.load(listed)
    return tl.load(pages + block // PAGE_BLOCKS) * PAGE_BLOCKS + block % PAGE_BLOCKS


@triton.jit
def score_blocks_kernel(
    ordinals,
    places,
    best,
    ordinal_stride,
    best_stride,
    RATIO: tl.constexpr,
    WANTED: tl.constexpr,
    PDL: tl.constexpr,
):
    """Gives each of a token's blocks its entries' best ordinal, and the newest the best of all.

    The programs along the grid's second axis divide the blocks. A token that sees no more than
    WANTED of them is skipped.
    """
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    count = count_ordinals(tl.load(places + 4 * token), RATIO, True, 0)
    if count > WANTED:
        for first in range(tl.program_id(1) * BLOCKS, count, tl.num_programs(1) * BLOCKS):
            block = first + tl.arange(0, BLOCKS)
            entry = block[:, None] * BLOCK_ENTRIES + tl.arange(0, BLOCK_ENTRIES)
            own = tl.load(ordinals + token * ordinal_stride + entry, block[:, None] < count, 0)
            highest = tl.where(block == count - 1, BEST_ORDINAL, tl.max(own, 1))
            tl.store(best + token * best_stride + block, highest)


@triton.jit
def number_entries_kernel(
    chosen,
    candidates,
    places,
    RATIO: tl.constexpr,
    AMONG: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Turns the places that a token chose among its candidates' entries into their numbers."""
    await_inputs(PDL)
    token, index = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    count = count_ordinals(tl.load(places + 4 * token), RATIO, False, AMONG)
    listed = index < tl.minimum(count, TOP_K)
    place = tl.load(chosen + token * TOP_K + index, listed, 0)
    block = tl.load(candidates + token * AMONG + place // BLOCK_ENTRIES, listed, 0)
    tl.debug_barrier()
    tl.store(chosen + token * TOP_K + index, block * BLOCK_ENTRIES + place % BLOCK_ENTRIES, listed)


def score_blocks(
    launch: Launcher, ordinals: Tensor, places: Tensor, ratio: int, wanted: int
) -> Tensor:
    """Maps the ordinals of entries to those of their blocks, both as `select_topk` takes them."""
    tokens, width = ordinals.shape
    parts = triton.cdiv(width, BLOCKS.value * BLOCK_ENTRIES.value)
    best = launch.empty(tokens, parts * BLOCKS.value, dtype=torch.uint32)
    grid = (tokens, min(parts, triton.cdiv(256, tokens)))
    operands = (ordinals, places, best, width, best.shape[1])
    launch(score_blocks_kernel, grid, *operands, RATIO=ratio, WANTED=wanted)
    return best


def number_entries(
    launch: Launcher, chosen: Tensor, candidates: Tensor, places: Tensor, ratio: int
) -> None:
    """Renumbers i32 [T, top_k] in place, from among the `candidates` to among all entries."""
    tokens, top_k = chosen.shape
    launch(
        number_entries_kernel,
        (tokens,),
        chosen,
        candidates,
        places,
        RATIO=ratio,
        AMONG=candidates.shape[1],
        TOP_K=top_k,
        BLOCK=triton.next_power_of_2(top_k),
    )
