"""Sparse attention with one row as key and value for all heads.

A program takes one token and a block of its heads, through one running softmax over the sink, the
window and the compressed rows. When tokens are few, several programs split a token's rows and a
second kernel joins their shares.

Queries, rows and sums are held as tuples of bands of 64 columns, of which only the last rotates.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.config import Config
from finback.ops.operands import PagedKV, Recent, Step
from finback.ops.triton import vectors
from finback.ops.triton.launcher import Launcher, Target
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.rounding import BAND, load_rows
from finback.ops.triton.state import locate, paged_place

LOG2_E = tl.constexpr(math.log2(math.e))
SPLIT_ROWS = 64  # steps of more rows fill the GPU without splitting
ROW_EDGES = (BATCH_INVARIANT_TOKENS, SPLIT_ROWS)


@triton.jit
def _absorb(query, scale, rows, present, highest, total, mixed):
    """One more tile of rows into a running softmax, in base 2."""
    scores = tl.dot(query[0], rows[0].T)
    for band in tl.static_range(1, len(rows)):
        scores = tl.dot(query[band], rows[band].T, scores)
    scores = tl.where(present[None, :], scores * scale[:, None], float("-inf"))
    higher = tl.maximum(highest, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
    halves, updated = weights.to(tl.float16), ()
    for band in tl.static_range(len(rows)):
        updated += (tl.dot(halves, rows[band], mixed[band] * decay[:, None]),)
    return higher, total * decay + tl.sum(weights, 1), updated


@triton.jit
def _query(first, cos_sin, row, eps, BANDS: tl.constexpr):
    """A query's bands, and the factor that stands for its norm and the softmax's scale."""
    query, squares = (), tl.zeros(first.shape, tl.float32)
    for band in tl.static_range(BANDS):
        values = tl.load(first + band * BAND)
        squares += values.to(tl.float32) * values.to(tl.float32)
        if band == BANDS - 1:
            values = vectors.rotate(values.to(tl.float32), cos_sin, row, 1, BAND).to(tl.float16)
        query += (values,)
    return query, tl.rsqrt(tl.sum(squares, 1) + eps * BANDS * BAND) * LOG2_E


@triton.jit
def _listed_places(number, count, chosen, pages, PAGE_ROWS: tl.constexpr):
    """Where the rows with these numbers in a token's list are. Those past it repeat its last."""
    number = tl.maximum(tl.minimum(number, count - 1), 0)
    if chosen is not None:
        number = tl.load(chosen + number, mask=count > 0, other=0)
    return paged_place(pages, number, True, PAGE_ROWS)


