"""The indexer's queries on Hopper, in Gluon: RoPE, the Hadamard transform and FP4 rounding."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language import debug_barrier  # Gluon's own name for it varies by version

from finback.ops.triton.indexer_inputs import HALF, INDEX_DIM
from finback.ops.triton.primitives_hopper import copy_async
from finback.ops.triton.rounding import round_queries

HEADS = gl.constexpr(64)  # fewer are padded with zeros
F16_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))


@gluon.jit
def fetch_signs(signs):
    """Starts to copy the Hadamard matrix of half a head to shared memory."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row = gl.arange(0, HALF, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, HALF, gl.SliceLayout(0, layout))[None, :]
    shared = gl.allocate_shared_memory(gl.float16, [HALF, HALF], gl.NVMMASharedLayout(128, 16))
    copy_async(shared, signs + row * INDEX_DIM + column)
    async_copy.commit_group()
    return shared


@gluon.jit
def await_copies():
    """Waits until the tensor cores can read what every thread has copied to shared memory."""
    async_copy.wait_group(0)
    hopper.fence_async_shared()
    debug_barrier()


@gluon.jit
def _transform(x, signs, sums):
    """Starts to add the Hadamard transform of f16 [HEADS, HALF] to `sums`.

    A thread's 16 adjacent columns are dealt out as the tensor cores want them. That permutes the
    bits of a column's number, so the transform comes out permuted in the same way.
    """
    x = x.reshape(HEADS, 4, 8, 2).permute(0, 2, 1, 3).reshape(HEADS, HALF)
    x = gl.convert_layout(x, gl.DotOperandLayout(0, F16_PRODUCT, 2), assert_trivial=True)
    return hopper.warpgroup_mma(x, signs, sums, is_async=True)


@gluon.jit
def fetch_query(queries, weights, cos_sin, token, USED_HEADS: gl.constexpr):
    """Loads both halves of a token's heads, its cosines and sines, and the `weights` given."""
    layout: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [0, 8], [8, 0]],
        [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [HEADS, HALF],
    )
    head = gl.arange(0, HEADS, gl.SliceLayout(1, layout))
    column = gl.arange(0, HALF, gl.SliceLayout(0, layout))[None, :]
    place = queries + token * (USED_HEADS * INDEX_DIM) + (head[:, None] * INDEX_DIM + column)
    plain = gl.load(place, mask=head[:, None] < USED_HEADS, other=0.0)
    rotated = gl.load(place + HALF, mask=head[:, None] < USED_HEADS, other=0.0)
    turns = gl.load(cos_sin + token * HALF + column)
    return plain, rotated, turns, gl.load(weights + head, mask=head < USED_HEADS, other=0.0)


@gluon.jit
def _rotate(half, turns):
    """Applies RoPE to f16 [HEADS, HALF] -> f32."""
    turns, _ = gl.broadcast(turns, half)
    x, y = gl.split(half.to(gl.float32).reshape(HEADS, HALF // 2, 2))
    cos, sin = gl.split(turns.reshape(HEADS, HALF // 2, 2))
    return gl.join(gl.fma(x, cos, -y * sin), gl.fma(x, sin, y * cos)).reshape(HEADS, HALF)


@gluon.jit
def _hadamard(plain, rotated, turns, signs):
    """Applies RoPE and the unnormalised Hadamard transform -> f32 [HEADS, INDEX_DIM]."""
    # The Hadamard transform of (a, b) is (Ha + Hb, Ha - Hb), and only b needs two f16 terms.
    zeros = gl.zeros([HEADS, HALF], gl.float32, F16_PRODUCT)
    a = _transform(plain, signs, zeros)
    # Halved, so that a rotation of the largest f16 values stays finite in f16.
    rotated = _rotate(rotated, turns * 0.5)
    high = rotated.to(gl.float16)
    low = (rotated - high.to(gl.float32)).to(gl.float16)
    b = _transform(high, signs, _transform(low, signs, zeros))
    a, b = hopper.warpgroup_mma_wait(0, deps=[a, b])
    query = gl.join(a + 2 * b, a - 2 * b).reshape(HEADS, 8, 4, 2, 2).permute(0, 4, 2, 1, 3)
    return query.reshape(HEADS, INDEX_DIM)


@gluon.jit
def round_query(fetched, signs, USED_HEADS: gl.constexpr):
    """Returns a token's heads as e5m2 [HEADS, INDEX_DIM], and their weights with all scales.

    Columns are in the order in which `indexer_hopper.py` decodes keys.
    """
    plain, rotated, turns, weight = fetched
    if signs is None:
        rotated = gl.convert_layout(_rotate(rotated, turns), plain.type.layout, assert_trivial=True)
        halves = gl.join(plain.to(gl.float32), rotated)
        query, scale = round_queries(halves.permute(0, 2, 1).reshape(HEADS, INDEX_DIM), 1.0)
    else:
        query, scale = round_queries(_hadamard(plain, rotated, turns, signs), INDEX_DIM**-0.5)
    query = query.reshape(HEADS, 4, 8, 4).permute(0, 2, 1, 3).reshape(HEADS, INDEX_DIM)
    scale = gl.convert_layout(scale, weight.type.layout, assert_trivial=True)
    return query.to(gl.float8e5), weight * (INDEX_DIM * USED_HEADS) ** -0.5 * scale
