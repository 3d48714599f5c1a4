"""The indexer: scores every visible key, and keeps the best. No score for a head is ever stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.config import Config
from finback.ops.operands import PagedKV, Step
from finback.ops.triton import vectors
from finback.ops.triton.footprint import INDEX_SCORE_BYTES
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.rounding import FP4_BLOCK, load_keys, round_key
from finback.ops.triton.state import locate, paged_place

SCORES_AT_ONCE = 3 * INDEX_SCORE_BYTES // 16  # f32, with a quarter to spare
FOLD = tl.constexpr(8)  # a block of `choose_kernel` holds this many times the rows to choose


@triton.jit(do_not_specialize=["first_row", "table_stride"])
def score_kernel(
    queries,
    weights,
    cos_sin,
    signs,
    pool,
    exponents,
    places,
    page_table,
    ranks,
    first_row,
    table_stride,
    weight_stride,
    rank_stride,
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
    signs = vectors.load_signs(signs, WIDTH)
    await_inputs(PDL)
    slab_row, head = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_BLOCK)
    row = first_row + slab_row
    position, slot, _ = locate(places, row)
    visible, own_first = (position + 1) // RATIO, tl.program_id(1) * KEYS
    if (visible <= TOP_K) | (own_first >= visible):
        return
    place = queries + (row * HEADS + head[:, None]) * WIDTH + tl.arange(0, WIDTH)
    query = tl.load(place, mask=head[:, None] < HEADS, other=0.0).to(tl.float32)
    weight = tl.load(weights + row * weight_stride + head, mask=head < HEADS, other=0.0)
    pages, stride = page_table + slot * table_stride, tl.num_programs(1) * KEYS
    query, _, _ = round_key(vectors.hadamard(vectors.rotate(query, cos_sin, row, 1, ROPE), signs))
    query, weight = query.to(tl.float16).T, weight * (WIDTH * HEADS) ** -0.5
    for first in range(own_first, visible, stride):
        each = first + tl.arange(0, KEYS * WIDTH // FP4_BLOCK) // (WIDTH // FP4_BLOCK)
        stored = paged_place(pages, tl.minimum(each, visible - 1), True, PAGE_ROWS)
        keys = load_keys(pool, exponents, stored, WIDTH, PTX)
        score = tl.sum(tl.maximum(tl.dot(keys, query), 0.0) * weight[None, :], 1)
        number = first + tl.arange(0, KEYS)
        tl.store(ranks + slab_row * rank_stride + number, vectors.ordered(score))


@triton.jit
def _block(ranks, first, count, BLOCK: tl.constexpr):
    """Those past `count` read as 0. Whole vectors are loaded, which the scratch has room for."""
    place = first + tl.arange(0, BLOCK)
    return tl.where(place < count, tl.load(ranks + place, mask=place < tl.cdiv(count, 16) * 16), 0)


@triton.jit
def _cut(ranks, TOP_K: tl.constexpr):
    """By bisection, a rank that parts off the best TOP_K, and how many ties at it they allow."""
    low, high, better = tl.full((), 1, tl.uint32), tl.max(ranks) + 1, 0
    probe = vectors.first_probe(low, high)
    while high - low > 1:
        count = tl.sum((ranks >= probe).to(tl.int32))
        low = tl.where(count >= TOP_K, probe, low)
        high = tl.where(count > TOP_K, high, probe + (count == TOP_K).to(tl.uint32))
        better = tl.where(count < TOP_K, count, better)
        probe = low + (high - low) // 2
    return low, TOP_K - better


@triton.jit(do_not_specialize_on_alignment=["chosen"])
def choose_kernel(
    ranks,
    numbers,
    places,
    chosen,
    rank_stride,
    number_stride,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Keeps a token's best rows, in rounds that each shorten its list of candidates in place.

    A round folds the list into one block of maxima and cuts that in registers. At least TOP_K
    candidates reach the cut, and few more. A list of one block is cut exactly, and is the last.
    """
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    position, _, _ = locate(places, row)
    count = (position + 1) // RATIO
    ranks, numbers = ranks + row * rank_stride, numbers + row * number_stride
    chosen += row * TOP_K
    done, shortened = count <= TOP_K, count < 0
    if done:
        number = tl.arange(0, BLOCK // FOLD)
        tl.store(chosen + number, number, mask=number < count)
    while not done:
        maxima = _block(ranks, 0, count, BLOCK)
        for first in tl.range(BLOCK, count, BLOCK, loop_unroll_factor=4):
            maxima = tl.maximum(maxima, _block(ranks, first, count, BLOCK))
        least, ties_wanted = _cut(maxima, TOP_K)
        done = count <= BLOCK
        ties_wanted = tl.where(done, ties_wanted, TOP_K)
        better_before, ties_before = 0, 0
        for first in range(0, count, BLOCK):
            number = first + tl.arange(0, BLOCK)
            block = tl.load(ranks + number, mask=number < count, other=0)
            if shortened:
                number = tl.load(numbers + number, mask=number < count)
            marks = (block > least).to(tl.int32) + ((block == least).to(tl.int32) << 16)
            running, totals = tl.cumsum(marks, 0), tl.sum(marks)
            better, ties = better_before + (running & 0xFFFF), ties_before + (running >> 16)
            wins = (block > least) | ((block == least) & (ties <= ties_wanted))
            place = better + tl.minimum(ties, ties_wanted) - 1
            tl.debug_barrier()
            if done:
                tl.store(chosen + place, number, mask=wins)
            else:
                tl.store(numbers + place, number, mask=wins)
                tl.store(ranks + place, block, mask=wins)
            better_before += totals & 0xFFFF
            ties_before += totals >> 16
        count, shortened = better_before + tl.minimum(ties_before, ties_wanted), count > 0
        tl.debug_barrier()


def indexer_topk(
    launch: Launcher,
    config: Config,
    queries: Tensor,
    weights: Tensor,
    cos_sin: Tensor,
    signs: Tensor,
    keys: PagedKV,
    step: Step,
) -> Tensor:
    """`signs` is the Hadamard matrix with its columns in `key_order`."""
    tokens, block = len(queries), 128
    width = (step.reach // keys.ratio // block + 1) * block
    slab = min(tokens, max(1, SCORES_AT_ONCE // width))
    ranks = launch.empty(slab, width, dtype=torch.uint32)
    chosen = launch.empty(tokens, config.index_top_k, dtype=torch.int32)
    for first_row in range(0, tokens, slab):
        rows = min(slab, tokens - first_row)
        launch(
            score_kernel,
            (rows, min(width // block, triton.cdiv(256, rows))),
            queries,
            weights,
            cos_sin,
            signs,
            keys.values,
            keys.exponents,
            step.places,
            step.page_table,
            ranks,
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
        own = slice(first_row, first_row + rows)
        keep_best(launch, ranks[:rows], step.places[own], keys.ratio, chosen[own])
    return chosen


def keep_best(launch: Launcher, ranks: Tensor, places: Tensor, ratio: int, chosen: Tensor) -> None:
    """From u32 [rows, a multiple of 128], which it overwrites, into i32 [rows, top_k]."""
    (rows, width), top_k = ranks.shape, chosen.shape[1]
    top = triton.next_power_of_2(top_k)
    max_candidates = triton.cdiv(width // FOLD.value + 2 * top, 128) * 128
    launch(
        choose_kernel,
        (rows,),
        ranks,
        launch.empty(rows, max_candidates, dtype=torch.int32),
        places,
        chosen,
        width,
        max_candidates,
        RATIO=ratio,
        TOP_K=top_k,
        BLOCK=FOLD.value * top,
        num_warps=8,
    )
