"""The lightning indexer: scores every visible key, and selects the top-k compressed KV entries.

Scores are summed over heads in registers, so no [T, heads, keys] tensor exists. They are stored as
*ordinals*: u32 values in the same order as the f32 scores (see `vectors.ordered`).

V4.1 has no Hadamard transform, so its `signs` are None. `candidates.py` explains its two levels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.config import Config
from finback.ops.operands import PagedKV, Step
from finback.ops.triton import indexer_hopper, indexer_queries_hopper, vectors
from finback.ops.triton.candidates import (
    BLOCK_ENTRIES,
    count_ordinals,
    locate_blocks,
    number_entries,
    score_blocks,
)
from finback.ops.triton.footprint import INDEX_SCORE_BYTES
from finback.ops.triton.indexer_inputs import HALF, INDEX_DIM, IndexerInputs
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.rounding import (
    FP4_BLOCK,
    decode_keys,
    fetch_keys,
    in_key_order,
    round_queries,
)
from finback.ops.triton.topk import select_topk

MAX_SLAB_SCORES = 3 * INDEX_SCORE_BYTES // 16  # of 4 bytes, with a quarter of the budget spare
TOKEN_THRESHOLDS = (BATCH_INVARIANT_TOKENS,)
KEY_BLOCK = 128  # the keys that a program scores at a time


@triton.jit
def _rounded_query(
    queries, weights, cos_sin, half_signs, token, HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr
):
    """Returns a token's heads as f16 [HEAD_BLOCK, INDEX_DIM], and their weights with all scales.

    `weights` points to the token's own. Columns are `in_key_order`, as those of `half_signs` are.
    """
    head = tl.arange(0, HEAD_BLOCK)
    place = queries + (token * HEADS + head[:, None]) * INDEX_DIM + tl.arange(0, HALF)
    plain = tl.load(place, mask=head[:, None] < HEADS, other=0.0)
    rotated = tl.load(place + HALF, mask=head[:, None] < HEADS, other=0.0).to(tl.float32)
    weight = tl.load(weights + head, mask=head < HEADS, other=0.0)
    rotated = vectors.rotate(rotated, cos_sin, token, 1, HALF)
    if half_signs is None:
        halves = tl.join(in_key_order(plain.to(tl.float32)), in_key_order(rotated))
    else:
        rotated *= 0.5  # so that a rotation of the largest f16 values stays finite in f16
        high = rotated.to(tl.float16)
        low = (rotated - high.to(tl.float32)).to(tl.float16)
        # The Hadamard transform of (a, b) is (Ha + Hb, Ha - Hb), and only b needs two f16 terms.
        a, b = tl.dot(plain, half_signs), tl.dot(high, half_signs, tl.dot(low, half_signs))
        halves = tl.join(a + 2 * b, a - 2 * b)
    query = halves.permute(0, 2, 1).reshape(HEAD_BLOCK, INDEX_DIM)
    query, scale = round_queries(query, 1.0 if half_signs is None else INDEX_DIM**-0.5)
    return query.to(tl.float16), weight * (INDEX_DIM * HEADS) ** -0.5 * scale


@triton.jit
def _find_runs(pages, candidates, first, visible, KEYS: tl.constexpr, PAGE_ENTRIES: tl.constexpr):
    """Returns the *run* of each FP4 block of KEYS keys, or the last visible run past them.

    A run's keys are adjacent in the pool. It is a page, or a block of the `candidates`.
    """
    entry = first + tl.arange(0, KEYS * INDEX_DIM // FP4_BLOCK) // (INDEX_DIM // FP4_BLOCK)
    entry = tl.minimum(entry, visible - 1)
    if candidates is None:
        return tl.load(pages + entry // PAGE_ENTRIES, cache_modifier=".cg")
    else:
        return locate_blocks(pages, candidates + entry // BLOCK_ENTRIES, PAGE_ENTRIES)


@triton.jit
def _fetch_runs(pool, exponents, run, wanted, RUN_KEYS: tl.constexpr):
    """Loads the whole runs that `_find_runs` gave, if they are `wanted`."""
    RUN_BLOCKS: tl.constexpr = RUN_KEYS * INDEX_DIM // FP4_BLOCK
    block = run.to(tl.int64) * RUN_BLOCKS + tl.arange(0, run.shape[0]) % RUN_BLOCKS
    return fetch_keys(pool, exponents, block, wanted)


@triton.jit(do_not_specialize=["first_token", "table_stride"])
def score_kernel(
    queries,
    weights,
    cos_sin,
    signs,
    candidates,
    pool,
    exponents,
    places,
    page_table,
    ordinals,
    first_token,
    table_stride,
    weight_stride,
    ordinal_stride,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    RATIO: tl.constexpr,
    AMONG: tl.constexpr,
    PAGE_ENTRIES: tl.constexpr,
    TOP_K: tl.constexpr,
    KEYS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """Scores one token's visible keys into `ordinals`, u32 [slab tokens, ordinal_stride].

    A score is the weighted sum over heads of relu(query · key). The programs along the grid's
    second axis divide the keys. A token that sees no more than TOP_K keys is skipped. With
    `candidates`, i32 [T, AMONG], it scores only their keys, into adjacent ordinals.
    """
    RUN_KEYS: tl.constexpr = BLOCK_ENTRIES if AMONG else PAGE_ENTRIES
    # The places and the page table were written before the step's first kernel.
    slab_token = tl.program_id(0).to(tl.int64)
    token = first_token + slab_token
    position = tl.load(places + 4 * token, cache_modifier=".cg")
    slot = tl.load(places + 4 * token + 1, cache_modifier=".cg")
    visible, own_first = count_ordinals(position, RATIO, False, AMONG), tl.program_id(1) * KEYS
    if (visible <= TOP_K) | (own_first >= visible):
        if own_first == 0:  # the next kernel counts on this one to have waited
            await_inputs(PDL)
        return
    pages, stride = page_table + slot.to(tl.int64) * table_stride, tl.num_programs(1) * KEYS
    if AMONG:
        await_inputs(PDL)
        candidates += token * AMONG
    run = _find_runs(pages, candidates, own_first, visible, KEYS, PAGE_ENTRIES)
    if signs is not None:
        column = tl.arange(0, HALF)
        signs = in_key_order(tl.load(signs + column[:, None] * INDEX_DIM + column))
    await_inputs(PDL and not AMONG)

    words, exponent = _fetch_runs(pool, exponents, run, True, RUN_KEYS)
    run = _find_runs(pages, candidates, own_first + stride, visible, KEYS, PAGE_ENTRIES)
    query, weight = _rounded_query(
        queries, weights + token * weight_stride, cos_sin, signs, token, HEADS, HEAD_BLOCK
    )
    for first in range(own_first, visible, stride):
        keys = decode_keys(words, exponent, INDEX_DIM, PTX)
        words, exponent = _fetch_runs(pool, exponents, run, first + stride < visible, RUN_KEYS)
        run = _find_runs(pages, candidates, first + 2 * stride, visible, KEYS, PAGE_ENTRIES)
        score = tl.sum(tl.maximum(tl.dot(keys, query.T), 0.0) * weight[None, :], 1)
        entry = first + tl.arange(0, KEYS)
        ordinal = tl.where(entry < visible, vectors.ordered(score), 0)
        tl.store(ordinals + slab_token * ordinal_stride + entry, ordinal)


def indexer_topk(
    launch: Launcher,
    config: Config,
    inputs: IndexerInputs,
    keys: PagedKV,
    step: Step,
    picked: Tensor | None = None,
) -> Tensor:
    """Implements `Ops.indexer_topk`, or with candidates, `V41Ops.indexer_topk_among`.

    It also picks candidates into `picked`, if that is given. Tokens are scored a *slab* at a time,
    to bound the scratch.
    """
    tokens, most_keys = len(inputs.queries), step.reach // keys.ratio
    if inputs.among:
        most_keys = min(most_keys, inputs.among * BLOCK_ENTRIES.value - 1)
    width = (most_keys // KEY_BLOCK + 1) * KEY_BLOCK
    slabs = triton.cdiv(tokens, max(1, MAX_SLAB_SCORES // width))
    slab = triton.cdiv(tokens, slabs)
    ordinals = launch.empty(slab, width, dtype=torch.uint32)
    topk_indices = launch.empty(tokens, config.index_top_k, dtype=torch.int32)
    heads_fit = config.index_heads <= indexer_queries_hopper.HEADS.value
    in_fp8 = launch.target.hopper_kernels and heads_fit
    score_slab = indexer_hopper.score if in_fp8 else score
    for first in range(0, tokens, slab):
        own, own_ordinals = slice(first, first + slab), ordinals[: tokens - first]
        places = step.places[own]
        score_slab(launch, config, inputs, keys, step, first, own_ordinals)
        if picked is not None:  # first, since selecting overwrites the ordinals
            best = score_blocks(launch, own_ordinals, places, keys.ratio, picked.shape[1])
            select_topk(launch, best, places, keys.ratio, picked[own], of_blocks=True)
            del best  # or two slabs' would exist at once
        select_topk(launch, own_ordinals, places, keys.ratio, topk_indices[own], among=inputs.among)
    if inputs.candidates is not None:
        number_entries(launch, topk_indices, inputs.candidates, step.places, keys.ratio)
    return topk_indices


def score(
    launch: Launcher,
    config: Config,
    inputs: IndexerInputs,
    keys: PagedKV,
    step: Step,
    first_token: int,
    ordinals: Tensor,
) -> None:
    """Scores the slab of tokens from `first_token` on into `ordinals`, for `select_topk`."""
    tokens, width = ordinals.shape
    launch(
        score_kernel,
        (tokens, min(width // KEY_BLOCK, triton.cdiv(256, tokens))),
        *inputs,
        keys.values,
        keys.exponents,
        step.places,
        step.page_table,
        ordinals,
        first_token,
        step.page_table.stride(0),
        inputs.weights.stride(0),
        width,
        HEADS=config.index_heads,
        HEAD_BLOCK=max(16, triton.next_power_of_2(config.index_heads)),
        RATIO=keys.ratio,
        AMONG=inputs.among,
        PAGE_ENTRIES=keys.values.shape[1],
        TOP_K=config.index_top_k,
        KEYS=KEY_BLOCK,
        PTX=launch.target.ptx,
        num_warps=8 if launch.target.rdna else 4,  # or a warp's heads would spill
        num_stages=1,
        **launch.registers(255),
    )
