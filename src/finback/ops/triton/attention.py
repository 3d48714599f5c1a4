"""Sparse MLA-style attention: one KV entry serves as both key and value for all heads.

A program takes one token and a block of its heads through one online softmax, as in FlashAttention,
over the attention sink, the window KV and the compressed KV. When tokens are few, several programs
split a token's KV entries (split-KV, as in FlashDecoding), and a second kernel merges their partial
results. The splits depend on the layer alone, which gives batch invariance.

A `row` is one head of one token. Queries, KV entries and accumulators are held as tuples of
*strips* of 64 columns. RoPE applies to the last strip only.

On Hopper, two Gluon kernels stand in for `attend_kernel`: one with splits, and one without.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.config import V4, V41, Config
from finback.ops.operands import PagedKV, Recent, Step
from finback.ops.triton import attention_tiles_hopper as hopper
from finback.ops.triton import vectors
from finback.ops.triton.attention_decode_hopper import attend_split_hopper_kernel
from finback.ops.triton.attention_inputs import (
    LOG2_E,
    Shape,
    Sources,
    count_entries,
    listed_entries,
    locate_token,
    window_addresses,
)
from finback.ops.triton.attention_prefill_hopper import attend_hopper_kernel
from finback.ops.triton.kv_cache import pool_index
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs, discard
from finback.ops.triton.rounding import STRIP, load_fp4_entries, load_kv_entries
from finback.ops.triton.tunables import table

SPLITS = 10  # On Hopper, each tile of the window and of a top-512 then has its own.
PORTABLE_TILE = 16  # the heads and the KV entries of `attend_kernel`'s tiles, which fit 64 KiB
PORTABLE_ALTERNATIVES = table(("heads", "num_warps"), (16, 2), (32, 4), (32, 8))
# On Hopper, the heads of a program in steps of at most so many tokens; beyond those it has all.
# Small blocks spread a token over more SMs, but each must fetch the KV entries again. A layer
# attends to all of its compressed KV, or to a top k, which cannot be fetched early.
HEAD_BLOCKS_OF_ALL = {2: 8, 8: 16}
HEAD_BLOCKS_OF_TOP_K = {3: 16}
MIN_PROGRAMS_OF_ALL = 4  # for a token, since a deep one would keep a step of shallow ones waiting
TOKEN_THRESHOLDS = (*HEAD_BLOCKS_OF_ALL, *HEAD_BLOCKS_OF_TOP_K, BATCH_INVARIANT_TOKENS)


@triton.jit
def _quarters(strip):
    """Cuts a strip's columns into a batch of four: f16 [rows, STRIP] -> [4, rows, STRIP / 4]."""
    return strip.reshape(strip.shape[0], 4, STRIP // 4).permute(1, 0, 2)


@triton.jit
def _scores(query, kv, RDNA: tl.constexpr):
    """Returns the dot products of the heads and the KV entries, f32 [heads, entries]."""
    if RDNA:  # whole, the query would take all of a warp's registers, so each has a quarter
        sums = tl.zeros((4, query[0].shape[0], kv[0].shape[0]), tl.float32)
        for strip in tl.static_range(len(kv)):
            sums = tl.dot(_quarters(query[strip]), _quarters(kv[strip]).permute(0, 2, 1), sums)
        return tl.sum(sums, 0)
    else:
        scores = tl.dot(query[0], kv[0].T)
        for strip in tl.static_range(1, len(kv)):
            scores = tl.dot(query[strip], kv[strip].T, scores)
        return scores


@triton.jit
def _softmax_update(query, scale, kv, present, running_max, total, acc, RDNA: tl.constexpr):
    """Adds one tile of KV entries to an online softmax in base 2.

    Returns the new maximum and denominator, each f32 [heads], and the strips of the accumulator.
    """
    scores = _scores(query, kv, RDNA)
    scores = tl.where(present[None, :], scores * scale[:, None], float("-inf"))
    new_max = tl.maximum(running_max, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
    halves, updated = weights.to(tl.float16), ()
    for strip in tl.static_range(len(kv)):
        updated += (tl.dot(halves, kv[strip], acc[strip] * decay[:, None]),)
    return new_max, total * decay + tl.sum(weights, 1), updated


@triton.jit
def _load_query(first, cos_sin, token, eps, STRIPS: tl.constexpr, NORM: tl.constexpr):
    """Returns a query's f16 strips after RoPE, and a factor for each head's scores.

    The factor combines any RMS norm of the query, the softmax scale and the change to base 2.
    """
    query, squares = (), tl.zeros(first.shape, tl.float32)
    for strip in tl.static_range(STRIPS):
        values = tl.load(first + strip * STRIP)
        squares += values.to(tl.float32) * values.to(tl.float32)
        if strip == STRIPS - 1:
            values = vectors.rotate(values.to(tl.float32), cos_sin, token, 1, STRIP).to(tl.float16)
        query += (values,)
    if NORM:
        return query, tl.rsqrt(tl.sum(squares, 1) + eps * STRIPS * STRIP) * LOG2_E
    else:
        return query, tl.full((first.shape[0],), (STRIPS * STRIP) ** -0.5 * LOG2_E, tl.float32)


@triton.jit
def _pool_indices(sources, token, nth, count, pages, SHAPE: tl.constexpr):
    entry = listed_entries(sources, token, nth, count, SHAPE)
    return pool_index(pages, entry, True, SHAPE.page_entries)


@triton.jit(do_not_specialize=["table_stride"])
def attend_kernel(
    queries,
    sinks,
    cos_sin,
    sources,
    out,
    lse,
    table_stride,
    eps,
    SHAPE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    WINDOW_TILES: tl.constexpr,
    SPLITS: tl.constexpr,
    ENTRIES: tl.constexpr,
    RDNA: tl.constexpr,
    FP8: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """Attends for one token, block of heads and split. The grid is (T * head blocks, SPLITS).

    Tiles are dealt to the splits round-robin: WINDOW_TILES of the window KV, then the compressed
    KV's. With one split, `out` is the result, f16 [T, heads, head_dim]. With more, it takes
    normalised partial results [T, heads, SPLITS, head_dim], and `lse` their log-sum-exps in base 2,
    f32 [T, heads, SPLITS]. A split that is dealt no tile writes neither.
    """
    HEADS: tl.constexpr = SHAPE.heads
    HEAD_DIM: tl.constexpr = SHAPE.head_dim
    HEAD_BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    STRIPS: tl.constexpr = HEAD_DIM // STRIP
    token, split = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % HEAD_BLOCKS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    column, is_head, tile = tl.arange(0, STRIP)[None, :], head < HEADS, tl.arange(0, ENTRIES)
    running_max = tl.load(sinks + head, mask=is_head, other=0.0) * LOG2_E
    place = locate_token(sources, token)
    window_length, count = count_entries(place, SHAPE)
    if (split - WINDOW_TILES) * ENTRIES >= count:
        return
    await_inputs(PDL)
    row = (token * HEADS + tl.minimum(head, HEADS - 1))[:, None]
    if SHAPE.ratio:
        pages = sources.page_table + place[1] * table_stride
        first_listed = (split + SPLITS - WINDOW_TILES % SPLITS) % SPLITS * ENTRIES
        stored = _pool_indices(sources, token, first_listed + tile, count, pages, SHAPE)
    first_query = queries + row * HEAD_DIM + column
    query, scale = _load_query(first_query, cos_sin, token, eps, STRIPS, SHAPE.query_norm)

    # The first split starts from the sink, which adds to the denominator and has no value.
    running_max = tl.where(split == 0, running_max, -1e30)
    total, acc = tl.zeros((HEAD_BLOCK,), tl.float32) + (split == 0), ()
    for _ in tl.static_range(STRIPS):
        acc += (tl.zeros((HEAD_BLOCK, STRIP), tl.float32),)
    for first in range(split * ENTRIES, window_length, SPLITS * ENTRIES):
        source, kv = window_addresses(sources, token, place, first + tile, window_length, SHAPE), ()
        for strip in tl.static_range(STRIPS):
            kv += (tl.load(source + strip * STRIP + column),)
        present = first + tile < window_length
        running_max, total, acc = _softmax_update(
            query, scale, kv, present, running_max, total, acc, RDNA
        )

    if SHAPE.ratio:
        for first in range(first_listed, count, SPLITS * ENTRIES):
            if SHAPE.fp4:
                kv = load_fp4_entries(sources.pool, sources.exponents, stored, STRIPS, PTX)
            else:
                kv = load_kv_entries(sources.pool, sources.exponents, stored, STRIPS, FP8, PTX)
            # Indices are found a tile ahead, since each takes two dependent loads.
            stored = _pool_indices(
                sources, token, first + SPLITS * ENTRIES + tile, count, pages, SHAPE
            )
            present = first + tile < count
            running_max, total, acc = _softmax_update(
                query, scale, kv, present, running_max, total, acc, RDNA
            )

    total = tl.maximum(total, 1e-30)  # a window's split may have had no entries
    partial = row * SPLITS + split
    if SPLITS > 1:
        tl.store(lse + partial, (running_max + tl.log2(total))[:, None], is_head[:, None])
    for strip in tl.static_range(STRIPS):
        values = acc[strip] * (1 / total[:, None])
        if SPLITS == 1 and strip == STRIPS - 1:
            values = vectors.rotate(values, cos_sin, token, -1, STRIP)
        tl.store(out + partial * HEAD_DIM + strip * STRIP + column, values, mask=is_head[:, None])


@triton.jit
def merge_splits_kernel(
    partials,
    lse,
    cos_sin,
    sources,
    out,
    SHAPE: tl.constexpr,
    WINDOW_TILES: tl.constexpr,
    SPLITS: tl.constexpr,
    ENTRIES: tl.constexpr,
    DISCARD: tl.constexpr,
    PDL: tl.constexpr,
):
    """Merges one token's and head's split-KV results by their log-sum-exps, and undoes RoPE."""
    HEAD_DIM: tl.constexpr = SHAPE.head_dim
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_DIM)
    token, rotated = row // SHAPE.heads, column - (HEAD_DIM - STRIP)
    unrotated = (1 - column % 2).to(tl.float32)  # cosines of 1 and sines of 0
    factors = tl.load(
        cos_sin + token * STRIP + rotated, rotated >= 0, unrotated, cache_modifier=".cg"
    )
    _, count = count_entries(locate_token(sources, token), SHAPE)
    tiles = WINDOW_TILES + tl.cdiv(count, ENTRIES)
    await_inputs(PDL)
    logs, values, highest = (), (), tl.full((), float("-inf"), tl.float32)
    for split in tl.static_range(SPLITS):
        partial = row * SPLITS + split
        logs += (tl.load(lse + partial, mask=split < tiles, other=float("-inf")),)
        values += (tl.load(partials + partial * HEAD_DIM + column, mask=split < tiles, other=0.0),)
        highest = tl.maximum(highest, logs[split])
    total, acc = 0.0, tl.zeros((HEAD_DIM,), tl.float32)
    for split in tl.static_range(SPLITS):
        weight = tl.exp2(logs[split] - highest)
        total += weight
        acc += weight * values[split].to(tl.float32)
    cos, sin = factors.reshape(HEAD_DIM // 2, 2).split()
    a, b = (acc * (1 / total)).reshape(HEAD_DIM // 2, 2).split()
    result = tl.join(a * cos + b * sin, b * cos - a * sin).reshape(HEAD_DIM)
    tl.store(out + row * HEAD_DIM + column, result)
    if DISCARD:  # or the L2 cache would go on to write the partial results to memory
        tl.debug_barrier()
        line = tl.arange(0, triton.next_power_of_2(SPLITS) * HEAD_DIM // 64) * 64
        written = tl.minimum(tiles, SPLITS) * HEAD_DIM
        discard(partials + row * SPLITS * HEAD_DIM + line, line < written)


def attend(
    launch: Launcher,
    config: Config,
    queries: Tensor,
    sinks: Tensor,
    cos_sin: Tensor,
    window: Recent,
    compressed: PagedKV | None,
    topk_indices: Tensor | None,
    step: Step,
    causal: bool,
) -> Tensor:
    """Implements `Ops.attend`: f16 [T, heads * head_dim] -> the same shape and dtype."""
    sources = Sources(
        step.places,
        step.page_table,
        window.fresh,
        window.ring,
        compressed.values if compressed else None,
        compressed.exponents if compressed else None,
        topk_indices,
    )
    shape = Shape(
        heads=config.heads,
        head_dim=config.head_dim,
        window=config.window,
        ring=window.ring.shape[1],
        causal=causal,
        ratio=compressed.ratio if compressed else 0,
        page_entries=compressed.values.shape[1] if compressed else 0,
        top_k=0 if topk_indices is None else config.index_top_k,
        query_norm=config.architecture == V4,
        fp4=config.architecture == V41,
    )
    inputs = _Inputs(queries, sinks, cos_sin, sources)
    out = launch.empty(*queries.shape, dtype=queries.dtype)
    on_hopper = launch.target.hopper_kernels and shape[:2] == hopper.HEADS_AND_DIM
    if len(queries) <= BATCH_INVARIANT_TOKENS:
        _attend_in_splits(launch, inputs, shape, config.norm_eps, out, on_hopper)
    elif on_hopper:
        _attend_on_hopper(launch, inputs, shape, config.norm_eps, out)
    else:
        _attend_portably(launch, inputs, shape, config.norm_eps, out, None, 1, 1)
    return out


class _Inputs(NamedTuple):
    """The first arguments of each kernel that attends."""

    queries: Tensor
    sinks: Tensor
    cos_sin: Tensor
    sources: Sources

    @property
    def table_stride(self) -> int:
        return self.sources.page_table.stride(0)


def _attend_in_splits(
    launch: Launcher, inputs: _Inputs, shape: Shape, eps: float, out: Tensor, on_hopper: bool
) -> None:
    tokens, entries = len(out), hopper.TILE.value if on_hopper else PORTABLE_TILE
    # Without a causal mask, a token's window also holds the whole of its span.
    longest_window = shape.window + (0 if shape.causal else BATCH_INVARIANT_TOKENS)
    window_tiles = triton.cdiv(longest_window, entries)
    splits = max(SPLITS if shape.ratio else 2, window_tiles)  # one would mean no merge
    partials = launch.empty(tokens, shape.heads, splits, shape.head_dim, dtype=torch.float16)
    lse = launch.empty(tokens, shape.heads, splits)
    attend_splits = _attend_splits_on_hopper if on_hopper else _attend_portably
    attend_splits(launch, inputs, shape, eps, partials, lse, window_tiles, splits)
    launch(
        merge_splits_kernel,
        (tokens * shape.heads,),
        partials,
        lse,
        inputs.cos_sin,
        inputs.sources,
        out,
        SHAPE=shape,
        WINDOW_TILES=window_tiles,
        SPLITS=splits,
        ENTRIES=entries,
        DISCARD=on_hopper,
        num_warps=2,
        **launch.registers(64),
    )


def _attend_portably(
    launch: Launcher,
    inputs: _Inputs,
    shape: Shape,
    eps: float,
    out: Tensor,
    lse: Tensor | None,
    window_tiles: int,
    splits: int,
) -> None:
    name = f"attention {shape.heads}x{shape.head_dim} at ratio {shape.ratio} in {splits} splits"
    tuned = launch.tunables(name, PORTABLE_ALTERNATIVES)
    heads = tuned.get("heads", PORTABLE_TILE)
    launch(
        attend_kernel,
        (len(out) * triton.cdiv(shape.heads, heads), splits),
        *inputs,
        out,
        lse,
        inputs.table_stride,
        eps,
        SHAPE=shape,
        HEAD_BLOCK=heads,
        WINDOW_TILES=window_tiles,
        SPLITS=splits,
        ENTRIES=PORTABLE_TILE,
        RDNA=launch.target.rdna,
        FP8=launch.target.fp8,
        PTX=launch.target.ptx,
        num_warps=tuned.get("num_warps", 4),
        num_stages=1,
    )


def _attend_splits_on_hopper(
    launch: Launcher,
    inputs: _Inputs,
    shape: Shape,
    eps: float,
    partials: Tensor,
    lse: Tensor | None,
    window_tiles: int,
    splits: int,
) -> None:
    tokens, blocks = len(partials), HEAD_BLOCKS_OF_TOP_K if shape.top_k else HEAD_BLOCKS_OF_ALL
    heads = next((heads for most, heads in blocks.items() if tokens <= most), shape.heads)
    # A program with all the heads fills an SM. If SMs run short, it takes several splits in turn.
    in_turn = heads == shape.heads
    fewest = window_tiles if shape.top_k else max(window_tiles, MIN_PROGRAMS_OF_ALL)
    programs = max(launch.multiprocessors // tokens, fewest) if in_turn else splits
    launch(
        attend_split_hopper_kernel,
        (tokens * shape.heads // heads, min(programs, splits)),
        *inputs,
        partials,
        lse,
        inputs.table_stride,
        eps,
        SHAPE=shape,
        HEAD_BLOCK=heads,
        WINDOW_TILES=window_tiles,
        SPLITS=splits,
        IN_TURN=in_turn,
        num_warps=8 if in_turn else 4,
        **launch.registers(255),
    )


def _attend_on_hopper(
    launch: Launcher, inputs: _Inputs, shape: Shape, eps: float, out: Tensor
) -> None:
    def blocks(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
        matrix = tensor.view(-1, shape.head_dim)
        return TensorDescriptor.from_tensor(matrix, [rows, columns], hopper.SWIZZLED.value)

    launch(
        attend_hopper_kernel,
        (min(len(out), launch.multiprocessors),),
        blocks(inputs.queries, shape.heads, shape.head_dim),
        blocks(inputs.sources.fresh, hopper.TILE.value, shape.head_dim),
        blocks(out, shape.heads, STRIP.value),
        *inputs,
        inputs.table_stride,
        len(out),
        eps,
        SHAPE=shape,
        num_warps=4,
        **launch.registers(128),
    )
