"""Sparse attention with one row as key and value for all heads.

A program takes one token and a block of its heads, through one running softmax over the sink, the
window and the compressed rows. When tokens are few, several programs split a token's rows and a
second kernel joins their shares.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.config import Config
from finback.ops.operands import PagedRows, Recent, Step
from finback.ops.triton import vectors
from finback.ops.triton.launcher import EXACT_ROWS, Launcher, Target
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.rounding import load_rows
from finback.ops.triton.state import locate, paged_place

LOG2_E = tl.constexpr(math.log2(math.e))
SPLIT_ROWS = 64  # steps of more rows fill the GPU without splitting
ROW_EDGES = (EXACT_ROWS, SPLIT_ROWS)


@triton.jit
def _absorb(query, rows, present, highest, total, mixed):
    """One more tile of rows into a running softmax, in base 2."""
    scores = tl.where(present[None, :], tl.dot(query, rows.T), float("-inf"))
    higher = tl.maximum(highest, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
    mixed = tl.dot(weights.to(tl.float16), rows, mixed * decay[:, None])
    return higher, total * decay + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["table_stride"])
def attend_kernel(
    queries,
    sinks,
    turns,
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
    ROPE: tl.constexpr,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,
    RATIO: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TOP_K: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    HEAD_BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    WINDOW_TILES: tl.constexpr = (WINDOW + ROWS - 1) // ROWS
    row, split = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % HEAD_BLOCKS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    column, real = tl.arange(0, WIDTH)[None, :], head < HEADS
    highest = tl.load(sinks + head, mask=real, other=0.0) * LOG2_E
    await_inputs(PDL)
    position, slot, start = locate(places, row)
    own = (row * HEADS + head)[:, None]
    query = tl.load(queries + own * WIDTH + column, mask=real[:, None], other=0.0)
    query = vectors.rotate(vectors.normalize(query.to(tl.float32), eps, WIDTH), turns, row, 1, ROPE)
    query = (query * (LOG2_E * WIDTH**-0.5)).to(tl.float16)

    # The first split starts from the sink, which takes a share and has no value.
    highest = tl.where(split == 0, highest, -1e30)
    total = tl.zeros((HEAD_BLOCK,), tl.float32) + (split == 0)
    mixed = tl.zeros((HEAD_BLOCK, WIDTH), tl.float32)
    for first in range(split * ROWS, tl.minimum(WINDOW, position + 1), SPLITS * ROWS):
        age = first + tl.arange(0, ROWS)
        present, then = (age < WINDOW) & (age <= position), (position - age)[:, None]
        source = tl.where(
            then >= start,
            fresh.to(tl.int64) + (row - age[:, None]) * 2 * WIDTH,
            ring.to(tl.int64) + (slot * RING + then % RING) * 2 * WIDTH,
        )
        source = tl.multiple_of(source.to(fresh.dtype), (16, 16))
        rows = tl.load(source + column, mask=present[:, None], other=0.0)
        highest, total, mixed = _absorb(query, rows, present, highest, total, mixed)

    if pool is not None:
        count = (position + 1) // RATIO
        if chosen is not None:
            count = tl.minimum(count, TOP_K)
        # The splits take turns, going on from where the window's tiles ended.
        turn = (split + SPLITS - WINDOW_TILES % SPLITS) % SPLITS
        for first in range(turn * ROWS, count, SPLITS * ROWS):
            number = first + tl.arange(0, ROWS * WIDTH // 16) // (WIDTH // 16)
            listed = number < count
            if chosen is not None:
                number = tl.load(chosen + row * TOP_K + number, mask=listed, other=0)
            stored = paged_place(page_table + slot * table_stride, number, listed, PAGE_ROWS)
            rows = load_rows(pool, exponents, stored, listed, WIDTH, ROPE, PTX)
            present = first + tl.arange(0, ROWS) < count
            highest, total, mixed = _absorb(query, rows, present, highest, total, mixed)

    total = tl.maximum(total, 1e-30)  # a split may have had no rows
    mixed *= 1 / total[:, None]
    if SPLITS == 1:
        mixed = vectors.rotate(mixed, turns, row, -1, ROPE)
    else:
        tl.store(
            log_totals + own * SPLITS + split, (highest + tl.log2(total))[:, None], real[:, None]
        )
    tl.store(out + (own * SPLITS + split) * WIDTH + column, mixed, mask=real[:, None])


@triton.jit
def join_kernel(
    shares,
    log_totals,
    turns,
    out,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    own, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    split = tl.arange(0, SPLIT_BLOCK)[:, None]
    logs = tl.load(log_totals + own * SPLITS + split, mask=split < SPLITS, other=float("-inf"))
    values = tl.load(shares + (own * SPLITS + split) * WIDTH + column, split < SPLITS, other=0.0)
    weights = tl.exp2(logs - tl.max(logs))
    mixed = tl.sum(weights * values, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out + own * WIDTH + column, vectors.rotate(mixed, turns, own // HEADS, -1, ROPE))


class Tiles(NamedTuple):
    heads: int
    rows: int
    splits: int
    warps: int
    stages: int


def _tiles(target: Target, tokens: int) -> Tiles:
    if tokens <= EXACT_ROWS:
        return Tiles(heads=16, rows=32 if target.roomy else 16, splits=20, warps=4, stages=1)
    if tokens <= SPLIT_ROWS:
        return Tiles(heads=16, rows=32 if target.roomy else 16, splits=4, warps=4, stages=1)
    if target.roomy:
        return Tiles(heads=64, rows=64, splits=1, warps=8, stages=1)
    return Tiles(heads=16, rows=16, splits=1, warps=4, stages=1)


def attend(
    launch: Launcher,
    config: Config,
    queries: Tensor,
    sinks: Tensor,
    turns: Tensor,
    window: Recent,
    rows: PagedRows | None,
    chosen: Tensor | None,
    step: Step,
) -> Tensor:
    tokens, tiles = len(queries), _tiles(launch.target, len(queries))
    head_block = min(tiles.heads, max(16, triton.next_power_of_2(config.heads)))
    shapes = {"HEADS": config.heads, "WIDTH": config.head_dim, "ROPE": config.rope_dim}
    shares = out = torch.empty_like(queries)
    log_totals = None
    if tiles.splits > 1:
        shares = launch.empty(tokens, config.heads, tiles.splits, config.head_dim)
        log_totals = launch.empty(tokens, config.heads, tiles.splits)
    launch(
        attend_kernel,
        (tokens * triton.cdiv(config.heads, head_block), tiles.splits),
        queries,
        sinks,
        turns,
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
        PTX=launch.target.ptx,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    if tiles.splits > 1:
        launch(
            join_kernel,
            (tokens * config.heads,),
            shares,
            log_totals,
            turns,
            out,
            **shapes,
            SPLITS=tiles.splits,
            SPLIT_BLOCK=triton.next_power_of_2(tiles.splits),
        )
    return out
