"""Gluon device functions that bring a tile of KV entries into shared memory.

A tile is f16 [TILE, HEAD_DIM]. Window KV is copied as it is. Compressed KV crosses the L2 cache as
FP8 or FP4, and is dequantised on its way through the registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from finback.ops.triton.primitives import split_pair
from finback.ops.triton.primitives_hopper import copy_async
from finback.ops.triton.rounding import STRIP, decode_fp4_strip, faint_scale_pair

HEADS = gl.constexpr(64)
HEAD_DIM = gl.constexpr(512)
HEADS_AND_DIM = (HEADS.value, HEAD_DIM.value)  # other models get the portable kernel
STRIPS = gl.constexpr(HEAD_DIM // STRIP)
TILE = gl.constexpr(64)  # KV entries

SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=1, order=[0]))


@gluon.constexpr_function
def rows_layout(warps):
    """The layout of rows of f16, of which each of 8 threads takes 16 bytes at a time."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def entries_layout(warps):
    """The layout of a tile's compressed KV entries, of whose words 4 threads take 16 bytes each."""
    return gl.SliceLayout(1, gl.BlockedLayout([1, 4], [8, 4], [warps, 1], [1, 0]))


@gluon.jit
def _for_fp4(index):
    """Lays entries out as [n, 1], so that each of 4 threads takes a block of every FP4 strip."""
    layout: gl.constexpr = gl.BlockedLayout([1, 2], [8, 4], [gl.num_warps(), 1], [1, 0])
    return gl.convert_layout(index, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]


@gluon.jit
def _word_numbers(like, WORDS: gl.constexpr):
    return gl.arange(0, WORDS, gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def pairs_of(strip):
    """Returns the numbers of a strip's pairs of columns, laid out as `rotate` needs its factors."""
    even, _ = strip.reshape(strip.shape[0], STRIP // 2, 2).split()
    return gl.arange(0, STRIP // 2, gl.SliceLayout(0, even.type.layout))


@gluon.jit
def load_cos_sin(cos_sin, token, pair):
    first = cos_sin + token * STRIP + 2 * pair
    return gl.load(first, cache_modifier=".cg"), gl.load(first + 1, cache_modifier=".cg")


@gluon.jit
def rotate(x, cos, sin):
    """Applies RoPE to a strip, f32 [heads, STRIP]."""
    a, b = x.reshape(x.shape[0], STRIP // 2, 2).split()
    cos, sin = cos[None, :], sin[None, :]
    rotated = gl.join(gl.fma(a, cos, -(b * sin)), gl.fma(a, sin, b * cos)).reshape(x.shape)
    return gl.convert_layout(rotated, x.type.layout, assert_trivial=True)


@gluon.jit
def copy_window(tile, addresses):
    """Starts to copy the window KV at `addresses` [n, 1] into n rows of a tile."""
    column = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, addresses.type.layout))[None, :]
    copy_async(tile, addresses + column)


@gluon.jit
def load_exponents(sources, index, wanted, FP4: gl.constexpr):
    """Returns the exponents of the compressed KV entries at `index` in the pool, as u64 [n, 1].

    For FP4 it returns a tuple of such words, each with the scales of two strips.
    """
    exponents = sources.exponents.to(gl.pointer_type(gl.uint64))
    if FP4:
        first, loaded = exponents + _for_fp4(index) * (STRIPS // 2), ()
        for two in gl.static_range(STRIPS // 2):
            loaded += (gl.load(first + two, mask=wanted, cache_modifier=".cg"),)
        return loaded
    else:
        return gl.load(exponents + index[:, None], mask=wanted, cache_modifier=".cg")


@gluon.jit
def load_strip(sources, index, wanted, strip: gl.constexpr, FP4: gl.constexpr):
    """Returns a strip of the entries at `index` as words of codes, or for FP8's last of f16."""
    if FP4:
        first = sources.pool + _for_fp4(index) * (HEAD_DIM // 2) + strip * (STRIP // 2)
        word = _word_numbers(first, STRIP // 8)
    else:
        first = sources.pool + index[:, None] * (HEAD_DIM + STRIP) + strip * STRIP
        word = _word_numbers(first, STRIP // 2 if strip == STRIPS - 1 else STRIP // 4)
    return gl.load(first.to(gl.pointer_type(gl.uint32)) + word, mask=wanted, cache_modifier=".cg")


@gluon.jit
def store_strip(tile, words, exponents, strip: gl.constexpr, FP4: gl.constexpr):
    """Dequantises one strip into a tile."""
    if FP4:
        scales = (exponents[strip // 2] >> 32 * (strip % 2)).to(gl.uint32)
        values = decode_fp4_strip(words, scales, _word_numbers(words, STRIP // 8), True)
    elif strip == STRIPS - 1:
        values = split_pair(words, True)
    else:
        scale = faint_scale_pair((exponents >> 8 * strip).to(gl.int32) & 255, True)
        low, high = gl.inline_asm_elementwise(
            "{.reg .b16 a, b; .reg .b32 c, d; mov.b32 {a, b}, $2;"
            " cvt.rn.f16x2.e4m3x2 c, a; cvt.rn.f16x2.e4m3x2 d, b;"
            " mul.rn.f16x2 $0, c, $3; mul.rn.f16x2 $1, d, $3;}",
            "=r,=r,r,r",
            [words, scale],
            dtype=(gl.uint32, gl.uint32),
            is_pure=True,
            pack=1,
        )
        values = split_pair(gl.join(low, high), True)
    tile.slice(strip * STRIP, STRIP, dim=1).store(values.reshape(TILE, STRIP))


@gluon.jit
def load_compressed(sources, index, wanted, FP4: gl.constexpr, COUNT: gl.constexpr = STRIPS):
    """Loads the first COUNT strips of the entries at `index`, and their exponents, if `wanted`."""
    exponents, strips = load_exponents(sources, index, wanted, FP4), ()
    for strip in gl.static_range(COUNT):
        strips += (load_strip(sources, index, wanted, strip, FP4),)
    return strips, exponents


@gluon.jit
def load_pages(pages, entry, SHAPE: gl.constexpr):
    """Starts a lookup in a sequence's page table, which `pool_indices` ends when it is needed."""
    return gl.load(pages + entry // SHAPE.page_entries, cache_modifier=".cg")


@gluon.jit
def pool_indices(page, entry, SHAPE: gl.constexpr):
    return page.to(gl.int64) * SHAPE.page_entries + entry % SHAPE.page_entries
