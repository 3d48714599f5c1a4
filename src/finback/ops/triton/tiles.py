"""The tiled layout of packed weights, and the kernels that pack and unpack any format.

A matrix is cut into tiles of 16 rows by 128 columns, stored with K varying fastest. A tile follows
the registers of a tensor-core operand: thread 4g + t of a warp holds columns 32t to 32t + 31 of
rows g and g + 8. We call those 32 values a *unit*. Every format has a scale for each unit or half
of one, so a thread decodes its two units from coalesced loads, with no traffic between threads.

A tile's *body* is some *quads* of 4 u32 words for each thread, then perhaps single words or bytes.
The scales that a format keeps for each super-block of 256 values are its *headers*, which follow
the last body of the matrix.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from finback.ops.triton.codecs import floats, grids, integers, ternary
from finback.ops.triton.codecs.parts import Codec, four_words
from finback.ops.triton.primitives import (
    ONE_PAIR,
    await_inputs,
    fma_pairs,
    pick_bytes,
    prefetch,
    prefetch_sectors,
    split_pair,
    stack,
    twice,
)
from finback.ops.triton.tables import await_table, fetch_table, spread_table
from finback.weights import formats
from finback.weights.formats import Format

TILE_ROWS = 16
TILE_COLUMNS = formats.TILE_COLUMNS


def codebook(device: torch.device) -> torch.Tensor:
    """Builds the lookup tables of all formats, as one u32 tensor."""
    words = np.concatenate([grids.tables(), ternary.table()]).view(np.int32)
    return torch.from_numpy(words).to(device).view(torch.uint32)


def codec(format: Format) -> Codec:
    """Returns the packer, decoder and tile size of a weight format."""
    return {**floats.CODECS, **integers.CODECS, **grids.CODECS, **ternary.CODECS}[format]


@triton.jit
def fetch_codec_table(codebook, CODEC: tl.constexpr, PTX: tl.constexpr):
    return fetch_table(codebook + CODEC.table_start, CODEC.table_words, PTX)


@triton.jit
def spread_codec_tables(
    codebook,
    thread,
    CODEC: tl.constexpr,
    OTHER: tl.constexpr,
    ROOM: tl.constexpr,
    PTX: tl.constexpr,
):
    """Starts to fill ROOM words with copies of two formats' lookup tables, which may be one."""
    SAME: tl.constexpr = (
        CODEC.table_start == OTHER.table_start and CODEC.table_words == OTHER.table_words
    )
    EACH: tl.constexpr = ROOM if SAME else ROOM // 2
    table = spread_table(codebook + CODEC.table_start, thread, CODEC.table_words, EACH, PTX)
    if SAME:
        return table, table
    else:
        return table, spread_table(
            codebook + OTHER.table_start, thread, OTHER.table_words, EACH, PTX
        )


@triton.jit
def member_start(first, member, STRIDE: tl.constexpr, PTX: tl.constexpr):
    """Returns `first + member * STRIDE`, which the compiler would find anew for each load."""
    address = first + member.to(tl.int64) * STRIDE
    if PTX:
        code: tl.constexpr = "mov.b64 $0, $1;"
        address = tl.inline_asm_elementwise(code, "=l,l", [address.to(tl.int64)], tl.int64, True, 1)
    return address.to(first.dtype)


