"""mHC's update and collapse on Hopper, in Gluon. `mhc.hc_pre_kernel` is its twin.

One SM is too slow for a token on a decode's critical path, so a *cluster* of 8 thread blocks shares
it, four columns a thread. They exchange their partial sums once, through each other's shared
memory, which only inline PTX can express. Once is enough because the norm of the collapsed copies
follows from the pre weights and the copies' 4 x 4 Gram matrix.

Tensors are [threads, 4] for columns and [threads, 1] for a value of each thread. Inline PTX runs
once for each register, so only the second kind may reach an instruction with side effects.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from finback.ops.triton.mhc_update import load_copies, load_pre, update_copies, weighted_sum
from finback.ops.triton.primitives import await_inputs, prefetch, reciprocal
from finback.ops.triton.primitives_hopper import ptx

HIDDEN_SIZE = 4096
DELAYED_SIZE = 5120  # V4.1's
OPTIONS = {"num_ctas": 8, "num_warps": 4}

# Shared memory holds an mbarrier, then for each of 16 sums a row of the cluster's 32 warps' terms.
ROW_BYTES = gl.constexpr(4 * 32 + 16)  # padded, to spread the rows over the banks
SENT_BYTES = gl.constexpr(16 * 4 * 32)


@gluon.constexpr_function
def _layout(columns):
    return gl.BlockedLayout([1, columns], [32, 1], [4, 1], [1, 0], [[1, 0], [2, 0], [4, 0]])


@gluon.jit
def _open_exchange():
    """Returns the address of the shared memory for `_cluster_sums`, and starts to set it up.

    It is ready in every block after the next wait for the cluster's barrier.
    """
    table = ptx("{.shared .align 1024 .b32 table[768]; mov.u32 $0, table;}", ())
    ptx(
        "{.reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;"
        " @p mbarrier.init.shared.b64 [$1], 1;"
        " @p mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2;"
        " fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;}",
        (table, SENT_BYTES),
    )
    return table


@gluon.jit
def _shuffle(x, MODE: gl.constexpr, lane):
    """Returns f32 `x` from another lane: `lane` for "idx", or its xor with ours for "bfly"."""
    code: gl.constexpr = "shfl.sync." + MODE + ".b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(code, "=r,r,r", [x, lane], gl.float32, True, 1)


@gluon.jit
def _warp_sums(values, thread):
    """Sums 16 values over a warp, leaving sum i in lanes 2 i and 2 i + 1.

    A lane gives half of its values away in each round, so this takes 16 shuffles and not 80.
    """
    half: gl.constexpr = len(values) // 2
    if half == 0:
        return values[0] + _shuffle(values[0], "bfly", 1)
    else:
        upper, halved = (thread & 2 * half) != 0, ()
        for i in gl.static_range(half):
            given = gl.where(upper, values[i], values[half + i])
            kept = gl.where(upper, values[half + i], values[i])
            halved += (kept + _shuffle(given, "bfly", 2 * half),)
        return _warp_sums(halved, thread)


@gluon.jit
def _cluster_sums(values, thread, table):
    """Sums 16 values over the cluster's threads, all of which get the same 16 results."""
    own, row = _warp_sums(values, thread), table + 16 + thread % 32 // 2 * ROW_BYTES
    for i in gl.static_range(4):
        ptx(
            "{.reg .b32 a, b; mapa.shared::cluster.u32 a, $1, $3;"
            " mapa.shared::cluster.u32 b, $2, $3;"
            " st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [a], $4, [b];}",
            (row + 4 * (thread // 32), table, 2 * i + thread % 2, own),
        )
    ptx(
        "{.reg .pred p; wait: mbarrier.try_wait.parity.shared.b64 p, [$1], 0; @!p bra wait;}",
        (table,),
    )
    quarters = ()
    for i in gl.static_range(4):
        a, b, c, d = gl.inline_asm_elementwise(
            "ld.volatile.shared.v4.b32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,r",
            [row + 64 * (thread % 2) + 16 * i],
            (gl.float32, gl.float32, gl.float32, gl.float32),
            False,
            1,
        )
        quarters += ((a + b) + (c + d),)
    total = (quarters[0] + quarters[1]) + (quarters[2] + quarters[3])
    total, totals = total + _shuffle(total, "bfly", 1), ()
    for i in gl.static_range(16):
        totals += (_shuffle(total, "idx", 2 * i),)
    return totals


@gluon.jit
def _thread_sum(x):
    """Sums each thread's four columns."""
    even, odd = gl.split(x.reshape(x.shape[0], 1, 2, 2))
    low, high = gl.split(even + odd)
    return gl.convert_layout(low + high, _layout(1), assert_trivial=True)


@gluon.jit
def _collapse_weights(gram, mixes, bases, scale, norm_eps, hc_eps, HIDDEN_SIZE: gl.constexpr):
    """Returns the pre weights over the RMS of the copies' sum by them.

    `gram` is the Gram matrix's lower triangle, row by row.
    """
    inverse = gl.rsqrt((gram[0] + gram[2] + gram[5] + gram[9]) / (4 * HIDDEN_SIZE) + norm_eps)
    pre, weights = (), ()
    for i in gl.static_range(4):
        logit = gl.fma(mixes[i] * scale, inverse, bases[i])
        pre += (reciprocal(1 + gl.exp(-logit), True) + hc_eps,)
    squares = gl.zeros_like(inverse)
    for i in gl.static_range(4):
        for j in gl.static_range(i + 1):
            both = gram[i * (i + 1) // 2 + j] * (1 if i == j else 2)
            squares = gl.fma(pre[i] * pre[j], both, squares)
    # Rounding can make the sum negative where the copies cancel.
    norm = gl.rsqrt(gl.abs(squares) / HIDDEN_SIZE + norm_eps)
    for i in gl.static_range(4):
        weights += (gl.convert_layout(pre[i] * norm, _layout(4), assert_trivial=True),)
    return weights


@gluon.jit(do_not_specialize=["first_parts", "second_parts"])
def hc_pre_cluster_kernel(
    hidden,
    mixing,
    first,
    second,
    first_parts,
    second_parts,
    fn,
    base,
    scale,
    gain,
    x,
    norm_eps,
    hc_eps,
    HIDDEN_SIZE: gl.constexpr,
    MAX_PARTS: gl.constexpr,
    PDL: gl.constexpr,
):
    """Updates one token's copies, and collapses them into `x`, as `mhc.hc_pre_kernel` does."""
    token, table = gl.program_id(0).to(gl.int64), _open_exchange()
    THREADS: gl.constexpr = HIDDEN_SIZE // 4
    thread = gl.arange(0, THREADS, gl.SliceLayout(1, _layout(1)))[:, None]
    column = 4 * gl.arange(0, THREADS, gl.SliceLayout(1, _layout(4)))[:, None]
    column += gl.arange(0, 4, gl.SliceLayout(0, _layout(4)))[None, :]
    # The weights of the sub-layer before have pushed the copies out of L2.
    block = ptx("mov.u32 $0, %cluster_ctarank;", ())
    prefetch(hidden + (8 * token + block) * (HIDDEN_SIZE // 2), 2 * HIDDEN_SIZE)
    rows, bases = (), ()
    for mix in gl.static_range(4):
        rows += (load_copies(fn + mix * 4 * HIDDEN_SIZE + column, True, HIDDEN_SIZE, ""),)
        bases += (gl.load(base + mix),)
    gains, pre_scale = gl.load(gain + column), gl.load(scale)
    ptx("barrier.cluster.wait.aligned;", ())
    await_inputs(PDL)

    outputs = (first, second, first_parts, second_parts)
    copies = update_copies(hidden, mixing, outputs, token, column, True, HIDDEN_SIZE, MAX_PARTS)
    sums = ()
    for i in gl.static_range(4):
        for j in gl.static_range(i + 1):
            sums += (_thread_sum(copies[i] * copies[j]),)
    for mix in gl.static_range(4):
        sums += (_thread_sum(weighted_sum(copies, rows[mix])),)
    totals = _cluster_sums(sums + sums[6:8], thread, table)  # padded to 16
    gram, mixes = totals[:10], totals[10:14]
    weights = _collapse_weights(gram, mixes, bases, pre_scale, norm_eps, hc_eps, HIDDEN_SIZE)
    gl.store(x + token * HIDDEN_SIZE + column, gains * weighted_sum(weights, copies))


@gluon.jit(do_not_specialize=["first_parts", "second_parts"])
def hc_delayed_cluster_kernel(
    hidden,
    mixing,
    first,
    second,
    first_parts,
    second_parts,
    pre,
    gain,
    x,
    norm_eps,
    HIDDEN_SIZE: gl.constexpr,
    MAX_PARTS: gl.constexpr,
    PDL: gl.constexpr,
):
    """Does as `mhc.hc_delayed_kernel`. A block's eighth of D is more than four columns a thread.

    So tensors of columns are [threads, 8], and only some threads have a second four.
    """
    token, table = gl.program_id(0).to(gl.int64), _open_exchange()
    THREADS: gl.constexpr = 1024
    OWN: gl.constexpr = HIDDEN_SIZE // 8
    thread = gl.arange(0, THREADS, gl.SliceLayout(1, _layout(1)))[:, None]
    row = gl.arange(0, THREADS, gl.SliceLayout(1, _layout(8)))[:, None]
    eight = gl.arange(0, 8, gl.SliceLayout(0, _layout(8)))[None, :]
    in_block = row % 128 * 4 + (eight // 4 * 512 + eight % 4)
    column, inside = row // 128 * OWN + in_block, in_block < OWN
    block = ptx("mov.u32 $0, %cluster_ctarank;", ())
    prefetch(hidden + (8 * token + block) * (HIDDEN_SIZE // 2), 2 * HIDDEN_SIZE)
    gains = gl.load(gain + column, inside, 0.0)
    ptx("barrier.cluster.wait.aligned;", ())
    await_inputs(PDL)

    outputs, weights = (first, second, first_parts, second_parts), load_pre(pre, token)
    copies = update_copies(hidden, mixing, outputs, token, column, inside, HIDDEN_SIZE, MAX_PARTS)
    mixed = weighted_sum(weights, copies)
    even, odd = gl.split((mixed * mixed).reshape(THREADS, 4, 2))
    squares, sums = _thread_sum(even + odd), ()
    for _ in gl.static_range(16):
        sums += (squares,)
    norm = gl.rsqrt(_cluster_sums(sums, thread, table)[0] / HIDDEN_SIZE + norm_eps)
    norm = gl.convert_layout(norm, _layout(8), assert_trivial=True)
    gl.store(x + token * HIDDEN_SIZE + column, gains * (mixed * norm), inside)
