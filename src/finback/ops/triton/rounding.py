"""FP8 and FP4 quantisation of the KV cache, as the model defines it and `ops.kv_format` stores it.

Ampere and most AMD cards have no instructions for either type, and need none: a small float's bits,
moved to the top of an f16's mantissa, read as the same value times a power of two.
"""

import triton
import triton.language as tl

from finback.ops import kv_format
from finback.ops.triton.primitives import (
    as_words,
    convert_fp8_pair,
    multiply_pairs,
    pick_bytes,
    split_pair,
    stack,
    twice,
)

FP8_BLOCK = tl.constexpr(kv_format.FP8_BLOCK)
FP8_MAX = tl.constexpr(kv_format.FP8_MAX)
FP8_FLOOR = tl.constexpr(kv_format.FP8_FLOOR)
STRIP = FP8_BLOCK  # columns of a KV entry that share a scale; RoPE's columns are one strip too
FP4_BLOCK = tl.constexpr(kv_format.FP4_BLOCK)
FP4_MAX = tl.constexpr(kv_format.FP4_MAX)
FP4_FLOOR = tl.constexpr(kv_format.FP4_FLOOR)
V41_WINDOW_BLOCK = tl.constexpr(kv_format.V41_WINDOW_BLOCK)
V41_KV_BLOCK = tl.constexpr(kv_format.V41_KV_BLOCK)
V41_KV_FLOOR = tl.constexpr(kv_format.V41_KV_FLOOR)


@triton.jit
def _power_of_two(biased):
    return (biased << 23).to(tl.float32, bitcast=True)


@triton.jit
def _nearest(size, LIMIT: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr):
    """Rounds f32 magnitudes to a small float type. Returns them as f32, and their codes as i32."""
    size = tl.minimum(size, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    # Adding a number whose last bit is worth one step rounds to nearest, ties to even.
    binade = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 128 - BIAS)
    big = _power_of_two(binade + 23 - MANTISSA)
    size = (size + big) - big
    halves = (size * 2.0 ** (BIAS - 15)).to(tl.float16).to(tl.uint16, bitcast=True)
    return size, (halves >> (10 - MANTISSA)).to(tl.int32)


