"""The tiled layout of packed weights, and the kernels that pack and unpack any format.

A matrix is cut into tiles of 16 rows by 128 columns, stored with K varying fastest. A tile follows
the registers of a tensor-core operand: thread 4g + t of a warp holds columns 32t to 32t + 31 of
rows g and g + 8. We call those 32 values a *unit*. Every format has a scale for each unit or half
of one, so a thread dequantises its two units from coalesced loads, with no traffic between threads.

A tile's *body* is some *pieces* of 4 u32 words for each thread, then perhaps single words or bytes.
The scales that a format keeps for each super-block of 256 values are its *headers*, which follow
the last body of the matrix.
"""

import triton
import triton.language as tl

from finback.ops.triton.codecs import floats, grids, integers
from finback.ops.triton.codecs.parts import Codec, four_words
from finback.ops.triton.primitives import await_inputs, split_pair, stack
from finback.ops.triton.tables import await_table, fetch_table
from finback.weights.formats import Format

TILE_ROWS = 16
TILE_COLUMNS = 128

codebook = grids.codebook


def codec(format: Format) -> Codec:
    """Returns the packer, unpacker and tile size of a weight format."""
    return {**floats.CODECS, **integers.CODECS, **grids.CODECS}[format]


@triton.jit
def fetch_codec_table(codebook, CODEC: tl.constexpr, PTX: tl.constexpr):
    return fetch_table(codebook + CODEC.table_start, CODEC.table_words, PTX)


@triton.jit
def load_tiles(matrix, tile, CODEC: tl.constexpr, EVICT: tl.constexpr):
    """Loads each thread's own words of its tile's body, as a tuple of u32 [threads].

    This is separate from `unpack_tiles`, so that a kernel can issue the loads early.
    """
    thread, loaded = tl.arange(0, tile.shape[0]) % 32, ()
    body = matrix + tile * CODEC.body_words
    for start in tl.static_range(0, CODEC.body_words - 127, 128):
        loaded += (four_words(body + start + 4 * thread, EVICT),)
    for start in tl.static_range(CODEC.body_words // 128 * 128, CODEC.body_words - 31, 32):
        loaded += (tl.load(body + start + thread, eviction_policy=EVICT),)
    return loaded


@triton.jit
def unpack_tiles(loaded, matrix, tile, table, tiles, CODEC: tl.constexpr, PTX: tl.constexpr):
    """Dequantises the tiles from `load_tiles`, one a warp -> f16 [warps, 16 rows, 4 units, 32]."""
    thread = tl.arange(0, tile.shape[0]) % 32
    body, headers = matrix + tile * CODEC.body_words, matrix + tiles * CODEC.body_words
    pairs = stack(CODEC.unpack(loaded, body, headers, tile, thread, table, PTX))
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
    await_inputs(PDL)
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
