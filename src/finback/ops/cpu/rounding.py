"""The model's FP8 and FP4 roundings, to and from the bytes of `ops.kv_format`."""

from finback.core.config import Config
from finback.ops.cpu.instructions import from_half, look_up
from finback.ops.cpu.values import Pointer, Value, f32, i8, i16, i32, u8, u16
from finback.ops.cpu.vectors import max_abs, nearest
from finback.ops.cpu.writer import Writer
from finback.ops.kv_format import FP4_BLOCK, FP4_FLOOR, FP4_MAX, FP8_BLOCK, FP8_FLOOR, FP8_MAX

DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def to_half(x: Value) -> Value:
    """Converts f32 to the u16 bits of f16. What is too large, or NaN, becomes infinite."""
    return _narrow(x, mantissa=10, bias=15, top=0x7C00, sign=0x8000).to(u16)


def from_e4m3(k: Writer, codes: Value, scale: Value) -> Value:
    """Decodes and scales FP8 (e4m3) by way of f16, whose exponent has one more bit."""
    halves = (codes.view(i8).to(i16) << 7).view(u16) & 0xBFFF
    is_nan = (halves + 0x80) & 0x4000
    return from_half(k, halves | is_nan) * (scale * 256)


def write_kv_entry(
    k: Writer, config: Config, x: Pointer, values: Pointer, exponents: Pointer
) -> None:
    """Encodes a KV entry: FP8 in blocks, then its RoPE part rounded to bf16 and held as f16."""
    plain = config.head_dim - config.rope_dim
    for at in k.range(0, config.head_dim, FP8_BLOCK):
        block = x[at, FP8_BLOCK]
        scaled, exponents[at // FP8_BLOCK] = _scale(block, FP8_FLOOR, FP8_MAX)
        with k.when(at < plain):
            values[at] = _narrow(scaled, mantissa=3, bias=7, top=0x7F, sign=0x80).to(u8)
    for at in k.range(0, config.rope_dim, k.simd_width):
        bf16 = _drop_bits(x[plain + at, k.simd_width].view(i32), 16) << 16
        (values + plain).view(u16)[at] = to_half(bf16.view(f32))


def read_kv_entry(
    k: Writer, config: Config, values: Pointer, exponents: Pointer, out: Pointer
) -> None:
    """Decodes a KV entry to f32."""
    plain = config.head_dim - config.rope_dim
    for at in k.range(0, plain, FP8_BLOCK):
        out[at] = from_e4m3(k, values[at, FP8_BLOCK], _power_of_two(exponents[at // FP8_BLOCK]))
    out[plain] = from_half(k, (values + plain).view(u16)[0, config.rope_dim])


def write_key(k: Writer, config: Config, x: Pointer, values: Pointer, exponents: Pointer) -> None:
    """Encodes an indexer key as FP4 (e2m1) in blocks."""
    for at in k.range(0, config.index_dim, FP4_BLOCK):
        scaled, exponents[at // FP4_BLOCK] = _scale(x[at, FP4_BLOCK], FP4_FLOOR, FP4_MAX)
        pairs = _narrow(scaled, mantissa=1, bias=1, top=7, sign=8).to(u8).view(u16)
        values[at // 2] = (pairs | pairs >> 4).to(u8)


def read_key(k: Writer, config: Config, values: Pointer, exponents: Pointer, out: Pointer) -> None:
    """Decodes an indexer key to f32."""
    for at in k.range(0, config.index_dim, FP4_BLOCK):
        pairs = values[at // 2, FP4_BLOCK // 2].to(u16)
        doubled = look_up(k, DOUBLED_E2M1, ((pairs | pairs << 4) & 0x0F0F).view(u8)).view(i8)
        out[at] = doubled.to(f32) * (_power_of_two(exponents[at // FP4_BLOCK]) * 0.5)


def _scale(block: Value, floor: float, limit: float) -> tuple[Value, Value]:
    """Divides a block by the least power of two that fits `limit`, and returns its exponent too."""
    least = max_abs(block).at_least(floor) / limit
    exponent = ((least.view(i32) + 0x7FFFFF) >> 23).to(u8)
    return (block / _power_of_two(exponent)).at_least(-limit).at_most(limit), exponent


def _power_of_two(exponent: Value) -> Value:
    return (exponent.to(i32) << 23).view(f32)


def _narrow(x: Value, *, mantissa: int, bias: int, top: int, sign: int) -> Value:
    """Rounds f32 to a smaller float format, with ties to even, and returns the code as i32."""
    size = abs(x)
    normal = _drop_bits(size.view(i32).at_most(0x7F800000), 23 - mantissa)
    subnormal = nearest(size * 2.0 ** (bias - 1 + mantissa))
    code = (size < 2.0 ** (1 - bias)).where(subnormal, normal - ((127 - bias) << mantissa))
    return code.at_most(top) | (x.view(i32) >> 31) & sign


def _drop_bits(bits: Value, count: int) -> Value:
    """Shifts right by `count` bits, rounding to nearest with ties to even."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count
