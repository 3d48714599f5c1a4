"""The indexer's top-k on Hopper: a radix select, in Gluon. `topk.topk_kernel` is its twin.

It counts digits with atomics in shared memory, which only inline PTX can express. Ordinals are read
a *sweep* at a time, of which each warp takes 512 adjacent ones. Other tensors are [warps, 32], with
one value for each thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import debug_barrier  # Gluon's own name for it varies by version

from finback.ops.triton.candidates import count_ordinals
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.primitives_hopper import ptx

DIGIT_BITS = gl.constexpr(11)
BINS = gl.constexpr(2**11)
WARP_ORDINALS = gl.constexpr(512)

# Shared memory holds the histogram and a bin for all other ordinals, and then these, in bytes.
FOUND = gl.constexpr(4 * (BINS + 1))
WARP_TOTALS = gl.constexpr(4 * (BINS + 32))
# Whole kilobytes, or Triton's own shared memory after it would lose its alignment.
DECLARATION = gl.constexpr("{.shared .align 1024 .b32 table[2304]; mov.u32 $0, table;}")


@gluon.jit
def _add(a, b):
    return a + b


@gluon.jit
def _grid(COLUMNS: gl.constexpr, ADJACENT: gl.constexpr):
    """Returns the row and column numbers of [warps, COLUMNS], with ADJACENT columns a thread."""
    layout: gl.constexpr = gl.BlockedLayout([1, ADJACENT], [1, 32], [gl.num_warps(), 1], [1, 0])
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, layout))
    return warp[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _for_each_thread(x):
    """Gives [warps, 32] the one layout that such tensors share here. No value moves."""
    _, lane = _grid(32, 1)
    return gl.convert_layout(x, lane.type.layout, assert_trivial=True)


@gluon.jit
def _load_sweep(ordinals, first, count):
    """Loads whole vectors of 16 ordinals from `first` on, with zeros past `count`."""
    warp, column = _grid(WARP_ORDINALS, 4)
    entry = warp * WARP_ORDINALS + column
    return gl.load(ordinals + first + entry, mask=entry < gl.cdiv(count, 16) * 16 - first, other=0)


@gluon.jit
def _prefix_sums(table, x):
    """Returns the sum of `x` over the threads before each, and over all.

    There must be a barrier between two calls.
    """
    warp, lane = _grid(32, 1)
    ptx("st.shared.b32 [$1], $2;", (table + WARP_TOTALS + 4 * warp, gl.sum(x, 1)[:, None]))
    within = gl.associative_scan(x, 1, _add) - x
    debug_barrier()
    totals = ptx("ld.shared.b32 $0, [$1];", (table + WARP_TOTALS + 4 * lane,))
    totals, _ = gl.broadcast(gl.where(lane < gl.num_warps(), totals, 0), x)
    return within + gl.sum(gl.where(lane < warp, totals, 0), 1)[:, None], gl.sum(totals, 1)[:, None]


@gluon.jit
def _take_counts(table):
    """Returns the histogram's bins and their counts, as i32 [warps, 32, n], and clears it."""
    WARPS: gl.constexpr = gl.num_warps()
    OWN: gl.constexpr = BINS // (32 * WARPS)
    gl.static_assert(OWN % 4 == 0)
    warp, column = _grid(32 * OWN, OWN)
    digit = warp * (32 * OWN) + column
    counts = gl.inline_asm_elementwise(
        "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4]; st.shared.v4.b32 [$4], {0, 0, 0, 0};",
        "=&r,=&r,=&r,=&r,r,r,r,r",
        [table + 4 * digit],
        gl.int32,
        False,
        4,
    )
    return digit.reshape(WARPS, 32, OWN), counts.reshape(WARPS, 32, OWN)


@gluon.jit
def _find_bin(table, wanted):
    """Finds the bin at which the histogram's running sum reaches `wanted`, and clears them all.

    Returns the bin, how many are wanted from it, and whether those are all that it holds.
    """
    digit, counts = _take_counts(table)
    totals = gl.sum(counts, 2)
    before, _ = _prefix_sums(table, _for_each_thread(totals))
    before = gl.convert_layout(before, totals.type.layout, assert_trivial=True)[:, :, None]
    left = wanted - before - (gl.associative_scan(counts, 2, _add) - counts)
    # One thread finds it, and tells the others all three in one word.
    found = (digit << 20) | (left << 1) | (left == counts).to(gl.int32)
    found = gl.max(gl.where((left > 0) & (left <= counts), found, 0).to(gl.uint32), 2)
    ptx("{.reg .pred p; setp.ne.b32 p, $2, 0; @p st.shared.b32 [$1], $2;}", (table + FOUND, found))
    debug_barrier()
    found = ptx("ld.shared.b32 $0, [$1];", (table + FOUND,))
    return found >> 20, (found & 0xFFFFF) >> 1, (found & 1) != 0


