"""The indexer's scores on Hopper, in Gluon. `indexer.score_kernel` is their portable twin.

An FP4 value times its block's scale is exact in e5m2, which has the exponents of f16. So keys and
queries go through the FP8 tensor cores as they are. Keys lie along M, where the sum over heads
stays in registers. A token gets the same ordinals from either way of scoring, in any step.
"""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language import debug_barrier  # Gluon's own name for it varies by version

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.config import Config
from finback.ops.operands import PagedKV, Step
from finback.ops.triton import vectors
from finback.ops.triton.candidates import BLOCK_ENTRIES, count_ordinals, locate_blocks
from finback.ops.triton.indexer_inputs import INDEX_DIM, IndexerInputs
from finback.ops.triton.indexer_queries_hopper import (
    HEADS,
    await_copies,
    fetch_query,
    fetch_signs,
    round_query,
)
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.primitives_hopper import copy_async

WARP_KEYS = gl.constexpr(32)  # a warp takes so many at a time: a page of V4's, or a part of V4.1's
KEYS = gl.constexpr(128)  # and a program has four warps
GROUP = gl.constexpr(8)  # the tokens of a prompt that share a program

PROGRAMS_AN_SM = 3  # so that one multiplies while the others sum their heads
REGISTERS = 168  # the most that let so many programs share an SM

FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
BYTE_ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
PAGES = gl.constexpr(gl.BlockedLayout([1, 1, 4], [1, 32, 1], [4, 1, 1], [2, 1, 0]))
FP8_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 32]))


@gluon.jit
def _warps():
    return gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, PAGES)))


@gluon.jit
def _fp4_blocks():
    """Returns the numbers of the FP4 blocks of a warp's keys, of which each key has four."""
    return gl.arange(0, 4 * WARP_KEYS, gl.SliceLayout(0, gl.SliceLayout(2, PAGES)))


@gluon.jit
def _find_pages(pages, candidates, first, visible, PAGE_KEYS: gl.constexpr):
    """Returns each warp's page for the keys from `first` on, or the last visible one past them.

    With `candidates` it returns what `locate_blocks` does, for each warp and FP4 block.
    """
    if candidates is None:
        page = first // PAGE_KEYS + _warps() // (PAGE_KEYS // WARP_KEYS)
        return gl.load(pages + gl.minimum(page, (visible - 1) // PAGE_KEYS), cache_modifier=".cg")
    else:
        key = first + _warps()[:, None] * WARP_KEYS + _fp4_blocks()[None, :] // 4
        listed = candidates + gl.minimum(key, visible - 1) // BLOCK_ENTRIES
        return locate_blocks(pages, listed, PAGE_KEYS)


@gluon.jit
def _fetch_keys(pool, exponents, page, PAGE_KEYS: gl.constexpr):
    """Loads what `_find_pages` gave: u32 [warps, FP4 blocks, 4], and the blocks' exponents."""
    block = _fp4_blocks()
    if len(page.shape) == 2:
        block = page.to(gl.int64) * (4 * BLOCK_ENTRIES) + (block % (4 * BLOCK_ENTRIES))[None, :]
    else:
        block = page.to(gl.int64)[:, None] * (4 * PAGE_KEYS) + block[None, :]
        if PAGE_KEYS > WARP_KEYS:
            block += (_warps() * WARP_KEYS % PAGE_KEYS * 4)[:, None]
    word = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, PAGES)))[None, :][:, None, :]
    words = gl.load(pool.to(gl.pointer_type(gl.uint32)) + 4 * block[:, :, None] + word)
    return words, gl.load(exponents + block)


@gluon.jit
def _decode_keys(words, exponent):
    """Turns the pages of `_fetch_keys` into e5m2 [keys, INDEX_DIM], each in its thread's registers.

    Scales under 2 ** -14 give zeros, as they do in f16. Those over 2 ** 13, where f16 overflows,
    count as that. Keys are normalised, so neither end is near.
    """
    # The bytes of a block's eight magnitudes make a table for `prmt`. The scale adds to their
    # exponents, but for the zero's, and the least scale makes a half subnormal.
    biased = gl.minimum(exponent.to(gl.int32) - 112, 28)
    small = gl.where(biased > 1, biased * 0x04040400 + 0x01FFFC00, 0x06040200)
    small = gl.where(biased > 0, small, 0)[:, :, None]
    large = gl.where(biased > 0, biased * 0x04040404 + 0x0A080604, 0)[:, :, None]
    first, second = gl.inline_asm_elementwise(
        """{.reg .b32 sizes, even, signs;
        and.b32 sizes, $2, 0x77777777; shl.b32 even, $2, 4;
        prmt.b32 $0, $3, $4, sizes; prmt.b32 signs, even, $2, 0x5140;
        lop3.b32 $0, signs, 0x80808080, $0, 0xEA; shr.u32 sizes, sizes, 16;
        prmt.b32 $1, $3, $4, sizes; prmt.b32 signs, even, $2, 0x7362;
        lop3.b32 $1, signs, 0x80808080, $1, 0xEA;}""",
        "=&r,=&r,r,r,r",
        [words, small, large],
        (gl.uint32, gl.uint32),
        True,
        1,
    )
    # The axes are the warp, its two tiles, a tile's keys, their blocks, the words and their halves.
    fours = gl.join(first, second).reshape(4, 2, 16, 4, 4, 2).permute(1, 0, 2, 4, 5, 3)
    fours = gl.join(fours, fours)
    fours = gl.join(fours, fours).reshape(KEYS, INDEX_DIM)
    fours = gl.convert_layout(fours, gl.DotOperandLayout(0, FP8_PRODUCT, 4), assert_trivial=True)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [fours], gl.float8e5, True, 4)


