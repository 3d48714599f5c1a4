"""Split-KV attention for a step of few tokens on Hopper, in Gluon. `attend_kernel` is its twin.

A program takes one token and block of heads. Its products are transposed, with the heads along N,
so a block may be as small as 8 heads. No sum depends on the size of the block, on the warps or on
which program takes a split, so all of those may follow the size of the step.

Every layer of a decode waits for this kernel. So a program fetches the KV entries that earlier
steps wrote while the kernel before it still runs.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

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
    load_pages,
    pairs_of,
    pool_indices,
    rotate,
    rows_layout,
    store_strip,
)
from finback.ops.triton.primitives import await_inputs, prefetch
from finback.ops.triton.rounding import STRIP, V41_KV_BLOCK

PREFETCHED_PAGES = gl.constexpr(128)  # the longest context whose whole pool is worth prefetching


@gluon.jit
def _copy_window_again(tile, sources, token, place, first, length, SHAPE: gl.constexpr):
    """Starts to copy those parts of a tile of the window KV that hold entries from this step."""
    PART: gl.constexpr = 4 * gl.num_warps()  # rows
    newest, start = newest_position(place, SHAPE), place[2]
    for part in gl.static_range(0, TILE, PART):
        if newest - gl.minimum(first + part, length - 1) >= start:
            age = first + part + gl.arange(0, PART, gl.SliceLayout(1, rows_layout(gl.num_warps())))
            addresses = window_addresses(sources, token, place, age, length, SHAPE)
            copy_window(tile.slice(part, PART), addresses)


@gluon.jit
def _finish_copies():
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _prefetch_pool(sources, pages, position, first, STRIDE: gl.constexpr, SHAPE: gl.constexpr):
    """Prefetches every STRIDE-th page of a short context, before its top k are known."""
    ENTRY_BYTES: gl.constexpr = HEAD_DIM // 2 if SHAPE.fp4 else HEAD_DIM + STRIP
    BLOCKS: gl.constexpr = HEAD_DIM // V41_KV_BLOCK if SHAPE.fp4 else STRIPS
    last = position // (SHAPE.ratio * SHAPE.page_entries)
    if last < PREFETCHED_PAGES:
        found = ()
        for skip in gl.static_range(0, PREFETCHED_PAGES, STRIDE):
            found += (gl.load(pages + gl.minimum(first + skip, last), cache_modifier=".cg"),)
        for turn in gl.static_range(len(found)):
            if first + turn * STRIDE <= last:
                index = found[turn].to(gl.int64) * SHAPE.page_entries
                prefetch(sources.pool + index * ENTRY_BYTES, SHAPE.page_entries * ENTRY_BYTES)
                prefetch(sources.exponents + index * BLOCKS, SHAPE.page_entries * BLOCKS)


@gluon.jit
def _store_compressed(tile, loaded, FP4: gl.constexpr):
    strips, exponents = loaded
    for strip in gl.static_range(STRIPS):
        store_strip(tile, strips[strip], exponents, strip, FP4)


@gluon.jit
def _load_query(first):
    strips = ()
    for strip in gl.static_range(STRIPS):
        strips += (gl.load(first + strip * STRIP),)
    return strips


@gluon.jit
def _store_query(query, strips, cos, sin):
    """Stores the queries after RoPE, and returns their squares summed over the strips."""
    squares = gl.zeros_like(strips[0], dtype=gl.float32)
    for strip in gl.static_range(STRIPS):
        values = strips[strip].to(gl.float32)
        squares = gl.fma(values, values, squares)
        stored = rotate(values, cos, sin).to(gl.float16) if strip == STRIPS - 1 else strips[strip]
        query.slice(strip * STRIP, STRIP, dim=1).store(stored)
    return gl.sum(squares, 1)


@gluon.jit
def _publish():
    """Makes what the program has stored in shared memory visible to its products."""
    hopper.fence_async_shared()
    tl.debug_barrier()


@gluon.jit
def _store_partials(tile, result, partials, split, SPLITS: gl.constexpr):
    """Stores a split's result, f16 [HEAD_DIM, heads], which it transposes through `tile`."""
    HEAD_BLOCK: gl.constexpr = result.shape[1]
    WHOLE_ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [gl.num_warps(), 1], [1, 0])
    row = gl.program_id(0).to(gl.int64) * HEAD_BLOCK
    row += gl.arange(0, HEAD_BLOCK, gl.SliceLayout(1, WHOLE_ROWS))[:, None]
    column = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, WHOLE_ROWS))[None, :]
    tl.debug_barrier()
    tile.slice(0, HEAD_BLOCK).store(result.permute(1, 0))
    gl.store(
        partials + (row * SPLITS + split) * HEAD_DIM + column,
        tile.slice(0, HEAD_BLOCK).load(WHOLE_ROWS),
    )


