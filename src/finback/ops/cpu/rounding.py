"""The model's FP8 and FP4 roundings, to and from the bytes of `ops.kv_format`."""

from finback.core.config import V41, Config
from finback.ops.cpu.instructions import from_half, look_up
from finback.ops.cpu.values import Pointer, Value, f32, i8, i16, i32, u8, u16
from finback.ops.cpu.vectors import max_abs, nearest
from finback.ops.cpu.writer import Writer
from finback.ops.kv_format import (
    FP4_BLOCK,
    FP4_FLOOR,
    FP4_MAX,
    FP8_BLOCK,
    FP8_FLOOR,
    FP8_MAX,
    V41_KV_BLOCK,
    V41_KV_FLOOR,
    V41_WINDOW_BLOCK,
    compressed_kv_bytes,
)

DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def to_half(x: Value) -> Value:
    """Converts f32 to the u16 bits of f16. What is too large, or NaN, becomes infinite."""
    return _narrow(x, mantissa=10, bias=15, top=0x7C00, sign=0x8000).to(u16)


def from_e4m3(k: Writer, codes: Value, scale: Value) -> Value:
    """Decodes and scales FP8 (e4m3) by way of f16, whose exponent has one more bit."""
    halves = (codes.view(i8).to(i16) << 7).view(u16) & 0xBFFF
    is_nan = (halves + 0x80) & 0x4000
    return from_half(k, halves | is_nan) * (scale * 256)


def round_window_entry(k: Writer, config: Config, x: Pointer) -> None:
    """Rounds a window KV entry in place. V4's is rounded as its compressed KV is."""
    if config.architecture == V41:
        for at in k.range(0, config.head_dim, V41_WINDOW_BLOCK):
            scaled, exponent = _scale(x[at, V41_WINDOW_BLOCK], FP8_FLOOR, FP8_MAX)
            x[at] = from_e4m3(k, _to_e4m3(scaled), _power_of_two(exponent))
    else:
        values, exponents = (k.scratch(u8, size) for size in compressed_kv_bytes(config, True))
        write_kv_entry(k, config, x, values, exponents)
        read_kv_entry(k, config, values, exponents, x)


def write_kv_entry(
    k: Writer, config: Config, x: Pointer, values: Pointer, exponents: Pointer
) -> None:
    """Encodes a compressed KV entry in its architecture's format."""
    write = _write_fp4_entry if config.architecture == V41 else _write_fp8_entry
    write(k, config, x, values, exponents)


def read_kv_entry(
    k: Writer, config: Config, values: Pointer, exponents: Pointer, out: Pointer
) -> None:
    """Decodes a compressed KV entry to f32."""
    read = _read_fp4_entry if config.architecture == V41 else _read_fp8_entry
    read(k, config, values, exponents, out)


def write_key(k: Writer, config: Config, x: Pointer, values: Pointer, exponents: Pointer) -> None:
    """Encodes an indexer key as FP4 (e2m1) in blocks."""
    for at in k.range(0, config.index_dim, FP4_BLOCK):
        scaled, exponents[at // FP4_BLOCK] = _scale(x[at, FP4_BLOCK], FP4_FLOOR, FP4_MAX)
        values[at // 2] = _pack_e2m1(scaled)


def read_key(k: Writer, config: Config, values: Pointer, exponents: Pointer, out: Pointer) -> None:
    """Decodes an indexer key to f32."""
    for at in k.range(0, config.index_dim, FP4_BLOCK):
        doubled = _unpack_doubled_e2m1(k, values[at // 2, FP4_BLOCK // 2])
        out[at] = doubled * (_power_of_two(exponents[at // FP4_BLOCK]) * 0.5)


def _write_fp8_entry(
    k: Writer, config: Config, x: Pointer, values: Pointer, exponents: Pointer
) -> None:
    """Encodes V4's entry: FP8 in blocks, then its RoPE part rounded to bf16 and held as f16."""
    plain = config.head_dim - config.rope_dim
    for at in k.range(0, config.head_dim, FP8_BLOCK):
        block = x[at, FP8_BLOCK]
        scaled, exponents[at // FP8_BLOCK] = _scale(block, FP8_FLOOR, FP8_MAX)
        with k.when(at < plain):
            values[at] = _to_e4m3(scaled)
    for at in k.range(0, config.rope_dim, k.simd_width):
        bf16 = _drop_bits(x[plain + at, k.simd_width].view(i32), 16) << 16
        (values + plain).view(u16)[at] = to_half(bf16.view(f32))


def _read_fp8_entry(
    k: Writer, config: Config, values: Pointer, exponents: Pointer, out: Pointer
) -> None:
    plain = config.head_dim - config.rope_dim
    for at in k.range(0, plain, FP8_BLOCK):
        out[at] = from_e4m3(k, values[at, FP8_BLOCK], _power_of_two(exponents[at // FP8_BLOCK]))
    out[plain] = from_half(k, (values + plain).view(u16)[0, config.rope_dim])


def _write_fp4_entry(
    k: Writer, config: Config, x: Pointer, values: Pointer, scales: Pointer
) -> None:
    """Encodes V4.1's entry: FP4 in blocks whose FP8 scales are rounded to the nearest."""
    for at in k.range(0, config.head_dim, V41_KV_BLOCK):
        block = x[at, V41_KV_BLOCK]
        largest = max_abs(block).at_least(V41_KV_FLOOR).at_most(FP4_MAX * FP8_MAX)
        scales[at // V41_KV_BLOCK] = code = _to_e4m3(largest / FP4_MAX)
        scaled = block / from_e4m3(k, code, k.constant(1))
        values[at // 2] = _pack_e2m1(scaled.at_least(-FP4_MAX).at_most(FP4_MAX))


def _read_fp4_entry(
    k: Writer, config: Config, values: Pointer, scales: Pointer, out: Pointer
) -> None:
    blocks, size = config.head_dim // V41_KV_BLOCK, 4 * V41_KV_BLOCK
    halved = k.scratch(f32, blocks)
    halved[0] = from_e4m3(k, scales[0, blocks], k.constant(0.5))
    for at in k.range(0, config.head_dim, size):
        doubled = _unpack_doubled_e2m1(k, values[at // 2, size // 2])
        for block, part in enumerate(doubled.split(V41_KV_BLOCK)):
            out[at + block * V41_KV_BLOCK] = part * halved[at // V41_KV_BLOCK + block]


def _to_e4m3(x: Value) -> Value:
    return _narrow(x, mantissa=3, bias=7, top=0x7F, sign=0x80).to(u8)


def _pack_e2m1(scaled: Value) -> Value:
    """Rounds values within ±6 to e2m1, two to a byte."""
    pairs = _narrow(scaled, mantissa=1, bias=1, top=7, sign=8).to(u8).view(u16)
    return (pairs | pairs >> 4).to(u8)


def _unpack_doubled_e2m1(k: Writer, packed: Value) -> Value:
    """Twice each nibble's value, as f32. Doubled, they are whole and fit a table of bytes."""
    pairs = packed.to(u16)
    return look_up(k, DOUBLED_E2M1, ((pairs | pairs << 4) & 0x0F0F).view(u8)).view(i8).to(f32)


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
