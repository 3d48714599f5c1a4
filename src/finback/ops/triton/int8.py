"""The arithmetic of routed experts on int8 inputs, which the CPU's GEMV shares bit for bit.

An input's *unit* is 32 values with one f32 scale, as a weight's is. Integer sums are exact, and
every float operation here is one that IEEE 754 defines, in an order that the compiler cannot fuse
or change.

A quantised row of K inputs is `row_words(K)` u32: the K codes, and then a *header* of two words for
each unit. Those are its scale, and the sums of its first and last 16 codes as two i16.
"""

import triton
import triton.language as tl
from triton.language import core
from triton.language.target_info import is_hip

from finback.ops.swiglu import EXP2_TERMS
from finback.ops.triton.codecs.parts import four_words
from finback.ops.triton.primitives import stack

_EXP2_TERMS = tl.constexpr(EXP2_TERMS[::-1])
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in a float's low bits
_ROUNDER_BITS = tl.constexpr(0x4B400000)
_LEAST_BITS = tl.constexpr(0x0DA24260)  # 1e-30, the least maximum that a unit is scaled for


@triton.constexpr_function
def row_words(inputs):
    return inputs // 4 + inputs // 16


@triton.jit
def _rounded_product(a, b):
    """Returns a * b, which no later addition can fuse with."""
    return tl.fma(a, b, tl.zeros_like(a))


@triton.jit
def _nearest(x):
    """Rounds f32 below 2**22 to i32, with ties to even."""
    return (x + _ROUNDER).to(tl.int32, bitcast=True) - _ROUNDER_BITS


@triton.jit
def swiglu(gate, up, limit):
    """Returns the clamped SwiGLU. No two processors have the same exp, so this spells one out."""
    gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
    up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    power = tl.maximum(tl.minimum(gate * -1.4426950408889634, 126.0), -126.0)
    whole = (power + _ROUNDER) - _ROUNDER
    fraction, exp = power - whole, tl.full(gate.shape, _EXP2_TERMS[0], tl.float32)
    for i in tl.static_range(1, 7):
        exp = tl.fma(exp, fraction, _EXP2_TERMS[i])
    exp = (exp.to(tl.int32, bitcast=True) + (_nearest(whole) << 23)).to(tl.float32, bitcast=True)
    return tl.div_rn(gate, 1 + exp) * up


@triton.jit
def store_units(row, unit, values, present, INPUTS: tl.constexpr):
    """Quantises f32 [n, 32] into the n units with the given numbers, of the rows at `row`."""
    # As integers NaN is the largest, so it reaches the scale and fails the request.
    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    largest = tl.maximum(largest, _LEAST_BITS).to(tl.float32, bitcast=True)
    inverse = tl.div_rn(tl.full(largest.shape, 127.0, tl.float32), largest)
    codes = _nearest(_rounded_product(values, inverse[:, None])).to(tl.int8)
    column = tl.arange(0, 32)[None, :]
    first = (row + 8 * unit).to(tl.pointer_type(tl.int8))
    tl.store(first[:, None] + column, codes, mask=present[:, None])
    # The first sum is offset, so that it does not borrow from the second.
    sums = (tl.sum(codes.to(tl.int32) << (column & 16), 1) + 0x8000) ^ 0x8000
    header = row + INPUTS // 4 + 2 * unit
    tl.store(header, (largest * (1 / 127)).to(tl.uint32, bitcast=True), mask=present)
    tl.store(header + 1, sums, mask=present)


@triton.jit
def quantize(x, out, token, first_unit, UNITS: tl.constexpr, INPUTS: tl.constexpr):
    """Quantises UNITS units of one token's row of f16 [T, INPUTS] into its row of `out`."""
    unit = first_unit + tl.arange(0, UNITS)
    place, present = x + token * INPUTS + 32 * unit[:, None] + tl.arange(0, 32), unit < INPUTS // 32
    values = tl.load(place, mask=present[:, None], other=0.0).to(tl.float32)
    store_units(out + token * row_words(INPUTS), unit, values, present, INPUTS)


@triton.jit
def load_unit(codes, header, PTX: tl.constexpr):
    """Loads one unit for each thread, and returns its 8 words of codes, its scale and its sums."""
    words = four_words(codes, "", PTX) + four_words(codes + 4, "", PTX)
    if PTX:
        code: tl.constexpr = "ld.global.v2.b32 {$0, $1}, [$2];"
        scale, sums = tl.inline_asm_elementwise(
            code, "=r,=r,l", [header], (tl.float32, tl.uint32), False, 1
        )
        return words, scale, sums
    else:
        return words, tl.load(header).to(tl.float32, bitcast=True), tl.load(header + 1)


@core.extern
def _amd_dot(a, b, total, clamp, _semantic=None):
    """LLVM's name for the dot product of four bytes, which each AMD generation spells its way."""
    overloads = {(tl.uint32, tl.uint32, tl.int32, tl.int1): ("llvm.amdgcn.sdot4", tl.int32)}
    return core.extern_elementwise(
        "", "", [a, b, total, clamp], overloads, True, _semantic=_semantic
    )


@triton.jit
def _dot(a, b, total, PTX: tl.constexpr):
    """Adds the dot product of two tuples of words of int8 to `total`."""
    if PTX:
        code: tl.constexpr = "dp4a.s32.s32 $0, $1, $2, $3;"
        for i in tl.static_range(len(a)):
            total = tl.inline_asm_elementwise(
                code, "=r,r,r,r", [a[i], b[i], total], tl.int32, True, 1
            )
        return total
    elif is_hip():
        for i in tl.static_range(len(a)):
            total = _amd_dot(a[i], b[i], total, False)
        return total
    else:
        a, b = stack(a).to(tl.int32), stack(b).to(tl.int32)
        products = (a >> 24) * (b >> 24)
        for shift in tl.static_range(8, 32, 8):
            products += (a << shift >> 24) * (b << shift >> 24)
        return total + tl.sum(products.reshape(a.shape[0], a.numel // a.shape[0]), 1)


@triton.jit
def _times_minima(sums, minima, PTX: tl.constexpr):
    """Returns the dot product of a word's two i16 and another's two low bytes."""
    if PTX:
        code: tl.constexpr = "dp2a.lo.s32.u32 $0, $1, $2, 0;"
        return tl.inline_asm_elementwise(code, "=r,r,r", [sums, minima], tl.int32, True, 1)
    else:
        sums, minima = sums.to(tl.int32), minima.to(tl.int32)
        return (sums << 16 >> 16) * (minima & 255) + (sums >> 16) * ((minima >> 8) & 255)


@triton.jit
def product(weights, inputs, PTX: tl.constexpr):
    """Multiplies a unit from `codecs` by one from `load_unit`, all but the input's scale -> f32."""
    codes, factor, scales, minima, _ = weights
    words, _, sums = inputs
    if len(scales) == 0:
        total = _dot(codes, words, 0, PTX)
    else:
        total = scales[0] * _dot(codes[:4], words[:4], 0, PTX)
        total += scales[1] * _dot(codes[4:], words[4:], 0, PTX)
    value = factor * total.to(tl.float32)  # in every format the total is below 2**24
    if len(minima) > 0:
        value = tl.fma(minima[1], _times_minima(sums, minima[0], PTX).to(tl.float32), value)
    return value
