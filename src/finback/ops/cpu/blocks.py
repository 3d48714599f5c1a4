"""A decoder for each weight format, from its blocks in the file to what GEMV and GEMM multiply.

The byte offsets follow ggml's `block_*` structs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from finback.ops.cpu.instructions import bits_of, from_half, gather, look_up
from finback.ops.cpu.rounding import DOUBLED_E2M1, from_e4m3
from finback.ops.cpu.values import Pointer, Value, concatenate, f32, i8, i32, u8, u16, u32, u64
from finback.ops.cpu.writer import Writer
from finback.weights import formats
from finback.weights.formats import Format, grid, ternary_grid

_GRID_ZERO = 64  # above every magnitude in a grid
_TERNARY_ZERO = 9  # the largest magnitude of IQ1, in eighths


@dataclass(frozen=True)
class Codes:
    """Decoded integer weights, which stand for `factor * scale * (code - zero) - lower * minimum`.

    Each group of 16 or 32 codes has a whole scale and minimum, so a unit's sums are exact. `factor`
    and `lower` are ggml's d and dmin: f32, with one for each unit of 32.
    """

    codes: Value  # u8 of at most `largest`, or i8
    largest: int
    factor: Value
    scales: Value | None = None  # of any integer kind, as are the minima; None stands for 1
    zero: int = 0
    lower: Value | None = None
    minima: Value | None = None

    @property
    def group(self) -> int:
        return 32 if self.scales is None else self.codes.length // self.scales.length

    @property
    def has_offsets(self) -> bool:
        return self.zero != 0 or self.minima is not None

    def steps_and_offsets(self) -> list[Value]:
        """Each group's f32 step, and its offset if it has one: a weight is step * code + offset."""
        groups = 32 // self.group
        steps = (
            self.factor if self.scales is None else self.factor.repeat(groups) * self.scales.to(f32)
        )
        if self.lower is not None and self.minima is not None:
            return [steps, -self.lower.repeat(groups) * self.minima.to(f32)]
        return [steps, steps * -self.zero] if self.zero else [steps]


