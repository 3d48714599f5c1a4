"""The running sums of a GEMV: one output's dot products with a few rows, in a fixed order."""

from collections.abc import Callable, Sequence
from functools import partial

from finback.ops.cpu import iq2_xxs_avx2
from finback.ops.cpu.activations import UNIT, Quantized
from finback.ops.cpu.blocks import FLOAT_DECODERS, INTEGER_DECODERS, Codes
from finback.ops.cpu.instructions import dot_sixteens
from finback.ops.cpu.values import Pointer, Value, concatenate, f32
from finback.ops.cpu.writer import Variable, Writer
from finback.weights.formats import IQ2_XXS, Format

ACCUMULATORS = 16


class FloatSums:
    """The dot products of one output's float weights with some rows, added chunk by chunk."""

    def __init__(
        self, k: Writer, format: Format, chunk: int, rows: Sequence[Pointer], inputs: Value
    ) -> None:
        self._k, self._decode, self._chunk = k, FLOAT_DECODERS[format], chunk
        self._width = min(k.simd_width, chunk)
        self._rows = [(row.view(f32), k.variable(k.zeros(self._width))) for row in rows]

    def add(self, packed: Pointer, index: Value) -> None:
        k, chunk, width = self._k, self._chunk, self._width
        parts = self._decode(k, packed, chunk).split(width)
        for x, total in self._rows:
            total.value += _sum_of_products(k, parts, x[index * chunk, chunk].split(width))

    def totals(self) -> list[Value]:
        return [total.value.sum() for _, total in self._rows]


class IntegerSums:
    """Running dot products of integer weights, in the order that the GPU's routed experts have.

    A unit's sums are exact. Its value is rounded once, and once more if it has minima. Unit u is
    then scaled into accumulator u % 16 by an fma, and the accumulators are added in a fixed tree.
    """

    def __init__(
        self, k: Writer, format: Format, chunk: int, rows: Sequence[Pointer], inputs: Value
    ) -> None:
        self._k, self._format, self._chunk = k, format, chunk
        self._inputs, self._units = inputs, chunk // UNIT
        # The accumulators are in parts of a chunk's units, which rotate to bring the next first.
        parts = k.zeros(ACCUMULATORS).split(self._units)
        self._rows = [(Quantized(row, inputs), [*map(k.variable, parts)]) for row in rows]

    def add(self, packed: Pointer, index: Value) -> None:
        multiply, units = self._decode(packed), self._units
        for x, sums in self._rows:
            scales = x.scales[index * units, units]
            _rotate(sums, self._k.fma(multiply(x, index), scales, sums[0].value))

    def totals(self) -> list[Value]:
        if self._units < 8:  # the tree is the same with its halves swapped, but for no other turn
            for _ in self._k.range(0, -(self._inputs // UNIT) & 7, self._units):
                for _, sums in self._rows:
                    _rotate(sums, sums[0].value)
        quarters = (concatenate([part.value for part in sums]).split(4) for _, sums in self._rows)
        fours = ((a + b) + (c + d) for a, b, c, d in quarters)
        return [(each[0] + each[1]) + (each[2] + each[3]) for each in fours]

    def _decode(self, packed: Pointer) -> Callable[[Quantized, Value], Value]:
        """Decodes a chunk once, and returns what multiplies it by a row."""
        k = self._k
        if self._format == IQ2_XXS and k.simd_width == 8:  # AVX-512 has masks for the signs
            return partial(iq2_xxs_avx2.Block.decode(k, packed).values, k)
        return partial(self._values, INTEGER_DECODERS[self._format](k, packed, self._chunk))

    def _values(self, weights: Codes, x: Quantized, index: Value) -> Value:
        """Each unit's dot product with the input's codes. Sums below 2 ** 24 are exact in f32."""
        k, chunk, units, groups = self._k, self._chunk, self._units, UNIT // weights.group

        def of_each_group(values: Value) -> list[Value]:
            return [values[part::groups].to(f32) for part in range(groups)]

        halves = dot_sixteens(k, weights.codes, x.codes[index * chunk, chunk], weights.largest)
        dots = [each.to(f32) for each in (halves if groups == 2 else [halves[0] + halves[1]])]
        sums = [x.sums(weights.group, part)[index * units, units] for part in range(groups)]
        if weights.zero:
            zero = k.constant(-weights.zero)
            dots = [k.fma(zero, total, dot) for total, dot in zip(sums, dots, strict=True)]
        if weights.scales is not None:
            dots = [_sum_of_products(k, of_each_group(weights.scales), dots)]
        values = weights.factor * dots[0]
        if weights.lower is None or weights.minima is None:
            return values
        excess = _sum_of_products(k, of_each_group(weights.minima), sums)
        return k.fma(weights.lower * -1, excess, values)


def _rotate(parts: Sequence[Variable], last: Value) -> None:
    """Moves each value to the variable before its own, and puts `last` at the end."""
    for part, value in zip(parts, [*(each.value for each in parts[1:]), last], strict=True):
        part.value = value


def _sum_of_products(k: Writer, left: Sequence[Value], right: Sequence[Value]) -> Value:
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        total = k.fma(a, b, total)
    return total