@gluon.jit
def _opaque_zero():
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _following(number, tiles, SPLITS: gl.constexpr):
    """Returns the tile that a program takes after this one, or `tiles` if there is none."""
    next_split = number % SPLITS + gl.num_programs(1)
    next_split = gl.where(next_split < SPLITS, next_split, tiles)
    following = gl.where(number + SPLITS < tiles, number + SPLITS, next_split)
    return gl.where(number < tiles, gl.minimum(following, tiles), tiles)


@gluon.jit(do_not_specialize=["table_stride"])
def attend_split_hopper_kernel(
    queries, sinks, cos_sin, sources, partials, lse, table_stride, eps,
    SHAPE: gl.constexpr, HEAD_BLOCK: gl.constexpr, WINDOW_TILES: gl.constexpr, SPLITS: gl.constexpr,
    IN_TURN: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """Computes the splits of `attend_kernel`, on a grid of (T * head blocks, SPLITS).

    With IN_TURN the grid may have fewer columns, though one for each tile of the window. A program
    then takes several splits, one after another.
    """
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = rows_layout(WARPS)
    SCORES: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, WARPS // 4], [16, HEAD_BLOCK * 4 // WARPS, 16]
    )
    OUTPUTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, HEAD_BLOCK, 16])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, ROWS)
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, OUTPUTS)
    HEAD_BLOCKS: gl.constexpr = HEADS // HEAD_BLOCK
    # Whether no split has more than one tile, and whether no program has.
    ONE_EACH: gl.constexpr = not SHAPE.ratio or (
        SHAPE.top_k > 0 and SHAPE.top_k <= (SPLITS - WINDOW_TILES) * TILE
    )
    ONE_TILE: gl.constexpr = not SHAPE.ratio or (ONE_EACH and not IN_TURN)
    one_tile = gl.allocate_shared_memory(gl.float16, (1, TILE, HEAD_DIM), SWIZZLED)
    one_query = gl.allocate_shared_memory(gl.float16, (1, HEAD_BLOCK, HEAD_DIM), SWIZZLED)
    tile, query = one_tile.index(0), one_query.index(0)
    weights = gl.allocate_shared_memory(gl.float16, (HEAD_BLOCK, TILE), SWIZZLED)
    decays = gl.allocate_shared_memory(gl.float32, (HEAD_BLOCK,), PLAIN)
    inverses = gl.allocate_shared_memory(gl.float32, (HEAD_BLOCK,), PLAIN)
    token, number = (gl.program_id(0) // HEAD_BLOCKS).to(gl.int64), gl.program_id(1)
    head = gl.program_id(0) % HEAD_BLOCKS * HEAD_BLOCK + gl.arange(0, HEAD_BLOCK, BY_ROW)
    row, column = token * HEADS + head, gl.arange(0, STRIP, gl.SliceLayout(0, ROWS))[None, :]
    first_query = queries + row[:, None] * HEAD_DIM + column
    sink = gl.load(sinks + head) * LOG2_E
    cos, sin = load_cos_sin(cos_sin, token, pairs_of(first_query))
    place = locate_token(sources, token)
    length, count = count_entries(place, SHAPE)
    tiles = WINDOW_TILES + gl.cdiv(count, TILE)
    if number >= tiles:
        return
    pages = sources.page_table + place[1] * table_stride
    # Tile `number` holds entries number * TILE + nth of the list of compressed KV.
    nth = gl.arange(0, TILE, entries_layout(WARPS)) - WINDOW_TILES * TILE
    following = tiles if ONE_TILE else _following(number, tiles, SPLITS)

    # The first tile and the queries go to shared memory, each as early as it may be read.
    if not SHAPE.ratio or number < WINDOW_TILES:
        # This step's own entries may not be written yet, and are copied again.
        age = number * TILE + gl.arange(0, TILE, BY_ROW)
        copy_window(tile, window_addresses(sources, token, place, age, length, SHAPE))
        _finish_copies()
        await_inputs(PDL)
        strips = _load_query(first_query)
        _copy_window_again(tile, sources, token, place, number * TILE, length, SHAPE)
        squares = _store_query(query, strips, cos, sin)
        _finish_copies()
    elif SHAPE.top_k:
        if not IN_TURN:
            first = (number - WINDOW_TILES) * HEAD_BLOCKS + gl.program_id(0) % HEAD_BLOCKS
            _prefetch_pool(
                sources, pages, place[0], first, (SPLITS - WINDOW_TILES) * HEAD_BLOCKS, SHAPE
            )
        await_inputs(PDL)
        entry = listed_entries(sources, token, number * TILE + nth, count, SHAPE)
        strips = _load_query(first_query)
        index = pool_indices(load_pages(pages, entry, SHAPE), entry, SHAPE)
        loaded = load_compressed(sources, index, True, SHAPE.fp4)
        squares = _store_query(query, strips, cos, sin)
        _store_compressed(tile, loaded, SHAPE.fp4)
    else:
        entry = listed_entries(sources, token, number * TILE + nth, count, SHAPE)
        index = pool_indices(load_pages(pages, entry, SHAPE), entry, SHAPE)
        if gl.minimum((number + 1 - WINDOW_TILES) * TILE, count) > place[2] // SHAPE.ratio:
            await_inputs(PDL)  # this step completes one of the tile's entries
        _store_compressed(tile, load_compressed(sources, index, True, SHAPE.fp4), SHAPE.fp4)
        await_inputs(PDL)
        squares = _store_query(query, _load_query(first_query), cos, sin)
    if not ONE_TILE:
        next_entry = listed_entries(sources, token, following * TILE + nth, count, SHAPE)
    if SHAPE.query_norm:
        scale = gl.rsqrt(squares + eps * HEAD_DIM) * LOG2_E
    else:
        scale = gl.full_like(sink, HEAD_DIM**-0.5 * LOG2_E)

    # The first split starts from the sink, which adds to the denominator and has no value.
    running_max, total = gl.where(number == 0, sink, -1e30), gl.zeros_like(sink) + (number == 0)
    acc = gl.zeros((HEAD_DIM, HEAD_BLOCK), gl.float32, OUTPUTS)
    while number < tiles:
        # Knowing these addresses, the compiler would hoist and spill 96 MMA descriptors.
        zero = 0 if ONE_TILE else _opaque_zero()
        kv, q = one_tile.index(zero), one_query.index(zero)
        _publish()
        if not ONE_TILE:
            next_page = load_pages(pages, next_entry, SHAPE)
        scores = gl.zeros((TILE, HEAD_BLOCK), gl.float32, SCORES)
        scores = hopper.warpgroup_mma(kv, q.permute((1, 0)), scores, use_acc=False)
        scores = gl.convert_layout(scores.permute(1, 0), ROWS)
        end = gl.where(number < WINDOW_TILES, length, count + WINDOW_TILES * TILE)
        present = end - number * TILE
        scores = gl.where(column < present, scores * scale[:, None], float("-inf"))
        new_max = gl.maximum(running_max, gl.max(scores, 1))
        weight, decay = gl.exp2(scores - new_max[:, None]), gl.exp2(running_max - new_max)
        weights.store(weight.to(gl.float16))
        # A split of the window may have no entries.
        running_max, total = new_max, gl.maximum(gl.fma(total, decay, gl.sum(weight, 1)), 1e-30)
        inverses.store(1 / total)
        if not ONE_EACH:
            decays.store(decay)
        _publish()
        if not ONE_TILE:
            # Issued any sooner, these loads would hold up the fence in `_publish`.
            next_index = pool_indices(next_page, next_entry, SHAPE)
            ahead = load_compressed(sources, next_index, following < tiles, SHAPE.fp4)
            after = _following(following, tiles, SPLITS)
            next_entry = listed_entries(sources, token, after * TILE + nth, count, SHAPE)
        values, by_entry = kv.permute((1, 0)), weights.permute((1, 0))
        if ONE_EACH:
            acc = hopper.warpgroup_mma(values, by_entry, gl.zeros_like(acc), use_acc=False)
        else:
            if number >= SPLITS:
                acc *= decays.load(BY_COLUMN)[None, :]
            acc = hopper.warpgroup_mma(values, by_entry, acc, use_acc=number >= SPLITS)

        if ONE_EACH or number + SPLITS >= tiles:
            result = (acc * inverses.load(BY_COLUMN)[None, :]).to(gl.float16)
            _store_partials(kv, result, partials, number % SPLITS, SPLITS)
            gl.store(lse + row * SPLITS + number % SPLITS, running_max + gl.log2(total))
            running_max, total = gl.full_like(sink, -1e30), gl.zeros_like(sink)
        number = following
        if not ONE_TILE:
            following = after
            if number < tiles:
                tl.debug_barrier()
                _store_compressed(kv, ahead, SHAPE.fp4)