@triton.jit
def _round_blocks(
    x,
    BLOCK: tl.constexpr,
    FLOOR: tl.constexpr,
    LIMIT: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
):
    """Quantises f32 [rows, n] to a small float type, with a power-of-two scale for each block.

    Returns the rounded values as f32, their codes as i32, and the scales' biased exponents, i32
    [rows, n / BLOCK].
    """
    blocks = x.reshape(x.shape[0], x.shape[1] // BLOCK, BLOCK)
    largest = tl.maximum(tl.max(tl.abs(blocks), 2), FLOOR)
    least = tl.div_rn(largest, tl.full(largest.shape, LIMIT, tl.float32))
    exponents = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
    size = tl.abs(blocks) * _power_of_two(254 - exponents)[:, :, None]
    size, codes = _nearest(size, LIMIT, MANTISSA, BIAS)
    sign: tl.constexpr = (2 * BIAS + 2) << MANTISSA
    codes += tl.where(blocks < 0, sign, 0)
    values = tl.where(blocks < 0, -size, size) * _power_of_two(exponents)[:, :, None]
    return values.reshape(x.shape), codes.reshape(x.shape), exponents


@triton.jit
def round_kv_entry(x, ROPE: tl.constexpr):
    """Rounds KV entries to FP8, and their last ROPE values to bf16. Returns as `_round_blocks`."""
    values, codes, exponents = _round_blocks(x, FP8_BLOCK, FP8_FLOOR, FP8_MAX, 3, 7)
    bits = x.to(tl.int32, bitcast=True)
    bf16 = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    rotated = tl.arange(0, x.shape[1])[None, :] >= x.shape[1] - ROPE
    return tl.where(rotated, tl.where(x == x, bf16, x), values), codes, exponents


@triton.jit
def round_fp8_window(x):
    """Rounds all of V4.1's window KV to FP8. Returns as `_round_blocks`."""
    return _round_blocks(x, V41_WINDOW_BLOCK, FP8_FLOOR, FP8_MAX, 3, 7)


@triton.jit
def round_key(x):
    """Rounds indexer keys to FP4. Returns as `_round_blocks`."""
    return _round_blocks(x, FP4_BLOCK, FP4_FLOOR, FP4_MAX, 1, 1)


@triton.jit
def round_queries(x, FACTOR: tl.constexpr):
    """Rounds FACTOR times the indexer's queries, f32 [heads, n], as `round_key` would.

    Each head is divided by its largest block's scale, so that any query fits f16 and e5m2. Returns
    the quotients, and those scales.
    """
    WIDTH: tl.constexpr = x.shape[1]
    blocks = x.reshape(x.shape[0], WIDTH // FP4_BLOCK, FP4_BLOCK)
    largest = tl.maximum(tl.max(tl.abs(blocks), 2) * FACTOR, FP4_FLOOR)
    # The bits of the least power of two that is at least a sixth of `largest`.
    scales = (largest.to(tl.int32, bitcast=True) + 0x3FFFFF - (2 << 23)) & 0x7F800000
    head_scale = tl.max(scales, 1)
    inverse = ((254 << 23) - head_scale).to(tl.float32, bitcast=True)
    blocks *= (inverse * FACTOR)[:, None, None]
    scales = scales.to(tl.float32, bitcast=True) * inverse[:, None]
    binade = (blocks.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    binade = tl.maximum(binade, scales[:, :, None])
    # Adding a number whose last bit is worth half a binade rounds to nearest, ties to even.
    blocks = tl.fma(binade, -1.5 * 2**22, tl.fma(binade, 1.5 * 2**22, blocks))
    return blocks.reshape(x.shape), head_scale.to(tl.float32, bitcast=True)


@triton.jit
def store_kv_entry(values, exponents, index, x, ROPE: tl.constexpr):
    """Quantises f32 [1, n] into the compressed KV entry at `index` of a pool."""
    width: tl.constexpr = x.shape[1]
    rounded, codes, scales = round_kv_entry(x, ROPE)
    column, entry = tl.arange(0, width)[None, :], values + index * (width + ROPE)
    tl.store(entry + column, codes, mask=column < width - ROPE)
    rotated = (entry + width - ROPE).to(tl.pointer_type(tl.float16)) + column - (width - ROPE)
    tl.store(rotated, rounded, mask=column >= width - ROPE)
    blocks: tl.constexpr = width // FP8_BLOCK
    tl.store(exponents + index * blocks + tl.arange(0, blocks)[None, :], scales)


@triton.jit
def _store_fp4(values, exponents, index, codes, scales):
    width: tl.constexpr = codes.numel
    even, odd = codes.reshape(width // 2, 2).split()
    tl.store(values + index * (width // 2) + tl.arange(0, width // 2), even | (odd << 4))
    blocks: tl.constexpr = scales.shape[1]
    tl.store(exponents + index * blocks + tl.arange(0, blocks)[None, :], scales)


@triton.jit
def store_key(values, exponents, index, x):
    """Quantises f32 [1, n] into the indexer key at `index` of a pool."""
    _, codes, scales = round_key(x)
    _store_fp4(values, exponents, index, codes, scales)


@triton.jit
def store_fp4_entry(values, exponents, index, x):
    """Quantises f32 [1, n] into V4.1's compressed KV entry at `index`, whose scales are FP8."""
    blocks = x.reshape(1, x.shape[1] // V41_KV_BLOCK, V41_KV_BLOCK)
    largest = tl.maximum(tl.max(tl.abs(blocks), 2), V41_KV_FLOOR)
    least = tl.div_rn(largest, tl.full(largest.shape, FP4_MAX, tl.float32))
    scales, scale_codes = _nearest(least, FP8_MAX, 3, 7)
    scaled = tl.div_rn(tl.abs(blocks), tl.broadcast_to(scales[:, :, None], blocks.shape))
    _, codes = _nearest(scaled, FP4_MAX, 1, 1)
    _store_fp4(values, exponents, index, codes + tl.where(blocks < 0, 8, 0), scale_codes)


@triton.jit
def scale_pair(exponent):
    """Returns a pair whose two f16 halves are both 2 ** (exponent - 127), or 0 below 2 ** -14."""
    return (tl.minimum(tl.maximum(exponent - 112, 0), 31) * 0x04000400).to(tl.uint32)


@triton.jit
def faint_scale_pair(exponent, PTX: tl.constexpr):
    """As `scale_pair`, but down to 2 ** -24: a faint block's scale is subnormal in f16."""
    return twice(_power_of_two(exponent), PTX)


@triton.jit
def _fp8_pairs(words, exponent, FP8: tl.constexpr, PTX: tl.constexpr):
    """Dequantises the four e4m3 codes of each word into two scaled f16 pairs."""
    pairs = ()
    for half in tl.static_range(2):
        if FP8:
            scale = faint_scale_pair(exponent, PTX)
            pairs += (multiply_pairs(convert_fp8_pair(words, half), scale, PTX),)
        else:
            raised = pick_bytes(words, 0, 0x1404 + 0x2020 * half, PTX)
            bits = (raised & 0x80008000) | ((raised >> 1) & 0x3F803F80)
            pairs += (multiply_pairs(bits, scale_pair(exponent + 8), PTX),)
    return stack(pairs)


@triton.jit
def load_kv_entries(
    values, exponents, index, STRIPS: tl.constexpr, FP8: tl.constexpr, PTX: tl.constexpr
):
    """Loads and dequantises n compressed KV entries -> a tuple of strips, each f16 [n, STRIP]."""
    entry, strips = values + index[:, None] * ((STRIPS + 1) * STRIP), ()
    for strip in tl.static_range(STRIPS - 1):
        words = (entry + strip * STRIP).to(tl.pointer_type(tl.uint32)) + tl.arange(0, STRIP // 4)
        # Two exponents at a time. Given a load of single bytes, Triton 3.6 lays a `tl.dot`'s
        # operands out 32 deep, and miscomputes one over only 16 entries.
        two = exponents.to(tl.pointer_type(tl.uint16)) + index * (STRIPS // 2) + strip // 2
        exponent = (tl.load(two).to(tl.int32) >> 8 * (strip % 2)) & 255
        pairs = _fp8_pairs(tl.load(words), exponent[:, None], FP8, PTX)
        strips += (split_pair(pairs, PTX).reshape(index.shape[0], STRIP),)
    rotated = (entry + (STRIPS - 1) * STRIP).to(tl.pointer_type(tl.float16))
    strips += (tl.load(rotated + tl.arange(0, STRIP)),)
    return strips


@triton.jit
def decode_fp4_strip(words, scales, word, PTX: tl.constexpr):
    """Dequantises a strip of V4.1's entries, u32 [n, STRIP / 8] -> f16 [n, STRIP], which is exact.

    `scales` has the strip's four in a u32 [n, 1], and `word` is the words' numbers, [1, STRIP / 8].
    """
    code = (scales >> (word // 2 * 8).to(tl.uint32)) & 127
    scale = multiply_pairs(code * 0x00800080, 0x5C005C00, PTX)  # 2 ** 8
    # The eight magnitudes have only an upper byte as f16, so those make a table for `pick_bytes`.
    table, sizes, pairs = as_words(0x3E3C3800, words), words & 0x77777777, ()
    for half in tl.static_range(2):
        signs = pick_bytes(words << 4, words, 0x5140 + 0x2222 * half, PTX) & 0x80808080
        four = pick_bytes(table, 0x46444240, sizes >> 16 * half, PTX) | signs
        for two in tl.static_range(2):
            pairs += (multiply_pairs(pick_bytes(four, 0, 0x1404 + 0x2020 * two, PTX), scale, PTX),)
    return split_pair(stack(pairs), PTX).reshape(words.shape[0], STRIP)


@triton.jit
def load_fp4_entries(values, exponents, index, STRIPS: tl.constexpr, PTX: tl.constexpr):
    """Does as `load_kv_entries`, for V4.1's."""
    WORDS: tl.constexpr = STRIP // 8
    first, word, strips = index[:, None] * STRIPS, tl.arange(0, WORDS)[None, :], ()
    for strip in tl.static_range(STRIPS):
        words = tl.load(values.to(tl.pointer_type(tl.uint32)) + (first + strip) * WORDS + word)
        scales = tl.load(exponents.to(tl.pointer_type(tl.uint32)) + first + strip)
        strips += (decode_fp4_strip(words, scales, word, PTX),)
    return strips


@triton.jit
def in_key_order(x):
    """Puts the columns of [rows, n] in the order that `decode_keys` gives them."""
    return x.reshape(x.shape[0], x.shape[1] // 8, 2, 4).permute(0, 1, 3, 2).reshape(x.shape)


@triton.jit
def fetch_keys(values, exponents, block, wanted):
    """Loads FP4 blocks of a pool of indexer keys, if they are `wanted`, for `decode_keys`."""
    words = values.to(tl.pointer_type(tl.uint32)) + 4 * block[:, None] + tl.arange(0, 4)
    return tl.load(words, mask=wanted), tl.load(exponents + block, mask=wanted)


@triton.jit
def decode_keys(words, exponents, WIDTH: tl.constexpr, PTX: tl.constexpr):
    """Dequantises the FP4 blocks of n keys -> f16 [n, WIDTH], with columns `in_key_order`."""
    count: tl.constexpr = words.shape[0] * FP4_BLOCK // WIDTH
    scale = scale_pair(exponents.to(tl.int32))[:, None]
    pairs = ()
    for nibble in tl.static_range(4):
        raised = words << (12 - 4 * nibble)
        bits = (raised & 0x80008000) | ((raised >> 3) & 0x0E000E00)
        whole = multiply_pairs(bits, 0x74007400, PTX)  # 2 ** 14
        pairs += (multiply_pairs(whole, scale, PTX),)
    return split_pair(stack(pairs), PTX).reshape(count, WIDTH)