@gluon.jit
def _add_across(pair, upper, LANES: gl.constexpr):
    """Adds f32 [..., 2] to that of the thread LANES away. The upper thread gets the second sum."""
    first, second = gl.split(pair)
    upper = gl.convert_layout(upper, first.type.layout, assert_trivial=True)
    sent = gl.where(upper, first, second)
    code: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    lanes = gl.full_like(sent, LANES, dtype=gl.int32)
    received = gl.inline_asm_elementwise(code, "=r,r,r", [sent, lanes], gl.float32, False, 1)
    return gl.where(upper, second, first) + received


@gluon.jit
def _sum_heads(terms):
    """Sums an accumulator's rows, f32 [keys, HEADS], and gives each thread one key, in order."""
    terms = terms.reshape(KEYS, HEADS // 8, 4, 2).permute(0, 2, 1, 3)
    sums = gl.sum(terms.reshape(KEYS, 4, HEADS // 4), 2)
    # Four threads each have a part of the same four keys' sums.
    sums = sums.reshape(2, 4, 2, 8, 4).permute(1, 3, 4, 2, 0).reshape(KEYS, 2, 2)
    layout: gl.constexpr = gl.BlockedLayout([1, 2, 2], [32, 1, 1], [4, 1, 1], [2, 1, 0])
    sums = gl.convert_layout(sums, layout, assert_trivial=True)
    thread = gl.arange(0, KEYS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))
    upper, _ = gl.broadcast((thread & 2)[:, None] != 0, gl.sum(sums, 2))
    sums = _add_across(_add_across(sums, upper, 2), (thread & 1) != 0, 1)
    sums = sums.reshape(4, 8, 4).permute(0, 2, 1).reshape(KEYS)
    return sums


@gluon.jit
def _score_span(
    queries, weights, start, stop, position, fetched, pool, exponents, pages, candidates, ordinals,
    ordinal_stride, own_first, stride, RATIO: gl.constexpr, PAGE_KEYS: gl.constexpr,
):  # fmt: skip
    """Scores a program's keys for the adjacent tokens from `start` to `stop` of shared memory.

    `position` and `ordinals` are the first token's, and `fetched` holds the keys at `own_first`.
    """
    visible = (position + stop - start) // RATIO
    page = _find_pages(pages, candidates, own_first + stride, visible, PAGE_KEYS)
    for first in range(own_first, visible, stride):
        keys = _decode_keys(*fetched)
        if first + stride < visible:
            fetched = _fetch_keys(pool, exponents, page, PAGE_KEYS)
            page = _find_pages(pages, candidates, first + 2 * stride, visible, PAGE_KEYS)
        row = ordinals + first
        for token in range(start, stop):
            query = queries.index(token).permute((1, 0))
            dots = gl.zeros([KEYS, HEADS], gl.float32, FP8_PRODUCT)
            dots = hopper.warpgroup_mma(keys, query, dots, use_acc=False, is_async=True)
            weight = weights.index(token).load(gl.SliceLayout(0, FP8_PRODUCT))
            dots = hopper.warpgroup_mma_wait(0, deps=[dots])
            # Twice the ReLU, since an addition has twice the throughput of a maximum.
            score = _sum_heads((dots + gl.abs(dots)) * weight[None, :])
            key = gl.arange(0, KEYS, score.type.layout)
            seen = RATIO * (first + key + 1) <= position + 1 + token - start
            gl.store(row + key, gl.where(seen, vectors.ordered(score), 0))
            row += ordinal_stride


@gluon.jit
def _allocate_queries(TOKENS: gl.constexpr):
    """Returns shared memory for the heads of so many tokens, and for their weights."""
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 8)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    queries = gl.allocate_shared_memory(gl.float8e5, [TOKENS, HEADS, INDEX_DIM], swizzled)
    return queries, gl.allocate_shared_memory(gl.float32, [TOKENS, HEADS], plain)


@gluon.jit
def _query_bytes():
    """Returns the offsets of one token's heads, as i32 [HEADS, INDEX_DIM]."""
    head = gl.arange(0, HEADS, gl.SliceLayout(1, BYTE_ROWS))[:, None]
    return head * INDEX_DIM + gl.arange(0, INDEX_DIM, gl.SliceLayout(0, BYTE_ROWS))[None, :]


@gluon.jit(do_not_specialize=["first_token", "table_stride"])
def fused_score_kernel(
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
    USED_HEADS: gl.constexpr,
    AMONG: gl.constexpr,
    PAGE_KEYS: gl.constexpr,
    RATIO: gl.constexpr,
    TOP_K: gl.constexpr,
    PDL: gl.constexpr,
):
    """Rounds one token's query and scores its keys, with the bits of the two kernels below.

    The programs along the grid's second axis divide the keys. With `candidates`, i32 [T, AMONG], it
    scores only their keys, into adjacent ordinals.
    """
    # The places and the page table were written before the step's first kernel.
    slab_token = gl.program_id(0).to(gl.int64)
    token = first_token + slab_token
    position = gl.load(places + 4 * token, cache_modifier=".cg")
    slot = gl.load(places + 4 * token + 1, cache_modifier=".cg")
    visible, own_first = count_ordinals(position, RATIO, False, AMONG), gl.program_id(1) * KEYS
    if (visible <= TOP_K) | (own_first >= visible):
        if own_first == 0:  # the next kernel counts on this one to have waited
            await_inputs(PDL)
        return
    pages, stride = page_table + slot.to(gl.int64) * table_stride, gl.num_programs(1) * KEYS
    if AMONG:
        await_inputs(PDL)
        candidates += token * AMONG
        position = visible * RATIO - 1  # as if the candidates were all the keys
    page = _find_pages(pages, candidates, own_first, visible, PAGE_KEYS)
    if signs is not None:
        signs = fetch_signs(signs)
        await_copies()
    await_inputs(PDL and not AMONG)

    query = fetch_query(queries, weights + token * weight_stride, cos_sin, token, USED_HEADS)
    fetched = _fetch_keys(pool, exponents, page, PAGE_KEYS)
    debug_barrier()  # or ptxas would put off loading the keys until the query is rounded
    query, weight = round_query(query, signs, USED_HEADS)
    own_query, own_weight = _allocate_queries(1)
    own_query.index(0).store(query)
    own_weight.index(0).store(weight)
    hopper.fence_async_shared()
    debug_barrier()
    _score_span(
        own_query, own_weight, 0, 1, position, fetched, pool, exponents, pages, candidates,
        ordinals + slab_token * ordinal_stride, ordinal_stride, own_first, stride, RATIO, PAGE_KEYS,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["first_token"])
def fp8_query_kernel(
    queries,
    weights,
    cos_sin,
    signs,
    places,
    fp8_queries,
    scaled_weights,
    first_token,
    weight_stride,
    USED_HEADS: gl.constexpr,
    RATIO: gl.constexpr,
    TOP_K: gl.constexpr,
    PDL: gl.constexpr,
):
    """Writes one token's rounded heads and their weights, unless it sees at most TOP_K keys."""
    slab_token = gl.program_id(0).to(gl.int64)
    token = first_token + slab_token
    await_inputs(PDL)
    if (gl.load(places + 4 * token) + 1) // RATIO <= TOP_K:
        return
    if signs is not None:
        signs = fetch_signs(signs)
    query = fetch_query(queries, weights + token * weight_stride, cos_sin, token, USED_HEADS)
    if signs is not None:
        await_copies()
    query, weight = round_query(query, signs, USED_HEADS)
    query = gl.convert_layout(query, BYTE_ROWS)
    gl.store(fp8_queries + slab_token * (HEADS * INDEX_DIM) + _query_bytes(), query)
    gl.store(scaled_weights + slab_token * HEADS + gl.arange(0, HEADS, weight.type.layout), weight)


@gluon.jit(do_not_specialize=["first_token", "slab_tokens", "table_stride"])
def fp8_score_kernel(
    fp8_queries,
    scaled_weights,
    pool,
    exponents,
    places,
    page_table,
    ordinals,
    first_token,
    slab_tokens,
    table_stride,
    ordinal_stride,
    PAGE_KEYS: gl.constexpr,
    RATIO: gl.constexpr,
    TOP_K: gl.constexpr,
    PDL: gl.constexpr,
):
    """Scores the keys of GROUP tokens, from the results of `fp8_query_kernel`.

    The queries stay in shared memory. Each key is decoded once for all of a span's tokens, into the
    registers that feed the tensor cores. The programs along the grid's first axis divide the keys.
    """
    await_inputs(PDL)
    # Later tokens see more keys, so they start first.
    group = (gl.num_programs(1) - 1 - gl.program_id(1)) * GROUP
    own_first, stride = gl.program_id(0) * KEYS, gl.num_programs(0) * KEYS
    places += 4 * (first_token + group)
    # One instruction reduces a whole warp, and leaves the loops' bounds in uniform registers.
    member, members = gl.arange(0, 32, FLAT), gl.minimum(GROUP, slab_tokens - group)
    visibles = (gl.load(places + 4 * member, mask=member < members, other=0) + 1) // RATIO
    slots = gl.load(places + 4 * member + 1, mask=member < members, other=0)
    pending = (visibles > TOP_K) & (visibles > own_first)
    start = gl.min(gl.where(pending, member, GROUP), 0)
    if start == GROUP:
        return

    queries, weights = _allocate_queries(GROUP)
    for token in range(start, members):
        source = fp8_queries + (group + token) * (HEADS * INDEX_DIM) + _query_bytes()
        copy_async(queries.index(token), source)
        source = scaled_weights + (group + token) * HEADS + gl.arange(0, HEADS, FLAT)
        copy_async(weights.index(token), source)
    async_copy.commit_group()
    await_copies()

    while start < GROUP:  # once for each span
        position, slot = gl.load(places + 4 * start), gl.load(places + 4 * start + 1)
        stop = start + gl.sum((pending & (slots == slot)).to(gl.int32), 0)
        pages = page_table + slot.to(gl.int64) * table_stride
        page = _find_pages(pages, None, own_first, (position + stop - start) // RATIO, PAGE_KEYS)
        fetched = _fetch_keys(pool, exponents, page, PAGE_KEYS)
        _score_span(
            queries, weights, start, stop, position, fetched, pool, exponents, pages, None,
            ordinals + (group + start).to(gl.int64) * ordinal_stride, ordinal_stride, own_first,
            stride, RATIO, PAGE_KEYS,
        )  # fmt: skip
        pending &= member >= stop
        start = gl.min(gl.where(pending, member, GROUP), 0)


def score(
    launch: Launcher,
    config: Config,
    inputs: IndexerInputs,
    keys: PagedKV,
    step: Step,
    first_token: int,
    ordinals: Tensor,
) -> None:
    """Does as `indexer.score`, for up to HEADS heads."""
    page_keys = keys.values.shape[1]
    assert page_keys % WARP_KEYS.value == 0
    (tokens, width), weight_stride = ordinals.shape, inputs.weights.stride(0)
    paging = (keys.values, keys.exponents, step.places, step.page_table)
    table_stride, used_heads = step.page_table.stride(0), config.index_heads
    options = {"RATIO": keys.ratio, "TOP_K": config.index_top_k, **launch.registers(REGISTERS)}
    # Tokens with candidates of their own have no keys to share.
    if len(step.places) <= BATCH_INVARIANT_TOKENS or inputs.among:
        # Every program rounds its query again, so only many tokens gain by sharing an SM.
        sharing = 1 if tokens <= 8 else 2 if tokens <= 32 else PROGRAMS_AN_SM
        programs = launch.multiprocessors * sharing
        grid = (tokens, min(width // KEYS.value, max(programs // tokens, 1)))
        operands = (*inputs, *paging, ordinals, first_token, table_stride, weight_stride, width)
        options |= {"USED_HEADS": used_heads, "AMONG": inputs.among, "PAGE_KEYS": page_keys}
        launch(fused_score_kernel, grid, *operands, **options)
        return

    # These fit in the plan's bytes for attention's output, which does not exist yet.
    rounded = (
        launch.empty(tokens, HEADS.value, INDEX_DIM.value, dtype=torch.float8_e5m2),
        launch.empty(tokens, HEADS.value),
    )
    operands = (*inputs[:-1], step.places, *rounded, first_token, weight_stride)
    launch(fp8_query_kernel, (tokens,), *operands, USED_HEADS=used_heads, **options)
    groups = triton.cdiv(tokens, GROUP.value)
    wave = launch.multiprocessors * PROGRAMS_AN_SM
    grid = (_key_splits(wave, groups, width, len(step.places)), groups)
    operands = (*rounded, *paging, ordinals, first_token, tokens, table_stride, width)
    launch(fp8_score_kernel, grid, *operands, PAGE_KEYS=page_keys, **options)


def _key_splits(wave: int, groups: int, width: int, step_tokens: int) -> int:
    """Returns how many programs divide the keys of each group of tokens.

    They fill the GPU once, with a `wave`. A long step, whose `width` is not a graph's upper bound,
    gets many waves of programs with 16 blocks of keys or more, so that the last costs little.
    """
    waves = 2 * ((step_tokens - 1) // 1024)
    return max(1, wave // groups, min(waves * wave // groups, width // (16 * KEYS.value)))