@triton.jit(do_not_specialize=["table_stride"])
def attend_kernel(
    queries,
    sinks,
    cos_sin,
    fresh,
    ring,
    pool,
    exponents,
    chosen,
    places,
    page_table,
    out,
    log_totals,
    table_stride,
    eps,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,
    RATIO: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TOP_K: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    CAUSAL: tl.constexpr,
    FP8: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    HEAD_BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    WINDOW_TILES: tl.constexpr = (WINDOW + ROWS - 1) // ROWS
    BANDS: tl.constexpr = WIDTH // BAND
    row, split = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % HEAD_BLOCKS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    column, real, tile = tl.arange(0, BAND)[None, :], head < HEADS, tl.arange(0, ROWS)
    highest = tl.load(sinks + head, mask=real, other=0.0) * LOG2_E
    await_inputs(PDL)
    position, slot, start = locate(places, row)
    own = (row * HEADS + tl.minimum(head, HEADS - 1))[:, None]
    if pool is not None:
        count, pages = (position + 1) // RATIO, page_table + slot * table_stride
        if chosen is not None:
            count, chosen = tl.minimum(count, TOP_K), chosen + row * TOP_K
        # The splits take turns, going on from where the window's tiles ended.
        first_listed = (split + SPLITS - WINDOW_TILES % SPLITS) % SPLITS * ROWS
        stored = _listed_places(first_listed + tile, count, chosen, pages, PAGE_ROWS)
    query, scale = _query(queries + own * WIDTH + column, cos_sin, row, eps, BANDS)

    # The first split starts from the sink, which takes a share and has no value.
    highest = tl.where(split == 0, highest, -1e30)
    total, mixed = tl.zeros((HEAD_BLOCK,), tl.float32) + (split == 0), ()
    for _ in tl.static_range(BANDS):
        mixed += (tl.zeros((HEAD_BLOCK, BAND), tl.float32),)
    newest, ages = position, tl.minimum(WINDOW, position + 1)
    if not CAUSAL:
        newest = tl.load(places + 4 * row + 3) - 1
        ages = newest + 1 - tl.maximum(start - WINDOW, 0)
    for first in range(split * ROWS, ages, SPLITS * ROWS):
        then = newest - tl.minimum(first + tile, ages - 1)[:, None]
        source = tl.where(
            then >= start,
            fresh.to(tl.int64) + (row + then - position) * 2 * WIDTH,
            ring.to(tl.int64) + (slot * RING + then % RING) * 2 * WIDTH,
        )
        source, rows = tl.multiple_of(source.to(fresh.dtype), (16, 16)), ()
        for band in tl.static_range(BANDS):
            rows += (tl.load(source + band * BAND + column),)
        present = first + tile < ages
        highest, total, mixed = _absorb(query, scale, rows, present, highest, total, mixed)

    if pool is not None:
        for first in range(first_listed, count, SPLITS * ROWS):
            rows = load_rows(pool, exponents, stored, BANDS, FP8, PTX)
            # A tile ahead, since each place takes two loads in a row to find.
            stored = _listed_places(first + SPLITS * ROWS + tile, count, chosen, pages, PAGE_ROWS)
            present = first + tile < count
            highest, total, mixed = _absorb(query, scale, rows, present, highest, total, mixed)

    total = tl.maximum(total, 1e-30)  # a split may have had no rows
    share = own * SPLITS + split
    if SPLITS > 1:
        tl.store(log_totals + share, (highest + tl.log2(total))[:, None], real[:, None])
    for band in tl.static_range(BANDS):
        values = mixed[band] * (1 / total[:, None])
        if SPLITS == 1 and band == BANDS - 1:
            values = vectors.rotate(values, cos_sin, row, -1, BAND)
        tl.store(out + share * WIDTH + band * BAND + column, values, mask=real[:, None])


@triton.jit
def join_kernel(
    shares,
    log_totals,
    cos_sin,
    out,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    own, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    logs, highest = (), tl.full((), float("-inf"), tl.float32)
    for split in tl.static_range(SPLITS):
        logs += (tl.load(log_totals + own * SPLITS + split),)
        highest = tl.maximum(highest, logs[split])
    total, mixed = 0.0, tl.zeros((1, WIDTH), tl.float32)
    for split in tl.static_range(SPLITS):
        weight = tl.exp2(logs[split] - highest)
        total += weight
        mixed += weight * tl.load(shares + (own * SPLITS + split) * WIDTH + column).to(tl.float32)
    tl.store(
        out + own * WIDTH + column, vectors.rotate(mixed / total, cos_sin, own // HEADS, -1, BAND)
    )


class Tiles(NamedTuple):
    heads: int
    rows: int
    splits: int
    warps: int


def _tiles(target: Target, tokens: int) -> Tiles:
    if tokens <= BATCH_INVARIANT_TOKENS:
        return Tiles(heads=16, rows=32 if target.roomy else 16, splits=20, warps=4)
    splits = 4 if tokens <= SPLIT_ROWS else 1
    if target.roomy:
        return Tiles(heads=64, rows=64, splits=splits, warps=8)
    return Tiles(heads=16, rows=16, splits=splits, warps=4)


def attend(
    launch: Launcher,
    config: Config,
    queries: Tensor,
    sinks: Tensor,
    cos_sin: Tensor,
    window: Recent,
    rows: PagedKV | None,
    chosen: Tensor | None,
    step: Step,
    causal: bool,
) -> Tensor:
    tokens, tiles = len(queries), _tiles(launch.target, len(queries))
    head_block = min(tiles.heads, max(16, triton.next_power_of_2(config.heads)))
    shapes = {"HEADS": config.heads, "WIDTH": config.head_dim}
    shares = out = torch.empty_like(queries)
    log_totals = None
    if tiles.splits > 1:
        shares = launch.empty(tokens, tiles.splits, queries.shape[1], dtype=torch.float16)
        log_totals = launch.empty(tokens, config.heads, tiles.splits)
    launch(
        attend_kernel,
        (tokens * triton.cdiv(config.heads, head_block), tiles.splits),
        queries,
        sinks,
        cos_sin,
        window.fresh,
        window.ring,
        rows and rows.values,
        rows and rows.exponents,
        chosen,
        step.places,
        step.page_table,
        shares,
        log_totals,
        step.page_table.stride(0),
        config.norm_eps,
        **shapes,
        WINDOW=config.window,
        RING=window.ring.shape[1],
        RATIO=rows and rows.ratio,
        PAGE_ROWS=rows and rows.values.shape[1],
        TOP_K=config.index_top_k,
        HEAD_BLOCK=head_block,
        ROWS=tiles.rows,
        SPLITS=tiles.splits,
        CAUSAL=causal,
        FP8=launch.target.fp8,
        PTX=launch.target.ptx,
        num_warps=tiles.warps,
        num_stages=1,
    )
    if tiles.splits > 1:
        launch(
            join_kernel,
            (tokens * config.heads,),
            shares,
            log_totals,
            cos_sin,
            out,
            **shapes,
            SPLITS=tiles.splits,
            num_warps=2,
            **launch.registers(128),
        )
    return out
