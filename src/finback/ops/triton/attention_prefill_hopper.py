"""Attention for a step of many tokens on Hopper, in Gluon. `attend_kernel` is its portable twin.

A program stays on its SM and takes one token after another, with all 64 heads. Its four warpgroups
form a pipeline over tiles of 64 KV entries, so that the tensor cores have one tile's products to do
while the next is in its softmax:

1. `_gather` brings a tile into shared memory as f16, and signals `filled`.
2. `_weigh` multiplies it by the queries, runs the online softmax, and signals `weighed`.
3. Two of `_accumulate` each add half of its columns to their accumulators, and signal `emptied`.

Tiles alternate between two *buffers* of shared memory. Each warpgroup counts the tiles that it has
seen, and that count gives a tile's buffer and its barriers' phase.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from finback.ops.triton.attention_inputs import (
    LOG2_E,
    count_entries,
    listed_entries,
    locate_token,
    newest_position,
    window_addresses,
)
from finback.ops.triton.attention_tiles_hopper import (
    HEAD_DIM,
    HEADS,
    PLAIN,
    STRIPS,
    SWIZZLED,
    TILE,
    copy_window,
    entries_layout,
    load_compressed,
    load_cos_sin,
    load_exponents,
    load_pages,
    load_strip,
    pairs_of,
    pool_indices,
    rotate,
    rows_layout,
    store_strip,
)
from finback.ops.triton.primitives import await_inputs, prefetch
from finback.ops.triton.primitives_hopper import copy_async, copy_by_tma, store_by_tma
from finback.ops.triton.rounding import STRIP

BUFFERS = gl.constexpr(2)
# A token's RoPE factors are needed until it is stored, when `_weigh` may be three tokens on.
ROTATIONS = gl.constexpr(4)
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE.value, 16]))
OUTPUTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM.value // 4, 16]))


class Buffers(NamedTuple):
    """The shared memory through which the warpgroups pass tiles. Most of it is by buffer."""

    kv: Any  # f16 [BUFFERS, TILE, HEAD_DIM]
    weights: Any  # f16 [BUFFERS, HEADS, TILE]
    factors: Any  # f32 [2 * BUFFERS, HEADS]: the decay of earlier sums, and the denominators
    rotations: Any  # f32 [2 * ROTATIONS, STRIP / 2]: a token's cosines, and its sines
    filled: Any
    weighed: Any
    emptied: Any


@gluon.jit
def _signal(barrier):
    """Arrives once at a barrier, when the whole warpgroup has come this far."""
    tl.debug_barrier()
    mbarrier.arrive(barrier)


@gluon.jit
def _halves(x):
    """Splits [rows, n] into its left and right columns, which stay in their registers."""
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def _copy_rotated_strip(tile, sources, index):
    """Starts to copy the last strip of the entries at `index`, which the pool holds as f16."""
    HALVES: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    first = sources.pool + index[:, None] * (HEAD_DIM + STRIP) + HEAD_DIM - STRIP
    first = gl.convert_layout(first.to(gl.pointer_type(gl.float16)), HALVES, assert_trivial=True)
    copy_async(
        tile.slice(HEAD_DIM - STRIP, STRIP, dim=1),
        gl.multiple_of(first, (16, 16)) + gl.arange(0, STRIP, gl.SliceLayout(0, HALVES))[None, :],
    )


@gluon.jit
def _gather(buffers, fresh, sources, table_stride, tokens, SHAPE: gl.constexpr):
    """Fills the buffers with each token's window KV, and then its compressed KV."""
    FP4: gl.constexpr = SHAPE.fp4
    CODED_STRIPS: gl.constexpr = STRIPS if FP4 else STRIPS - 1
    kv, filled, emptied = buffers.kv, buffers.filled, buffers.emptied
    nth, seen = gl.arange(0, TILE, entries_layout(4)), 0
    for number in range(gl.program_id(0), tokens, gl.num_programs(0)):
        token = gl.cast(number, gl.int64)
        place = locate_token(sources, token)
        position, slot, start, _ = place
        window_length, count = count_entries(place, SHAPE)
        if SHAPE.ratio:
            entry = listed_entries(sources, token, nth, count, SHAPE)
            next_entry = listed_entries(sources, token, TILE + nth, count, SHAPE)

        for first in range(0, window_length, TILE):
            buffer, oldest = seen % BUFFERS, newest_position(place, SHAPE) - first - (TILE - 1)
            mbarrier.wait(emptied.index(buffer), (seen // BUFFERS & 1) ^ 1)
            if (oldest >= start) & (first + TILE <= window_length):
                tl.debug_barrier()  # or a late warp could miss its phase of `emptied`
                mbarrier.expect(filled.index(buffer), 2 * TILE * HEAD_DIM)
                copy_by_tma(
                    fresh, [number + oldest - position, 0], filled.index(buffer), kv.index(buffer)
                )
            else:
                age = first + gl.arange(0, TILE, gl.SliceLayout(1, rows_layout(4)))
                addresses = window_addresses(sources, token, place, age, window_length, SHAPE)
                copy_window(kv.index(buffer), addresses)
                async_copy.mbarrier_arrive(filled.index(buffer))
                _signal(filled.index(buffer))
            seen += 1

        if SHAPE.ratio:
            pages = sources.page_table + slot * table_stride
            # An entry takes three dependent loads, which run one, two and three tiles ahead.
            index = pool_indices(load_pages(pages, entry, SHAPE), entry, SHAPE)
            entry, page = next_entry, load_pages(pages, next_entry, SHAPE)
            next_entry = listed_entries(sources, token, 2 * TILE + nth, count, SHAPE)
            strips, exponents = load_compressed(sources, index, count > 0, FP4, CODED_STRIPS)
            for first in range(0, count, TILE):
                buffer, more = seen % BUFFERS, first + TILE < count
                mbarrier.wait(emptied.index(buffer), (seen // BUFFERS & 1) ^ 1)
                if not FP4:
                    _copy_rotated_strip(kv.index(buffer), sources, index)
                    async_copy.mbarrier_arrive(filled.index(buffer))
                index, following = pool_indices(page, entry, SHAPE), ()
                for strip in gl.static_range(CODED_STRIPS):
                    store_strip(kv.index(buffer), strips[strip], exponents, strip, FP4)
                    following += (load_strip(sources, index, more, strip, FP4),)
                _signal(filled.index(buffer))
                strips, exponents = following, load_exponents(sources, index, more, FP4)
                entry, page = next_entry, load_pages(pages, next_entry, SHAPE)
                next_entry = listed_entries(sources, token, first + 3 * TILE + nth, count, SHAPE)
                seen += 1


@gluon.jit
def _request_query(descriptor, query, arrived, token, wanted):
    mbarrier.expect(arrived, 2 * HEADS * HEAD_DIM, pred=wanted)
    copy_by_tma(descriptor, [token * HEADS, 0], arrived, query, wanted)


@gluon.jit
def _multiply(query, keys):
    scores = gl.zeros((HEADS, TILE), gl.float32, SCORES)
    return hopper.warpgroup_mma(query, keys.permute((1, 0)), scores, use_acc=False)


@gluon.jit
def _rotate(strip, rotations, done, SIGN: gl.constexpr):
    """Applies RoPE to a strip of the program's token number `done`, or undoes it (SIGN -1)."""
    first, pair = 2 * (done % ROTATIONS), pairs_of(strip)
    cos = rotations.index(first).load(pair.type.layout)
    sin = rotations.index(first + 1).load(pair.type.layout)
    return rotate(strip, cos, SIGN * sin)


@gluon.jit
def _prepare_query(query, rotations, done, eps, NORM: gl.constexpr):
    """Applies RoPE to the queries, and returns a factor for each head's scores."""
    rotated = query.slice(HEAD_DIM - STRIP, STRIP, dim=1)
    rotated.store(_rotate(rotated.load(SCORES).to(gl.float32), rotations, done, 1).to(gl.float16))
    hopper.fence_async_shared()
    tl.debug_barrier()
    if NORM:  # the tensor cores are idle now, so the norms come from the Gram matrix's diagonal
        head = gl.arange(0, HEADS, gl.SliceLayout(1, SCORES))[:, None]
        is_diagonal = head == gl.arange(0, HEADS, gl.SliceLayout(0, SCORES))[None, :]
        squares = gl.sum(gl.where(is_diagonal, _multiply(query, query), 0.0), 1)
        return gl.rsqrt(squares + eps * HEAD_DIM) * LOG2_E
    else:
        return gl.full((HEADS,), HEAD_DIM**-0.5 * LOG2_E, gl.float32, gl.SliceLayout(1, SCORES))


@gluon.jit
def _weigh(
    buffers, query, arrived, descriptor, queries, sinks, cos_sin, sources, tokens, eps,
    SHAPE: gl.constexpr,
):  # fmt: skip
    """Turns each tile into its softmax weights, and a factor that rescales the earlier sums.

    With a token's last tile it also gives the softmax's denominators.
    """
    kv, weights, factors, rotations, filled, weighed, _ = buffers
    sink = gl.load(sinks + gl.arange(0, HEADS, gl.SliceLayout(1, SCORES))) * LOG2_E
    column = gl.arange(0, TILE, gl.SliceLayout(0, SCORES))[None, :]
    zeros = gl.zeros((HEADS, TILE), gl.float32, SCORES)
    _request_query(descriptor, query, arrived, gl.program_id(0), True)
    # A token's small inputs are loaded a token ahead, as loads wait long behind the large copies.
    pair = gl.arange(0, STRIP // 2, gl.BlockedLayout([1], [32], [4], [0]))
    cos, sin = load_cos_sin(cos_sin, gl.program_id(0), pair)
    place, seen, done = locate_token(sources, gl.program_id(0)), 0, 0
    for token in range(gl.program_id(0), tokens, gl.num_programs(0)):
        following = token + gl.num_programs(0)
        rotations.index(2 * (done % ROTATIONS)).store(cos)
        rotations.index(2 * (done % ROTATIONS) + 1).store(sin)
        window_length, count = count_entries(place, SHAPE)
        window_tiles = gl.cdiv(window_length, TILE)
        tiles = window_tiles + gl.cdiv(count, TILE)
        mbarrier.wait(arrived, done & 1)
        scale = _prepare_query(query, rotations, done, eps, SHAPE.query_norm)
        # The softmax starts from the sink, which adds to the denominator and has no value.
        running_max, totals = sink, _thread_sums(gl.where(column == 0, 1.0, zeros))
        for tile in range(tiles):
            if (tile == gl.maximum(tiles - 3, 0)) & (following < tokens):
                prefetch(queries + following.to(gl.int64) * HEADS * HEAD_DIM, 2 * HEADS * HEAD_DIM)
            buffer = seen % BUFFERS
            mbarrier.wait(filled.index(buffer), seen // BUFFERS & 1)
            hopper.fence_async_shared()
            if tile == 0:
                cos, sin = load_cos_sin(cos_sin, gl.minimum(following, tokens - 1), pair)
                place = locate_token(sources, gl.minimum(following, tokens - 1))
            scores = _multiply(query, kv.index(buffer))
            if tile == tiles - 1:
                tl.debug_barrier()
                _request_query(descriptor, query, arrived, following, following < tokens)

            end = gl.where(tile < window_tiles, window_length, count + window_tiles * TILE)
            left = end - tile * TILE
            if left < TILE:
                scores = gl.where(column < left, scores, float("-inf"))
            new_max = gl.maximum(running_max, gl.max(scores, 1) * scale)
            weight = gl.exp2(scores * scale[:, None] - new_max[:, None])
            decay, running_max = gl.exp2(running_max - new_max), new_max
            weights.index(buffer).store(weight.to(gl.float16))
            factors.index(2 * buffer).store(decay)
            BY_HEAD: gl.constexpr = gl.SliceLayout(1, totals.type.layout)
            by_head = gl.convert_layout(decay, BY_HEAD, assert_trivial=True)
            totals = totals * by_head[:, None] + _thread_sums(weight)
            if tile == tiles - 1:
                factors.index(2 * buffer + 1).store(gl.sum(totals, 1))
            hopper.fence_async_shared()
            _signal(weighed.index(buffer))
            seen += 1
        done += 1


@gluon.jit
def _thread_sums(x):
    """Sums the columns of SCORES that each thread holds: [HEADS, TILE] -> [HEADS, 4]."""
    return gl.sum(gl.sum(x.reshape(HEADS, TILE // 8, 4, 2), 3), 1)


@gluon.jit
def _accumulate(buffers, staging, out, sources, tokens, SHAPE: gl.constexpr, FIRST: gl.constexpr):
    """Sums the weighted KV entries' half from column FIRST on, and stores each token's result."""
    kv, weights, factors, rotations, _, weighed, emptied = buffers
    WIDTH: gl.constexpr = HEAD_DIM // 4
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, OUTPUTS)
    seen, done = 0, 0
    for token in range(gl.program_id(0), tokens, gl.num_programs(0)):
        # Not loaded a token ahead: Triton 3.6 drops a carried value that only bounds an inner loop.
        window_length, count = count_entries(locate_token(sources, token), SHAPE)
        left = gl.zeros((HEADS, WIDTH), gl.float32, OUTPUTS)
        right, total = gl.zeros_like(left), gl.zeros((HEADS,), gl.float32, BY_HEAD)
        for _tile in range(gl.cdiv(window_length, TILE) + gl.cdiv(count, TILE)):
            buffer = seen % BUFFERS
            mbarrier.wait(weighed.index(buffer), seen // BUFFERS & 1)
            decay = factors.index(2 * buffer).load(BY_HEAD)[:, None]
            total = factors.index(2 * buffer + 1).load(BY_HEAD)
            weight, tile = weights.index(buffer), kv.index(buffer)
            left, right = left * decay, right * decay
            left = hopper.warpgroup_mma(
                weight, tile.slice(FIRST, WIDTH, dim=1), left, is_async=True
            )
            right = hopper.warpgroup_mma(
                weight, tile.slice(FIRST + WIDTH, WIDTH, dim=1), right, is_async=True
            )
            left, right = hopper.warpgroup_mma_wait(0, deps=[left, right])
            _signal(emptied.index(buffer))
            seen += 1

        inverse = (1 / total)[:, None]
        strips = _halves(left * inverse) + _halves(right * inverse)
        for strip in gl.static_range(len(strips)):
            values = strips[strip]
            if FIRST + strip * STRIP == HEAD_DIM - STRIP:
                values = _rotate(values, rotations, done, -1)
            tma.store_wait(0)
            tl.debug_barrier()
            staging.store(values.to(gl.float16))
            hopper.fence_async_shared()
            tl.debug_barrier()
            store_by_tma(out, [token * HEADS, FIRST + strip * STRIP], staging)
        done += 1
    tma.store_wait(0)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, (COUNT, 1), mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["table_stride", "tokens"])
def attend_hopper_kernel(
    descriptor, fresh, out, queries, sinks, cos_sin, sources, table_stride, tokens, eps,
    SHAPE: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """Attends for every `num_programs`-th token.

    The first three arguments are TMA descriptors: of a token's `queries`, of a tile of the step's
    window KV, and of a strip of a token's result, f16 [T * HEADS, HEAD_DIM].
    """
    query = gl.allocate_shared_memory(gl.float16, (HEADS, HEAD_DIM), SWIZZLED)
    staging = gl.allocate_shared_memory(gl.float16, (2, HEADS, STRIP), SWIZZLED)
    kv = gl.allocate_shared_memory(gl.float16, (BUFFERS, TILE, HEAD_DIM), SWIZZLED)
    weights = gl.allocate_shared_memory(gl.float16, (BUFFERS, HEADS, TILE), SWIZZLED)
    factors = gl.allocate_shared_memory(gl.float32, (2 * BUFFERS, HEADS), PLAIN)
    rotations = gl.allocate_shared_memory(gl.float32, (2 * ROTATIONS, STRIP // 2), PLAIN)
    arrived, filled = _barriers(1, 1).index(0), _barriers(BUFFERS, 1)
    weighed, emptied = _barriers(BUFFERS, 1), _barriers(BUFFERS, 2)
    hopper.fence_async_shared()
    await_inputs(PDL)
    buffers = Buffers(kv, weights, factors, rotations, filled, weighed, emptied)
    gl.warp_specialize(
        [
            (_weigh, (buffers, query, arrived, descriptor, queries, sinks, cos_sin, sources, tokens,
                      eps, SHAPE)),
            (_accumulate, (buffers, staging.index(0), out, sources, tokens, SHAPE,
                           gl.constexpr(0))),
            (_accumulate, (buffers, staging.index(1), out, sources, tokens, SHAPE, HEAD_DIM // 2)),
            (_gather, (buffers, fresh, sources, table_stride, tokens, SHAPE)),
        ],
        [4, 4, 4],
        [160, 160, 104],  # registers, which leave 88 for `_weigh`
    )  # fmt: skip
