"""The indexer: scores every visible key, and keeps the best. No score for a head is ever stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.config import Config
from finback.ops.operands import PagedRows, Step
from finback.ops.triton import vectors
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.rounding import FP4_BLOCK, load_keys, round_key
from finback.ops.triton.state import locate, paged_place

SCORES_AT_ONCE = 2**26  # a long context is scored in slabs of rows, in this much scratch


@triton.jit(do_not_specialize=["first_row", "table_stride"])
def score_kernel(
    queries,
    weights,
    turns,
    signs,
    pool,
    exponents,
    places,
    page_table,
    scores,
    first_row,
    table_stride,
    weight_stride,
    score_stride,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    RATIO: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TOP_K: tl.constexpr,
    KEYS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    slab_row = tl.program_id(0).to(tl.int64)
    row = first_row + slab_row
    position, slot, _ = locate(places, row)
    visible, own_first = (position + 1) // RATIO, tl.program_id(1) * KEYS
    if (visible <= TOP_K) | (own_first >= visible):
        return
    head = tl.arange(0, HEAD_BLOCK)
    place = queries + (row * HEADS + head[:, None]) * WIDTH + tl.arange(0, WIDTH)
    query = tl.load(place, mask=head[:, None] < HEADS, other=0.0).to(tl.float32)
    query = vectors.hadamard(vectors.rotate(query, turns, row, 1, ROPE), signs)
    query, _, _ = round_key(query)
    query = query.to(tl.float16).T
    weight = tl.load(weights + row * weight_stride + head, mask=head < HEADS, other=0.0)
    weight *= (WIDTH * HEADS) ** -0.5
    for first in range(own_first, visible, tl.num_programs(1) * KEYS):
        each = first + tl.arange(0, KEYS * WIDTH // FP4_BLOCK) // (WIDTH // FP4_BLOCK)
        stored = paged_place(page_table + slot * table_stride, each, each < visible, PAGE_ROWS)
        keys = load_keys(pool, exponents, stored, each < visible, WIDTH, PTX)
        score = tl.sum(tl.maximum(tl.dot(keys, query), 0.0) * weight[None, :], 1)
        number = first + tl.arange(0, KEYS)
        tl.store(scores + slab_row * score_stride + number, score, mask=number < visible)


@triton.jit
def _ranks(scores, first, visible, BLOCK: tl.constexpr):
    number = first + tl.arange(0, BLOCK)
    present = number < visible
    return tl.where(present, vectors.ordered(tl.load(scores + number, mask=present, other=0.0)), 0)


@triton.jit
def _count_from(least, leading, scores, visible, BLOCK: tl.constexpr):
    """How many ranks are `least` or more. The leading block stays in registers."""
    counts = (leading >= least).to(tl.int32)
    for first in range(BLOCK, visible, BLOCK):
        counts += (_ranks(scores, first, visible, BLOCK) >= least).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["first_row"])
def choose_kernel(
    scores,
    places,
    chosen,
    first_row,
    score_stride,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Finds the lowest score to keep bit by bit, then lists the rows that reach it."""
    await_inputs(PDL)
    slab_row = tl.program_id(0).to(tl.int64)
    position, _, _ = locate(places, first_row + slab_row)
    visible = (position + 1) // RATIO
    scores += slab_row * score_stride
    chosen += (first_row + slab_row) * TOP_K
    if visible <= TOP_K:
        for first in range(0, visible, BLOCK):
            number = first + tl.arange(0, BLOCK)
            tl.store(chosen + number, number, mask=number < visible)
        return
    leading = _ranks(scores, 0, visible, BLOCK)
    least, bit, kept = tl.full((), 0, tl.uint32), tl.full((), 1 << 31, tl.uint32), visible
    while (bit != 0) & (kept > TOP_K):
        count = _count_from(least | bit, leading, scores, visible, BLOCK)
        least = tl.where(count >= TOP_K, least | bit, least)
        kept = tl.where(count >= TOP_K, count, kept)
        bit >>= 1
    # Any surplus ties at `least`, and the earliest of those win.
    ties_wanted = kept
    if kept > TOP_K:
        ties_wanted = TOP_K - _count_from(least + 1, leading, scores, visible, BLOCK)
    better_before, ties_before = 0, 0
    for first in range(0, visible, BLOCK):
        ranks = _ranks(scores, first, visible, BLOCK)
        marks = (ranks > least).to(tl.int32) + ((ranks == least).to(tl.int32) << 16)
        running, totals = tl.cumsum(marks, 0), tl.sum(marks)
        better, ties = better_before + (running & 0xFFFF), ties_before + (running >> 16)
        wins = (ranks > least) | ((ranks == least) & (ties <= ties_wanted))
        place = chosen + better + tl.minimum(ties, ties_wanted) - 1
        tl.store(place, first + tl.arange(0, BLOCK), mask=wins)
        better_before += totals & 0xFFFF
        ties_before += totals >> 16


def choose_rows(
    launch: Launcher,
    config: Config,
    queries: Tensor,
    weights: Tensor,
    turns: Tensor,
    signs: Tensor,
    keys: PagedRows,
    step: Step,
) -> Tensor:
    """`signs` is the Hadamard matrix with its columns in `key_order`."""
    tokens, block = len(queries), 128
    width = (step.reach // keys.ratio // block + 1) * block
    slab = min(tokens, max(1, SCORES_AT_ONCE // width))
    scores = launch.empty(slab, width)
    chosen = launch.empty(tokens, config.index_top_k, dtype=torch.int32)
    for first_row in range(0, tokens, slab):
        rows = min(slab, tokens - first_row)
        launch(
            score_kernel,
            (rows, min(width // block, triton.cdiv(256, rows))),
            queries,
            weights,
            turns,
            signs,
            keys.values,
            keys.exponents,
            step.places,
            step.page_table,
            scores,
            first_row,
            step.page_table.stride(0),
            weights.stride(0),
            width,
            HEADS=config.index_heads,
            HEAD_BLOCK=max(16, triton.next_power_of_2(config.index_heads)),
            WIDTH=config.index_dim,
            ROPE=config.rope_dim,
            RATIO=keys.ratio,
            PAGE_ROWS=keys.values.shape[1],
            TOP_K=config.index_top_k,
            KEYS=block,
            PTX=launch.target.ptx,
            num_stages=1,
        )
        launch(
            choose_kernel,
            (rows,),
            scores,
            step.places,
            chosen,
            first_row,
            width,
            RATIO=keys.ratio,
            TOP_K=config.index_top_k,
            BLOCK=4096,
            num_warps=8,
        )
    return chosen