@gluon.jit
def _as_bits(marks):
    """Turns a sweep of booleans into a bit mask for each thread, of 16 adjacent entries."""
    _, column = _grid(WARP_ORDINALS, 4)
    # A thread holds four adjacent entries of each quarter of its warp's.
    bits = gl.where(marks, 1 << (column // 128 * 4 + column % 4), 0)
    bits = _for_each_thread(gl.sum(gl.sum(bits.reshape(gl.num_warps(), 4, 32, 4), 3), 1))
    _, lane = _grid(32, 1)
    mask = gl.zeros_like(bits)
    for i in gl.static_range(4):
        theirs = ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", (bits, lane % 8 * 4 + i))
        mask |= ((theirs >> lane // 8 * 4) & 15) << 4 * i
    return mask


@gluon.jit
def _count_bits(mask):
    return ptx("popc.b32 $0, $1;", (mask,))


@gluon.jit
def _first_bits(mask, count):
    """Keeps only the lowest `count` of the set bits of each mask."""
    rest = mask
    for i in range(16):
        rest = gl.where(i < count, rest & (rest - 1), rest)
    return mask ^ rest


@gluon.jit
def _store_entries(out, first, mask):
    """Stores `first` plus the number of each set bit of a thread's mask, from its `out` on."""
    gl.inline_asm_elementwise(
        """{.reg .pred p; .reg .b32 rest, entry; .reg .b64 place;
        brev.b32 rest, $3; mov.b64 place, $1;
        setp.eq.b32 p, rest, 0; @p bra DONE;
        NEXT: bfind.shiftamt.u32 entry, rest;
        shr.u32 $0, 0x80000000, entry; xor.b32 rest, rest, $0;
        add.s32 entry, entry, $2; st.global.b32 [place], entry; add.s64 place, place, 4;
        setp.ne.b32 p, rest, 0; @p bra NEXT;
        DONE:}""",
        "=&r,l,r,r",
        [out.to(gl.int64), first, mask],
        gl.int32,
        False,
        1,
    )


@gluon.jit(do_not_specialize_on_alignment=["topk_indices"])
def radix_topk_kernel(
    ordinals,
    places,
    topk_indices,
    ordinal_stride,
    RATIO: gl.constexpr,
    OF_BLOCKS: gl.constexpr,
    AMONG: gl.constexpr,
    TOP_K: gl.constexpr,
    PDL: gl.constexpr,
):
    """Selects one token's top-k entries.

    Each round counts the next digit of the ordinals that match the threshold so far. Two rounds
    usually part the winners from the rest, and three fix all 32 bits.
    """
    SWEEP: gl.constexpr = gl.num_warps() * WARP_ORDINALS
    token = gl.program_id(0).to(gl.int64)
    # The places were written before the step's first kernel.
    count = count_ordinals(
        gl.load(places + 4 * token, cache_modifier=".cg"), RATIO, OF_BLOCKS, AMONG
    )
    ordinals, topk_indices = ordinals + token * ordinal_stride, topk_indices + token * TOP_K
    table = gl.inline_asm_elementwise(DECLARATION, "=r", [], gl.int32, False, 1)
    _take_counts(table)
    debug_barrier()
    warp, lane = _grid(32, 1)
    thread = 32 * warp + lane
    # This scalar differs between warps, so a branch on it must hold no barrier.
    code: gl.constexpr = "mov.u32 $0, %tid.x; shfl.sync.idx.b32 $0, $0, 0, 31, -1;"
    warp_first = gl.inline_asm_elementwise(code, "=r", [], gl.int32, False, 1) * (
        WARP_ORDINALS // 32
    )
    await_inputs(PDL)
    if count <= TOP_K:
        for first in range(0, count, 32 * gl.num_warps()):
            gl.store(topk_indices + first + thread, first + thread, mask=first + thread < count)
        return

    held = _load_sweep(ordinals, 0, count)  # the first sweep stays in registers
    # Digits count down from `highest`, so that the best ordinals fall in the first bins.
    highest, shift = gl.to_tensor(0xFFFFFFFF), gl.to_tensor(32).to(gl.uint32)
    wanted, parted = gl.to_tensor(TOP_K), gl.to_tensor(False)
    while (shift > 0) & ~parted:
        shift -= gl.minimum(shift, DIGIT_BITS)
        sweep = held
        for first in range(warp_first, count, SWEEP):
            digits = gl.minimum((highest - sweep) >> shift, BINS)
            if first + SWEEP < count:
                sweep = _load_sweep(ordinals, first - warp_first + SWEEP, count)
            ptx("red.shared.add.u32 [$1], 1;", (table + 4 * digits.to(gl.int32),))
        debug_barrier()
        digit, wanted, parted = _find_bin(table, wanted)
        highest -= digit.to(gl.uint32) << shift

    threshold, listed, tied = highest >> shift << shift, gl.zeros_like(warp), gl.zeros_like(warp)
    sweep = held
    for first in range(0, count, SWEEP):
        winners = gl.zeros_like(thread)
        if first + warp_first < count:
            winners = _as_bits(sweep >= threshold)
        if not parted:  # only the first ties at the threshold win
            ties = _as_bits(sweep == threshold)
            before, total = _prefix_sums(table, _count_bits(ties))
            winners ^= ties ^ _first_bits(ties, wanted - tied - before)
            tied += total
            debug_barrier()
        if first + SWEEP < count:
            sweep = _load_sweep(ordinals, first + SWEEP, count)
        before, total = _prefix_sums(table, _count_bits(winners))
        _store_entries(topk_indices + (listed + before), first + 16 * thread, winners)
        listed += total
        debug_barrier()
