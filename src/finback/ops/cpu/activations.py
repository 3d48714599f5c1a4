"""What feeds a GEMV or GEMM: inputs rounded to int8, and the SwiGLU between an expert's matrices.

The GPU's routed experts do the same operations in the same order, so that both give the same bits.
"""

import math

from finback.ops.cpu.arguments import ByteRows, Count, Floats, Number
from finback.ops.cpu.instructions import MAX_ACTIVATION
from finback.ops.cpu.values import Pointer, Value, f32, i8, i32
from finback.ops.cpu.vectors import max_abs, nearest, polynomial
from finback.ops.cpu.writer import Writer
from finback.ops.swiglu import EXP2_TERMS

UNIT = 32  # inputs that share a scale


def quantized_bytes(inputs: int) -> int:
    """The size of a row of `Quantized` activations."""
    return inputs * 3 // 2 + math.ceil(inputs / 256) * 256


class Quantized:
    """A row of int8 activations, much like ggml's Q8_1 but in planes.

    After the codes come four planes with an f32 for each unit: its scale, the sum of its codes, and
    the sums of its first and of its second half. A format's zero point and minima multiply those.
    Last come the codes again, `by_place`: each 256 as the transpose of [32, 8].
    """

    def __init__(self, row: Pointer, inputs: Value) -> None:
        self.codes, self.scales = row.view(i8), (row + inputs).view(f32)
        self.by_place = self.codes + inputs * 3 // 2
        self._units = inputs // UNIT

    def sums(self, group: int, part: Value | int) -> Pointer:
        """The plane of the sums of each unit's `part`th `group` codes."""
        return self.scales + self._units * (part + UNIT // group)


def quantize(k: Writer, row: Value, x: Floats, out: ByteRows, inputs: Count) -> None:
    """Quantises one row of f32 activations into the layout of `Quantized`."""
    quantized = Quantized(out[row], inputs)
    for unit in k.range(0, inputs // UNIT):
        values = x[row * inputs + unit * UNIT, UNIT]
        largest = max_abs(values).at_least(1e-30)
        # An infinite input makes every code 0, so that its infinite scale makes each product NaN.
        codes = nearest(values * (MAX_ACTIVATION / largest)).to(i8)
        low, high = (half.to(i32).sum() for half in codes.split(16))
        quantized.codes[unit * UNIT] = codes
        words = codes[(8 * point + place for place in range(8) for point in range(4))].view(i32)
        for place in range(8):
            quantized.by_place.view(i32)[unit // 8 * 64 + unit % 8 + 8 * place] = words[place]
        quantized.scales[unit] = largest * (1 / MAX_ACTIVATION)
        quantized.sums(UNIT, 0)[unit] = (low + high).to(f32)
        quantized.sums(16, 0)[unit] = low.to(f32)
        quantized.sums(16, 1)[unit] = high.to(f32)


def swiglu(k: Writer, row: Value, gates: Floats, ups: Floats, width: Count, limit: Number) -> None:
    """Computes one row of the clamped SwiGLU, in place of `gates`."""
    for at, simd_width in k.sweep(row * width, (row + 1) * width):
        gate = gates[at, simd_width].at_most(limit)
        up = ups[at, simd_width].at_most(limit).at_least(-limit)
        exponent = (gate * -math.log2(math.e)).at_most(126).at_least(-126)
        whole = nearest(exponent)
        power = polynomial(k, exponent - whole.to(f32), EXP2_TERMS).view(i32) + (whole << 23)
        gates[at] = gate / (1 + power.view(f32)) * up
