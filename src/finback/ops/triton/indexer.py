"""The lightning indexer: scores every visible key, and selects the top-k compressed KV entries.

Scores are summed over heads in registers, so no [T, heads, keys] tensor exists. They are stored as
*ranks*: u32 values in the same order as the f32 scores (see `vectors.ordered`).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.config import Config
from finback.ops.operands import PagedKV, Step
from finback.ops.triton import vectors
from finback.ops.triton.footprint import INDEX_SCORE_BYTES
from finback.ops.triton.kv_cache import locate, pool_index
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.rounding import FP4_BLOCK, load_keys, round_key

MAX_SLAB_SCORES = 3 * INDEX_SCORE_BYTES // 16  # of 4 bytes, with a quarter of the budget spare
FOLD = tl.constexpr(8)  # a block of `topk_kernel` holds this many times top-k ranks


@triton.jit(do_not_specialize=["first_token", "table_stride"])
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
    first_token,
    table_stride,
    weight_stride,
    rank_stride,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    INDEX_DIM: tl.constexpr,
    ROPE: tl.constexpr,
    RATIO: tl.constexpr,
    PAGE_ENTRIES: tl.constexpr,
    TOP_K: tl.constexpr,
    KEYS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """Scores one token's visible keys into `ranks`, u32 [slab tokens, rank_stride].

    A score is the weighted sum over heads of relu(query · key), where the query has been through
    RoPE, the Hadamard transform and FP4 rounding. The programs along the grid's second axis divide
    the keys. A token that sees no more than TOP_K keys is skipped.
    """
    signs = vectors.load_signs(signs, INDEX_DIM)
    await_inputs(PDL)
    slab_token, head = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_BLOCK)
    token = first_token + slab_token
    position, slot, _ = locate(places, token)
    visible, own_first = (position + 1) // RATIO, tl.program_id(1) * KEYS
    if (visible <= TOP_K) | (own_first >= visible):
        return
    place = queries + (token * HEADS + head[:, None]) * INDEX_DIM + tl.arange(0, INDEX_DIM)
    query = tl.load(place, mask=head[:, None] < HEADS, other=0.0).to(tl.float32)
    weight = tl.load(weights + token * weight_stride + head, mask=head < HEADS, other=0.0)
    pages, stride = page_table + slot * table_stride, tl.num_programs(1) * KEYS
    query, _, _ = round_key(vectors.hadamard(vectors.rotate(query, cos_sin, token, 1, ROPE), signs))
    query, weight = query.to(tl.float16).T, weight * (INDEX_DIM * HEADS) ** -0.5
    for first in range(own_first, visible, stride):
        each = first + tl.arange(0, KEYS * INDEX_DIM // FP4_BLOCK) // (INDEX_DIM // FP4_BLOCK)
        stored = pool_index(pages, tl.minimum(each, visible - 1), True, PAGE_ENTRIES)
        keys = load_keys(pool, exponents, stored, INDEX_DIM, PTX)
        score = tl.sum(tl.maximum(tl.dot(keys, query), 0.0) * weight[None, :], 1)
        entry = first + tl.arange(0, KEYS)
        tl.store(ranks + slab_token * rank_stride + entry, vectors.ordered(score))


@triton.jit
def _load_ranks(ranks, first, count, BLOCK: tl.constexpr):
    """Loads BLOCK ranks from `first` on, with 0 for those past `count`.

    It reads whole vectors of 16, which the scratch has room for.
    """
    place = first + tl.arange(0, BLOCK)
    return tl.where(place < count, tl.load(ranks + place, mask=place < tl.cdiv(count, 16) * 16), 0)


@triton.jit
def _topk_threshold(ranks, TOP_K: tl.constexpr):
    """Bisects for the top-k threshold, and returns it with how many ties at it may be kept."""
    low, high, better = tl.full((), 1, tl.uint32), tl.max(ranks) + 1, 0
    probe = vectors.first_probe(low, high)
    while high - low > 1:
        count = tl.sum((ranks >= probe).to(tl.int32))
        low = tl.where(count >= TOP_K, probe, low)
        high = tl.where(count > TOP_K, high, probe + (count == TOP_K).to(tl.uint32))
        better = tl.where(count < TOP_K, count, better)
        probe = low + (high - low) // 2
    return low, TOP_K - better


@triton.jit(do_not_specialize_on_alignment=["topk_indices"])
def topk_kernel(
    ranks,
    candidates,
    places,
    topk_indices,
    rank_stride,
    candidate_stride,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Selects one token's top-k entries, in rounds that each shorten its candidates in place.

    A round folds the list into one block of elementwise maxima, and finds that block's top-k
    threshold in registers. At least TOP_K candidates reach it, and few more. A list that fits one
    block gets its exact threshold, and is the last.
    """
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    position, _, _ = locate(places, token)
    count = (position + 1) // RATIO
    ranks, candidates = ranks + token * rank_stride, candidates + token * candidate_stride
    topk_indices += token * TOP_K
    done, shortened = count <= TOP_K, count < 0
    if done:
        entry = tl.arange(0, BLOCK // FOLD)
        tl.store(topk_indices + entry, entry, mask=entry < count)
    while not done:
        maxima = _load_ranks(ranks, 0, count, BLOCK)
        for first in tl.range(BLOCK, count, BLOCK, loop_unroll_factor=4):
            maxima = tl.maximum(maxima, _load_ranks(ranks, first, count, BLOCK))
        threshold, ties_wanted = _topk_threshold(maxima, TOP_K)
        done = count <= BLOCK
        ties_wanted = tl.where(done, ties_wanted, TOP_K)
        better_before, ties_before = 0, 0
        for first in range(0, count, BLOCK):
            entry = first + tl.arange(0, BLOCK)
            block = tl.load(ranks + entry, mask=entry < count, other=0)
            if shortened:
                entry = tl.load(candidates + entry, mask=entry < count)
            marks = (block > threshold).to(tl.int32) + ((block == threshold).to(tl.int32) << 16)
            running, totals = tl.cumsum(marks, 0), tl.sum(marks)
            better, ties = better_before + (running & 0xFFFF), ties_before + (running >> 16)
            wins = (block > threshold) | ((block == threshold) & (ties <= ties_wanted))
            place = better + tl.minimum(ties, ties_wanted) - 1
            tl.debug_barrier()
            if done:
                tl.store(topk_indices + place, entry, mask=wins)
            else:
                tl.store(candidates + place, entry, mask=wins)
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
    """Implements `Ops.indexer_topk`: f16 [T, heads * dim] and f32 [T, heads] -> i32 [T, top_k].

    `signs` is the Hadamard matrix with its columns in `key_order`. Tokens are scored a *slab* at a
    time, to bound the scratch.
    """
    tokens, block = len(queries), 128
    width = (step.reach // keys.ratio // block + 1) * block
    slab = min(tokens, max(1, MAX_SLAB_SCORES // width))
    ranks = launch.empty(slab, width, dtype=torch.uint32)
    topk_indices = launch.empty(tokens, config.index_top_k, dtype=torch.int32)
    for first_token in range(0, tokens, slab):
        slab_tokens = min(slab, tokens - first_token)
        launch(
            score_kernel,
            (slab_tokens, min(width // block, triton.cdiv(256, slab_tokens))),
            queries,
            weights,
            cos_sin,
            signs,
            keys.values,
            keys.exponents,
            step.places,
            step.page_table,
            ranks,
            first_token,
            step.page_table.stride(0),
            weights.stride(0),
            width,
            HEADS=config.index_heads,
            HEAD_BLOCK=max(16, triton.next_power_of_2(config.index_heads)),
            INDEX_DIM=config.index_dim,
            ROPE=config.rope_dim,
            RATIO=keys.ratio,
            PAGE_ENTRIES=keys.values.shape[1],
            TOP_K=config.index_top_k,
            KEYS=block,
            PTX=launch.target.ptx,
            num_stages=1,
        )
        own = slice(first_token, first_token + slab_tokens)
        select_topk(launch, ranks[:slab_tokens], step.places[own], keys.ratio, topk_indices[own])
    return topk_indices


def select_topk(
    launch: Launcher, ranks: Tensor, places: Tensor, ratio: int, topk_indices: Tensor
) -> None:
    """Writes the indices of each token's highest ranks, ascending, into i32 [T, top_k].

    `ranks` is u32 [T, a multiple of 128], and is overwritten. Ties go to the lower index.
    """
    tokens, width = ranks.shape
    top_k = topk_indices.shape[1]
    padded_top_k = triton.next_power_of_2(top_k)
    max_candidates = triton.cdiv(width // FOLD.value + 2 * padded_top_k, 128) * 128
    launch(
        topk_kernel,
        (tokens,),
        ranks,
        launch.empty(tokens, max_candidates, dtype=torch.int32),
        places,
        topk_indices,
        width,
        max_candidates,
        RATIO=ratio,
        TOP_K=top_k,
        BLOCK=FOLD.value * padded_top_k,
        num_warps=8,
    )
