"""Pieces of arithmetic that several kernels share."""

import math
from collections.abc import Callable, Sequence

from finback.ops.cpu.values import Index, Pointer, Value, concatenate, f32, i32, u32
from finback.ops.cpu.writer import Writer

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer, ties to even, in the low bits
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375


def lanes_for(k: Writer, count: int) -> int:
    """The longest vector that covers `count` values with none left over."""
    return math.gcd(count, k.lanes)


def nearest(x: Value) -> Value:
    """f32 of under 2 ** 22 -> i32, ties to even."""
    return (x + _ROUNDER).view(i32) - 0x4B400000


def largest_size(x: Value) -> Value:
    """The largest absolute value, or NaN if there is one."""
    return abs(x).view(i32).max().view(f32)


def exp(k: Writer, x: Value) -> Value:
    """0 below -87, and it stops growing at 88."""
    clamped = x.at_least(-87).at_most(88)
    power = nearest(clamped / math.log(2))
    rest = clamped - power.to(f32) * _LN2_HIGH - power.to(f32) * _LN2_LOW
    series = _polynomial(k, rest, [1 / math.factorial(n) for n in range(8)])
    return (x < -87).where(0, series * ((power + 127) << 23).view(f32))


def log(k: Writer, x: Value) -> Value:
    """For positive, finite, normal values."""
    power = (x.view(i32) - 0x3F3504F3) >> 23  # leaves a factor between √½ and √2
    factor = (x.view(i32) - (power << 23)).view(f32)
    ratio = (factor - 1) / (factor + 1)
    series = _polynomial(k, ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    return ratio * series + power.to(f32) * math.log(2)


def log1p(k: Writer, x: Value) -> Value:
    rounded = (x + 1) - 1
    return rounded.equals(0).where(x, log(k, x + 1) * (x / rounded))


def sigmoid(k: Writer, x: Value) -> Value:
    return 1 / (1 + exp(k, -x))


def _polynomial(k: Writer, x: Value, coefficients: Sequence[float]) -> Value:
    total = k.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = k.fma(total, x, k.constant(coefficient))
    return total


def inverse_rms(k: Writer, x: Pointer, count: Index, eps: float) -> Value:
    squares = {lanes: k.variable(k.zeros(lanes)) for lanes in (k.lanes, 1)}
    for at, lanes in k.sweep(0, k.index(count)):
        squares[lanes].value = k.fma(x[at, lanes], x[at, lanes], squares[lanes].value)
    total = squares[k.lanes].value.sum() + squares[1].value[0]
    return 1 / k.sqrt(total / k.index(count).to(f32) + eps)


def rms_norm(k: Writer, x: Pointer, gain: Pointer, out: Pointer, count: Index, eps: float) -> None:
    factor = inverse_rms(k, x, count, eps)
    for at, lanes in k.sweep(0, k.index(count)):
        out[at] = gain[at, lanes] * (x[at, lanes] * factor)


def rotate(k: Writer, x: Pointer, cos_sin: Pointer, count: int) -> None:
    """Turns `count` values in place, in adjacent pairs."""
    lanes = lanes_for(k, count)
    for at in k.range(0, count, lanes):
        pairs, turn = x[at, lanes], cos_sin[at, lanes]
        swapped = pairs[(lane ^ 1 for lane in range(lanes))]
        x[at] = pairs * turn[0::2].repeat(2) + swapped * (turn[1::2].repeat(2) * (-1, 1))


def hadamard(x: Value) -> Value:
    for _ in range(x.lanes.bit_length() - 1):
        x = concatenate([x[0::2] + x[1::2], x[0::2] - x[1::2]])
    return x / math.sqrt(x.lanes)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """For powers of two, with at least as many rows as lanes."""
    count, lanes = len(rows), rows[0].lanes
    zipped = [lane // 2 + lanes * (lane % 2) for lane in range(2 * lanes)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(rows[: count // 2], rows[count // 2 :], strict=True)
        rows = [a.shuffle(b, half) for a, b in pairs for half in (zipped[:lanes], zipped[lanes:])]
    pieces = count // lanes
    return [concatenate(rows[at : at + pieces]) for at in range(0, count, pieces)]


def add_outer_products(
    k: Writer,
    sums: Sequence[Value],
    count: Index,
    vector: Callable[[Value], Value],
    scalars: Callable[[Value], Sequence[Value]],
) -> list[Value]:
    """The heart of a float matrix product: sums[j] + Σ vector(i) * scalars(i)[j], in order."""
    totals = [k.variable(each) for each in sums]
    for index in k.range(0, count):
        shared = vector(index)
        for total, scalar in zip(totals, scalars(index), strict=True):
            total.value = k.fma(shared, scalar, total.value)
    return [total.value for total in totals]


def rank(x: Value) -> Value:
    """f32 -> u32 in the same order. Unlike floats, ranks are ordered even if some are NaN."""
    bits = (x + 0).view(i32)  # the sum makes both zeros one
    return (bits ^ ((bits >> 31) | -(2**31))).view(u32)


def highest_rank(k: Writer, is_enough: Callable[[Value], Value]) -> Value:
    """The highest u32 for which a condition holds, given that it holds for all below that."""
    found = k.variable(k.constant(0, u32))
    for place in k.range(0, 32):
        trial = found.value | (k.constant(2**31, u32) >> place.to(u32))
        found.value = is_enough(trial).where(trial, found.value)
    return found.value


def first_highest(k: Writer, count: int, lanes: int, ranks: Callable[[Value], Value]) -> Value:
    """The index, as i32, of the first of the highest ranks. `ranks` gives a vector at an index."""
    best, places = k.variable(k.zeros(lanes, u32)), k.variable(k.zeros(lanes, i32))
    for at in k.range(0, count, lanes):
        found = ranks(at)
        places.value = (found > best.value).where(at.to(i32), places.value)
        best.value = best.value.at_least(found)
    indices = places.value + range(lanes)
    return best.value.equals(best.value.max()).where(indices, count).reduce(Value.at_most)