@triton.jit
def _load_body(body, thread, CODEC: tl.constexpr, EVICT: tl.constexpr, PTX: tl.constexpr):
    loaded = ()
    for start in tl.static_range(0, CODEC.body_words - 127, 128):
        loaded += (four_words(body + start + 4 * thread, EVICT, PTX),)
    for start in tl.static_range(CODEC.body_words // 128 * 128, CODEC.body_words - 31, 32):
        loaded += (tl.load(body + start + thread, eviction_policy=EVICT),)
    return loaded


@triton.jit
def load_tiles(matrix, tile, CODEC: tl.constexpr, EVICT: tl.constexpr):
    """Loads each thread's own words of its tile's body, as a tuple of u32 [threads].

    This is separate from `unpack_tiles`, so that a kernel can issue the loads early.
    """
    thread = tl.arange(0, tile.shape[0]) % 32
    return _load_body(matrix + tile * CODEC.body_words, thread, CODEC, EVICT, False)


@triton.jit
def load_whole_tiles(matrix, tile, skip, thread, tiles, CODEC: tl.constexpr, PTX: tl.constexpr):
    """Loads all that `decode_tiles` needs of tile `tile + skip`, for a kernel that loads early.

    `skip` is a scalar that spans whole super-blocks. Kept apart, it becomes an address's offset.
    """
    body = matrix + tile * CODEC.body_words + skip * CODEC.body_words
    headers = matrix + tiles * CODEC.body_words + skip * (CODEC.words - CODEC.body_words)
    loaded = _load_body(body, thread, CODEC, "evict_first", PTX)
    return loaded, CODEC.load_extras(body, headers, tile, thread, PTX)


@triton.jit
def prefetch_bodies(matrix, tile, skip, thread, CODEC: tl.constexpr):
    """Prefetches into L2 the bodies of each warp's two tiles from `tile + skip` on."""
    WORDS: tl.constexpr = CODEC.body_words
    for start in tl.static_range(0, 2 * WORDS, 512):
        word = tl.minimum(start + 16 * thread, 2 * WORDS - 1)
        prefetch_sectors(matrix + (tile * WORDS + word) + skip * WORDS)


@triton.jit
def prefetch_headers(matrix, first, COUNT: tl.constexpr, thread, tiles, CODEC: tl.constexpr):
    """Prefetches the headers of COUNT tiles into L2. `thread` numbers the program's threads."""
    WORDS: tl.constexpr = CODEC.words - CODEC.body_words
    for start in tl.static_range(0, COUNT * WORDS, 8 * thread.shape[0]):
        word = tl.minimum(start + 8 * thread, COUNT * WORDS - 1)
        prefetch_sectors(matrix + tiles * CODEC.body_words + first * WORDS + word)


@triton.jit
def prefetch_bands(matrix, first, COUNT: tl.constexpr, tiles, CODEC: tl.constexpr):
    """Prefetches whole bands into L2 with their headers: COUNT tiles from `first` on."""
    HEADER: tl.constexpr = CODEC.words - CODEC.body_words
    prefetch(matrix + first * CODEC.body_words, 4 * COUNT * CODEC.body_words)
    if HEADER > 0:
        prefetch(matrix + tiles * CODEC.body_words + first * HEADER, 4 * COUNT * HEADER)


@triton.jit
def decode_tiles(whole, tile, thread, table, CODEC: tl.constexpr, PTX: tl.constexpr):
    """Returns each thread's two units, in the form that `codecs` describes."""
    loaded, extras = whole
    return (
        CODEC.decode(loaded, extras, tile, thread, 0, table, PTX),
        CODEC.decode(loaded, extras, tile, thread, 1, table, PTX),
    )


@triton.jit
def _scale_codes(word, step, offset, SIGNED: tl.constexpr, PTX: tl.constexpr):
    """Returns two pairs of code * step + offset, for a word of four codes."""
    # Under the high byte 0x64, a byte reads as 1024 plus itself. These are -1152 and -1024.
    BIAS: tl.constexpr = 0xE480E480 if SIGNED else 0xE400E400
    unsigned, pairs = word ^ 0x80808080 if SIGNED else word, ()
    for two in tl.static_range(2):
        raised = pick_bytes(unsigned, 0x64, 0x4140 + 0x0202 * two, PTX)
        pairs += (fma_pairs(fma_pairs(raised, ONE_PAIR, BIAS, PTX), step, offset, PTX),)
    return pairs


@triton.jit
def _dequantize_sixteen(unit, sixteen: tl.constexpr, SIGNED: tl.constexpr, PTX: tl.constexpr):
    """Returns the first or the last 8 pairs of an integer format's unit."""
    codes, step, scales, minima, palette = unit
    offset, pairs = 0, ()
    if len(scales) > 0:
        step *= scales[sixteen].to(tl.float32)
    if len(minima) > 0:
        offset = twice(((minima[0] >> (8 * sixteen)) & 255).to(tl.float32) * minima[1], PTX)
    step = twice(step, PTX)
    if len(palette) == 0:
        for four in tl.static_range(4 * sixteen, 4 * sixteen + 4):
            pairs += _scale_codes(codes[four], step, offset, SIGNED, PTX)
    else:
        first, second = _scale_codes(palette[0], step, offset, False, PTX)
        lows, highs = pick_bytes(first, second, 0x6420, PTX), pick_bytes(first, second, 0x7531, PTX)
        for four in tl.static_range(4 * sixteen, 4 * sixteen + 4):
            selector = palette[1][four]
            low = pick_bytes(lows, lows, selector, PTX)
            high = pick_bytes(highs, highs ^ 0x80808080, selector, PTX)
            pairs += (pick_bytes(low, high, 0x5140, PTX), pick_bytes(low, high, 0x7362, PTX))
    return pairs


@triton.jit
def dequantize(unit, CODEC: tl.constexpr, PTX: tl.constexpr):
    """Returns a unit's weights as 16 f16 pairs."""
    if CODEC.integer:
        first = _dequantize_sixteen(unit, 0, CODEC.signed, PTX)
        return first + _dequantize_sixteen(unit, 1, CODEC.signed, PTX)
    else:
        return unit


@triton.jit
def unpack_tiles(loaded, matrix, tile, table, tiles, CODEC: tl.constexpr, PTX: tl.constexpr):
    """Dequantises the tiles from `load_tiles`, one a warp -> f16 [warps, 16 rows, 4 units, 32]."""
    thread = tl.arange(0, tile.shape[0]) % 32
    body, headers = matrix + tile * CODEC.body_words, matrix + tiles * CODEC.body_words
    extras = CODEC.load_extras(body, headers, tile, thread, False)
    upper, lower = decode_tiles((loaded, extras), tile, thread, table, CODEC, PTX)
    pairs = stack(dequantize(upper, CODEC, PTX) + dequantize(lower, CODEC, PTX))
    values = split_pair(pairs.reshape(tile.shape[0] // 32, 8, 4, 2, 16), PTX)
    return values.permute(0, 3, 1, 2, 4, 5).reshape(values.shape[0], 16, 4, 32)


@triton.jit
def pack_units(source, out, number, tiles, k_tiles, CODEC: tl.constexpr):
    """Packs the units with the given numbers, from the file's order (u16) into tiles (u32).

    The matrix has `tiles` tiles in all, of which `k_tiles` span its K dimension.
    """
    tile, thread, half = number // 64, number // 2 % 32, number % 2
    row = 16 * (tile // k_tiles) + 8 * half + thread // 4
    CODEC.pack(
        source + row * (k_tiles * CODEC.words // 8),
        4 * (tile % k_tiles) + thread % 4,
        out + tile * CODEC.body_words,
        out + tiles * CODEC.body_words,
        tile,
        thread,
        half,
    )


@triton.jit(do_not_specialize=["tiles", "k_tiles"])
def pack_kernel(
    source, out, tiles, k_tiles, CODEC: tl.constexpr, UNITS: tl.constexpr, PDL: tl.constexpr
):
    """Repacks a matrix into tiles. The grid is (blocks of UNITS units, members)."""
    if PDL:  # the next kernel must not start early, since it may load the matrix before it waits
        gdc_wait()
    before = tl.program_id(1).to(tl.int64) * tiles * CODEC.words
    # Surplus threads repeat the last unit.
    number = tl.minimum(tl.program_id(0) * UNITS + tl.arange(0, UNITS), 64 * tiles - 1)
    pack_units(source + 2 * before, out + before, number, tiles, k_tiles, CODEC)


@triton.jit(do_not_specialize=["tiles", "k_tiles"])
def unpack_kernel(
    matrix,
    codebook,
    out,
    tiles,
    k_tiles,
    CODEC: tl.constexpr,
    WARPS: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
):
    """Dequantises each member to f16 [16 * tiles / k_tiles, 128 * k_tiles], one tile a warp."""
    table = await_table(fetch_codec_table(codebook, CODEC, PTX))
    await_inputs(PDL)
    member, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * WARPS
    matrix += member * tiles * CODEC.words
    # Surplus warps repeat the last tile.
    tile = tl.minimum(first + tl.arange(0, 32 * WARPS) // 32, tiles - 1)
    values = unpack_tiles(
        load_tiles(matrix, tile, CODEC, ""), matrix, tile, table, tiles, CODEC, PTX
    )
    tile = tl.minimum(first + tl.arange(0, WARPS), tiles - 1)[:, None, None]
    row = 16 * (tile // k_tiles) + tl.arange(0, 16)[:, None]
    place = 128 * (16 * member * tiles + row * k_tiles + tile % k_tiles) + tl.arange(0, 128)
    tl.store(out + place, values.reshape(WARPS, 16, 128))
