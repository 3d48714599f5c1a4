"""Vector arithmetic that several kernels share: exp and log, RMSNorm, RoPE, and top-k's search."""

import math
from collections.abc import Callable, Sequence

from finback.ops.cpu.values import Index, Pointer, Value, concatenate, f32, i32, u32
from finback.ops.cpu.writer import Writer

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer, ties to even, in the low bits
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375


def simd_width_for(k: Writer, count: int) -> int:
    """The longest vector that covers `count` values with none left over."""
    return math.gcd(count, k.simd_width)


def nearest(x: Value) -> Value:
    """Rounds f32 of magnitude under 2 ** 22 to the nearest i32, with ties to even."""
    return (x + _ROUNDER).view(i32) - 0x4B400000


def max_abs(x: Value) -> Value:
    """The largest absolute value in a vector, or NaN if it holds one."""
    return abs(x).view(i32).max().view(f32)


def exp(k: Writer, x: Value) -> Value:
    """The exponential function. It is 0 below -87, and stops growing at 88."""
    clamped = x.at_least(-87).at_most(88)
    power = nearest(clamped / math.log(2))
    rest = clamped - power.to(f32) * _LN2_HIGH - power.to(f32) * _LN2_LOW
    series = polynomial(k, rest, [1 / math.factorial(n) for n in range(8)])
    return (x < -87).where(0, series * ((power + 127) << 23).view(f32))


def log(k: Writer, x: Value) -> Value:
    """The natural logarithm, for positive, finite, normal values only."""
    power = (x.view(i32) - 0x3F3504F3) >> 23  # leaves a factor between √½ and √2
    factor = (x.view(i32) - (power << 23)).view(f32)
    ratio = (factor - 1) / (factor + 1)
    series = polynomial(k, ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    return ratio * series + power.to(f32) * math.log(2)


def log1p(k: Writer, x: Value) -> Value:
    rounded = (x + 1) - 1
    return rounded.equals(0).where(x, log(k, x + 1) * (x / rounded))


def sigmoid(k: Writer, x: Value) -> Value:
    return 1 / (1 + exp(k, -x))


def polynomial(k: Writer, x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates by Horner's rule. The coefficients begin with the lowest power's."""
    total = k.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = k.fma(total, x, k.constant(coefficient))
    return total


def inverse_rms(k: Writer, x: Pointer, count: Index, eps: float) -> Value:
    squares = {simd_width: k.variable(k.zeros(simd_width)) for simd_width in (k.simd_width, 1)}
    for at, simd_width in k.sweep(0, k.index(count)):
        squares[simd_width].value = k.fma(
            x[at, simd_width], x[at, simd_width], squares[simd_width].value
        )
    total = squares[k.simd_width].value.sum() + squares[1].value[0]
    return 1 / k.sqrt(total / k.index(count).to(f32) + eps)


def rms_norm(k: Writer, x: Pointer, gain: Pointer, out: Pointer, count: Index, eps: float) -> None:
    factor = inverse_rms(k, x, count, eps)
    for at, simd_width in k.sweep(0, k.index(count)):
        out[at] = gain[at, simd_width] * (x[at, simd_width] * factor)


def rope(k: Writer, x: Pointer, cos_sin: Pointer, count: int) -> None:
    """Applies RoPE in place to `count` values, which it rotates in adjacent pairs."""
    simd_width = simd_width_for(k, count)
    for at in k.range(0, count, simd_width):
        pairs, angles = x[at, simd_width], cos_sin[at, simd_width]
        swapped = pairs[(simd_lane ^ 1 for simd_lane in range(simd_width))]
        x[at] = pairs * angles[0::2].repeat(2) + swapped * (angles[1::2].repeat(2) * (-1, 1))


def hadamard(x: Value) -> Value:
    """The orthonormal Walsh-Hadamard transform of a vector."""
    for _ in range(x.length.bit_length() - 1):
        x = concatenate([x[0::2] + x[1::2], x[0::2] - x[1::2]])
    return x / math.sqrt(x.length)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transposes a tile. Its sides are powers of two, and it has no more columns than rows."""
    count, simd_width = len(rows), rows[0].length
    zipped = [simd_lane // 2 + simd_width * (simd_lane % 2) for simd_lane in range(2 * simd_width)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(rows[: count // 2], rows[count // 2 :], strict=True)
        rows = [
            a.shuffle(b, half)
            for a, b in pairs
            for half in (zipped[:simd_width], zipped[simd_width:])
        ]
    joined = count // simd_width
    return [concatenate(rows[at : at + joined]) for at in range(0, count, joined)]


def add_outer_products(
    k: Writer,
    sums: Sequence[Value],
    count: Index,
    vector: Callable[[Value], Value],
    scalars: Callable[[Value], Sequence[Value]],
) -> list[Value]:
    """The f32 GEMM microkernel: returns sums[j] + Σ vector(i) * scalars(i)[j], in order of i."""
    totals = [k.variable(each) for each in sums]
    for index in k.range(0, count):
        shared = vector(index)
        for total, scalar in zip(totals, scalars(index), strict=True):
            total.value = k.fma(shared, scalar, total.value)
    return [total.value for total in totals]


def ordinal(x: Value) -> Value:
    """Maps f32 to a u32 of the same order. Unlike floats, ordinals order NaN too."""
    bits = (x + 0).view(i32)  # the sum makes both zeros one
    return (bits ^ ((bits >> 31) | -(2**31))).view(u32)


def highest_ordinal(k: Writer, is_enough: Callable[[Value], Value]) -> Value:
    """Bisects for the highest u32 that `is_enough`, which must also hold for all below it."""
    found = k.variable(k.constant(0, u32))
    for place in k.range(0, 32):
        trial = found.value | (k.constant(2**31, u32) >> place.to(u32))
        found.value = is_enough(trial).where(trial, found.value)
    return found.value


def first_highest(
    k: Writer, count: int, simd_width: int, ordinals: Callable[[Value], Value]
) -> Value:
    """The first argmax of `count` ordinals, as i32. `ordinals(i)` loads a vector."""
    best, places = k.variable(k.zeros(simd_width, u32)), k.variable(k.zeros(simd_width, i32))
    for at in k.range(0, count, simd_width):
        found = ordinals(at)
        places.value = (found > best.value).where(at.to(i32), places.value)
        best.value = best.value.at_least(found)
    indices = places.value + range(simd_width)
    return best.value.equals(best.value.max()).where(indices, count).reduce(Value.at_most)