def _q8_0(k: Writer, data: Pointer, count: int) -> Codes:
    blocks = [data + 34 * block for block in range(count // 32)]
    codes = concatenate([block.view(i8)[2, 32] for block in blocks])
    # Block n's factor is the nth f16 from byte 32 * n on, so blends gather them.
    units = count // 32
    factors = data.view(u16)[0, units]
    for block in range(1, units):
        picks = [unit + units * (unit == block) for unit in range(units)]
        factors = factors.shuffle(data.view(u16)[16 * block, units], picks)
    return Codes(codes, 128, from_half(k, factors))


def _mxfp4(k: Writer, data: Pointer, count: int) -> Codes:
    blocks = [data + 17 * block for block in range(count // 32)]
    nibbles = _fields(concatenate([block[1, 16] for block in blocks]), bits=4, run=16)
    scales = _from_e8m0(concatenate([block[0] for block in blocks]))
    codes = look_up(k, [12 + value for value in DOUBLED_E2M1], nibbles)
    return _centred(codes, 12, scales * 0.5, None)


def _q2_k(k: Writer, block: Pointer, _: int) -> Codes:
    # A unit's two bytes share a word, so taking its groups apart again needs no shuffle.
    words = block.view(u16)[0, 8].to(i32)
    fields = [words >> shift & 15 for shift in (0, 4, 8, 12)]
    in_order = [group // 2 + group % 2 * 8 for group in range(16)]
    scales, minima = (fields[first].shuffle(fields[first + 2], in_order) for first in range(2))
    codes = _fields(block[16, 64], bits=2, run=32)
    return Codes(codes, 3, _half(k, block, 80), scales, lower=_half(k, block, 82), minima=minima)


def _q3_k(k: Writer, block: Pointer, _: int) -> Codes:
    codes = _fields(block[32, 64], bits=2, run=32) | _fields(block[0, 32], bits=1, run=32, up=2)
    scales = _fields(block[96, 8], bits=4, run=8) | _fields(block[104, 4], bits=2, run=4, up=4)
    return _centred(codes, 4, _half(k, block, 108), scales.view(i8) - 32)


def _q4_k(k: Writer, block: Pointer, _: int) -> Codes:
    return _in_eight_groups(k, block, _fields(block[16, 128], bits=4, run=32), 15)


def _q5_k(k: Writer, block: Pointer, _: int) -> Codes:
    codes = _fields(block[48, 128], bits=4, run=32) | _fields(block[16, 32], bits=1, run=32, up=4)
    return _in_eight_groups(k, block, codes, 31)


def _q6_k(k: Writer, block: Pointer, _: int) -> Codes:
    codes = _fields(block[0, 128], bits=4, run=64) | _fields(block[128, 64], bits=2, run=32, up=4)
    return _centred(codes, 32, _half(k, block, 208), block.view(i8)[192, 16])


def _iq1_s(k: Writer, block: Pointer, _: int) -> Codes:
    pages = (block + 34).view(u16)
    high = [pages[at // 4].to(u32) >> at % 4 * 3 for at in range(32)]
    words = pages[0, 8].to(u32)
    return _ternary(k, block + 2, high, words >> 15, _half(k, block, 0), words >> 12)


def _iq1_m(k: Writer, block: Pointer, _: int) -> Codes:
    high = [block[32 + at // 2].to(u32) >> at % 2 * 4 for at in range(32)]
    words = (block + 48).view(u16)[0, 4].to(u32)  # their top nibbles spell the factor
    factor = from_half(k, ((words >> 12) << (0, 4, 8, 12)).sum().to(u16).spread(8))
    negative = _neighbours(block[32, 16], bits=4) >> 3
    return _ternary(k, block, high, negative, factor, words.repeat(4) >> (0, 3, 6, 9))


def _iq2_xxs(k: Writer, block: Pointer, _: int) -> Codes:
    words = (block + 2).view(u32)[0, 16][1::2]
    table = _grid(k, formats.IQ2_XXS)
    points = gather(k, table, [block[2 + 8 * (at // 4) + at % 4] for at in range(32)])
    return _signed(k, points, _seven_signs(words), _half(k, block, 0) / 8, words >> 28)


def _iq2_xs(k: Writer, block: Pointer, _: int) -> Codes:
    words = (block + 2).view(u16)
    points = gather(k, _grid(k, formats.IQ2_XS), [words[at] & 511 for at in range(32)])
    signs = _with_parity((words[0, 32] >> 9).to(u8).view(u32))
    return _signed(k, points, signs, _half(k, block, 0) / 8, _neighbours(block[66, 8], bits=4))


def _iq2_s(k: Writer, block: Pointer, _: int) -> Codes:
    high = [block[66 + at].to(u32) for at in range(8)]
    indices = [block[2 + at].to(u32) | high[at // 4] << (8 - at % 4 * 2) & 768 for at in range(32)]
    points, scales = gather(k, _grid(k, formats.IQ2_S), indices), _neighbours(block[74, 8], bits=4)
    return _signed(k, points, block[34, 32], _half(k, block, 0) / 8, scales)


def _iq3_xxs(k: Writer, block: Pointer, _: int) -> Codes:
    words = (block + 66).view(u32)[0, 8]
    points = gather(k, _grid(k, formats.IQ3_XXS), [block[2 + at] for at in range(64)])
    return _signed(k, points, _seven_signs(words), _half(k, block, 0) / 4, words >> 28)


def _iq3_s(k: Writer, block: Pointer, _: int) -> Codes:
    high = [block[66 + at].to(u32) for at in range(8)]
    indices = [block[2 + at].to(u32) | high[at // 8] << (8 - at % 8) & 256 for at in range(64)]
    points, scales = gather(k, _grid(k, formats.IQ3_S), indices), _neighbours(block[106, 4], bits=4)
    return _signed(k, points, block[74, 32], _half(k, block, 0), scales)


def _iq4_nl(k: Writer, data: Pointer, count: int) -> Codes:
    blocks = [data + 18 * block for block in range(count // 32)]
    nibbles = _fields(concatenate([block[2, 16] for block in blocks]), bits=4, run=16)
    codes = look_up(k, [value % 256 for value in formats.IQ4_NL_VALUES], nibbles).view(i8)
    return Codes(codes, 127, from_half(k, concatenate([block.view(u16)[0] for block in blocks])))


def _fp8_32(k: Writer, block: Pointer, _: int) -> Value:
    return from_e4m3(k, block[4, 128], _from_e8m0(block[0, 4]).repeat(32))


def _from_e8m0(exponents: Value) -> Value:
    wide = exponents.to(u32)
    return wide.equals(255).where(0x7FC00000, (wide << 23).at_least(1 << 22)).view(f32)


def _half(k: Writer, block: Pointer, offset: int) -> Value:
    """An f16 of a block of 256, as f32 for each of its units."""
    return from_half(k, (block + offset).view(u16)[0].spread(8))


def _fields(packed: Value, *, bits: int, run: int, up: int = 0) -> Value:
    """Unpacks bit fields that ggml interleaves in runs of bytes, shifted left by `up`.

    Each run gives the lowest field of each of its bytes, then the next field of each, and so on.
    """
    words, per_run = packed.view(u32), run // 4
    places = [
        (start + word, shift)
        for start in range(0, words.length, per_run)
        for shift in range(0, 8, bits)
        for word in range(per_run)
    ]
    fields = words[(word for word, _ in places)] >> [shift for _, shift in places]
    return ((fields & 0x01010101 * ((1 << bits) - 1)) << up).view(u8)


def _neighbours(packed: Value, *, bits: int) -> Value:
    """Unpacks bit fields that lie in order: each byte gives all of its own, lowest first."""
    return (packed.to(u32).repeat(8 // bits) >> range(0, 8, bits)) & ((1 << bits) - 1)


def _centred(codes: Value, zero: int, factor: Value, scales: Value | None) -> Codes:
    """The `Codes` of a symmetric format, in which the code `zero` stands for 0."""
    return Codes(codes, min(2 * zero, 127), factor, scales, zero)


def _in_eight_groups(k: Writer, block: Pointer, codes: Value, largest: int) -> Codes:
    """Joins codes to the six-bit scales and minima with which Q4_K's and Q5_K's blocks begin."""
    words = block.view(u32)[0, 4]
    low = (words[1, 3, 2, 3] >> (0, 0, 0, 4)) & (0x3F3F3F3F, 0x0F0F0F0F)
    high = (words[1, 1, 2, 2] >> 2) & (0, 0x30303030)
    scales, minima = (low | high).view(u8).split(8)
    factor, lower = _half(k, block, 0), _half(k, block, 2)
    return Codes(codes, largest, factor, scales, lower=lower, minima=minima)


def _grid(k: Writer, format: Format) -> Pointer:
    """Embeds an IQ format's codebook, biased by `_GRID_ZERO` so that its codes are unsigned."""
    points = grid(format)
    return k.table((points + _GRID_ZERO).tobytes(), u64 if points.shape[1] == 8 else u32)


def _ternary(
    k: Writer, low: Pointer, high: Sequence[Value], negative: Value, factor: Value, scales: Value
) -> Codes:
    """The `Codes` of an IQ1 format, in eighths: a point of the grid, shifted up or down by one.

    A point's index is a byte at `low` and three bits of `high`, and a scale is three bits too.
    """
    table = k.table((8 * ternary_grid() + 1 + _TERNARY_ZERO).tobytes(), u64)
    points = gather(k, table, [low[at].to(u32) | (high[at] & 7) << 8 for at in range(32)])
    codes = points.view(u32) - (negative * 0x02020202).repeat(64 // negative.length)
    return _centred(codes.view(u8), _TERNARY_ZERO, factor / 8, (2 * (scales & 7) + 1).view(i32))


def _seven_signs(words: Value) -> Value:
    """Expands the four seven-bit sign fields of each word into a byte of eight signs each."""
    spread = words & 0x7F
    for byte in (1, 2, 3):
        spread |= (words << byte) & (0x7F << 8 * byte)
    return _with_parity(spread)


def _with_parity(words: Value) -> Value:
    """Sets each byte's top bit to the parity of the other seven."""
    parity = words
    for shift in (4, 2, 1):
        parity ^= parity << shift
    return (words | parity & 0x80808080).view(u8)


def _signed(k: Writer, points: Value, signs: Value, factor: Value, scales: Value) -> Codes:
    """The `Codes` of an IQ format, from its codebook's points, its sign bits and its scales."""
    codes = bits_of(k, signs).where(2 * _GRID_ZERO - points.view(u8), points.view(u8))
    return _centred(codes, _GRID_ZERO, factor, (2 * scales + 1).view(i32))


# A decoder takes the address of a block and a count of values, which is a whole number of blocks.
INTEGER_DECODERS: Mapping[Format, Callable[[Writer, Pointer, int], Codes]] = MappingProxyType(
    {
        formats.Q8_0: _q8_0,
        formats.MXFP4: _mxfp4,
        formats.Q2_K: _q2_k,
        formats.Q3_K: _q3_k,
        formats.Q4_K: _q4_k,
        formats.Q5_K: _q5_k,
        formats.Q6_K: _q6_k,
        formats.IQ1_S: _iq1_s,
        formats.IQ1_M: _iq1_m,
        formats.IQ2_XXS: _iq2_xxs,
        formats.IQ2_XS: _iq2_xs,
        formats.IQ2_S: _iq2_s,
        formats.IQ3_XXS: _iq3_xxs,
        formats.IQ3_S: _iq3_s,
        formats.IQ4_NL: _iq4_nl,
    }
)
FLOAT_DECODERS: Mapping[Format, Callable[[Writer, Pointer, int], Value]] = MappingProxyType(
    {
        formats.F32: lambda k, data, count: data.view(f32)[0, count],
        formats.F16: lambda k, data, count: from_half(k, data.view(u16)[0, count]),
        formats.BF16: lambda k, data, count: (data.view(u16)[0, count].to(u32) << 16).view(f32),
        formats.FP8: lambda k, block, _: from_e4m3(k, block[4, 128], block.view(f32)[0]),
        formats.FP8_32: _fp8_32,
    }
)
