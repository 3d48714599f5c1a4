"""GEMV and GEMM with quantised matrices, read straight from the file's bytes.

A `Matrix` stacks *members*: one, or one for each group or expert. A launch has *cohorts*, each a
member and the output rows that use it, so one kernel serves plain, grouped and MoE layers. A format
with integer codes multiplies int8 activations (`activations.py`); a float format multiplies f32.

`gemv` vectorises along the inputs, and is batch invariant: a row's bits do not depend on the other
rows. `gemm` decodes a panel of weights once for many rows, and vectorises along the outputs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from finback.core.units import MIB
from finback.ops.cpu.activations import UNIT, Quantized
from finback.ops.cpu.arguments import ByteRows, Count, FloatRows, Floats, Words
from finback.ops.cpu.blocks import FLOAT_DECODERS, INTEGER_DECODERS
from finback.ops.cpu.dot_products import FloatSums, IntegerSums
from finback.ops.cpu.instructions import dot_bytes, dot_depth
from finback.ops.cpu.values import Index, Pointer, Value, concatenate, f32, i8, i32, i64, u8
from finback.ops.cpu.vectors import add_outer_products, transpose
from finback.ops.cpu.writer import Writer
from finback.ops.operands import Matrix
from finback.weights.formats import Format

STRIP = 32  # outputs in an item of `gemm`'s work; `gemv` takes a multiple
TILE = 4  # rows that share decoded weights in registers
PANEL_WORDS = 1024  # 32-bit words of each output's weights in a panel
PREFETCH_BYTES = 4096
CURSORS = 4  # places that are read at once where memory is the limit: one leaves the bus part idle
MAX_STRIP_BYTES = MIB // 2  # a cursor takes some kilobytes to reach its speed
MIN_ITEMS = 16  # for each thread, so that all end at nearly the same time


def strip_for(matrix: Matrix, cohorts: int, threads: int) -> int:
    """How many outputs an item of `gemv`'s work should have."""
    _, outputs, inputs = matrix.shape
    by_bytes = MAX_STRIP_BYTES // matrix.format.nbytes((inputs,))
    by_items = cohorts * outputs // (MIN_ITEMS * threads)
    return max(min(by_bytes, by_items, outputs) // STRIP, 1) * STRIP


def chunk_for(format: Format, inputs: int) -> int:
    """How many weights of a matrix's row are decoded at a time."""
    return max(format.block_values, math.gcd(inputs, 256 if format in INTEGER_DECODERS else 64))


@dataclass(frozen=True)
class _Item:
    """One thread's unit of work: outputs `first` to `stop`, for all the rows of one cohort."""

    weights: Pointer  # of the cohort's member
    first: Value
    stop: Value
    rows: Pointer  # i32: the cohort's output rows
    count: Value

    @classmethod
    def of(
        cls, item: Value, data: ByteRows, cohorts: Pointer, outputs: Value, strip: Index
    ) -> "_Item":
        """Looks up an item by its number, in a table that `matrices.Cohorts` describes."""
        strips = (outputs + (strip - 1)) // strip
        member, listed, count = (cohorts[item // strips * 3 + field].to(i64) for field in range(3))
        first = item % strips * strip
        return cls(data[member], first, (first + strip).at_most(outputs), cohorts + listed, count)

    def tile(self, start: Value, size: int) -> list[Value]:
        """The cohort's `size` output rows from its `start`th on. Past the end, the last repeats."""
        return [self.rows[(start + row).at_most(self.count - 1)].to(i64) for row in range(size)]


def gemv(
    k: Writer,
    item: Value,
    data: ByteRows,
    cohorts: Words,
    x: ByteRows,
    fan_out: Count,
    weights: Floats,
    weighted: Count,
    out: FloatRows,
    outputs: Count,
    inputs: Count,
    strip: Count,
    *,
    format: Format,
    chunk: int,
) -> None:
    """Multiplies a few rows by a strip of weights, which it decodes in registers.

    Output row r reads input row r // fan_out, so that a token's experts all read one input. If
    `weighted`, the row is then multiplied by `weights[r]`.
    """
    work, chunk_bytes = _Item.of(item, data, cohorts, outputs, strip), format.nbytes((chunk,))
    chunks, summing = inputs // chunk, IntegerSums if format in INTEGER_DECODERS else FloatSums
    tiled = (work.count + 1) // TILE * TILE  # a tile is worth it for three rows
    lone_cursors = CURSORS if chunk_bytes >= chunk else 1  # fewer bits are bound by decoding
    for size, cursors, first, stop in ((TILE, 1, 0, tiled), (1, lone_cursors, tiled, work.count)):
        # On Zen, explicit prefetches only disturb the processor's own for several cursors.
        prefetched = 0 if cursors > 1 and k.target.cpu.startswith("znver") else chunk_bytes
        apart = (work.stop - work.first + (cursors - 1)) // cursors
        for start in k.range(first, stop, size):
            rows = work.tile(start, size)
            sources = [x[row // fan_out] for row in rows]
            factors = [_routing_weight(k, weights, weighted, row) for row in rows]
            for lowest in k.range(work.first, work.first + apart):
                some = [(lowest + apart * n).at_most(work.stop - 1) for n in range(cursors)]
                sums = [summing(k, format, chunk, sources, inputs) for _ in some]
                # Each offset is a running sum: recomputing it spills registers for the IQ formats.
                offsets = [k.variable(output * chunks * chunk_bytes) for output in some]
                for index in k.range(0, chunks):
                    for each, offset in zip(sums, offsets, strict=True):
                        packed = work.weights + offset.value
                        offset.value += chunk_bytes
                        for line in range(0, prefetched, 64):
                            k.prefetch(packed + (PREFETCH_BYTES + line))
                        each.add(packed, index)
                for output, each in zip(some, sums, strict=True):
                    for row, factor, total in zip(rows, factors, each.totals(), strict=True):
                        out[row][output] = total * factor


def _routing_weight(k: Writer, weights: Pointer, weighted: Value, row: Value) -> Value:
    factor = k.variable(k.constant(1))
    with k.when(weighted > 0):
        factor.value = weights[row]
    return factor.value


def gemm(
    k: Writer,
    item: Value,
    data: ByteRows,
    cohorts: Words,
    x: ByteRows,
    fan_out: Count,
    weights: Floats,
    weighted: Count,
    out: FloatRows,
    outputs: Count,
    inputs: Count,
    *,
    format: Format,
    chunk: int,
) -> None:
    """Multiplies many rows by a strip of weights, which it decodes once into a `_Panel`.

    Its operands are those of `gemv`, but its strips are of `STRIP`, and it writes them whole: the
    rows of `out` must be padded to a multiple of that.
    """
    work, width = _Item.of(item, data, cohorts, outputs, STRIP), 2 * k.simd_width
    integers = format in INTEGER_DECODERS
    depth, size = (4 * PANEL_WORDS, TILE) if integers else (PANEL_WORDS, k.target.registers // 4)
    for first in k.range(work.first, work.stop, width):
        for begin in k.range(0, inputs, depth):
            count = (inputs - begin).at_most(depth)
            panel = _Panel(k, format, chunk, depth)
            panel.fill(work, first, begin, count, inputs)
            for start in k.range(0, work.count, size):
                rows = work.tile(start, size)
                sources = [x[row // fan_out] for row in rows]
                sums = [(begin > 0).where(out[row][first, width], 0) for row in rows]
                if integers:
                    quantized = [Quantized(source, inputs) for source in sources]
                    sums = panel.add_integer_products(sums, quantized, begin, count)
                else:
                    floats = [source.view(f32) + begin for source in sources]
                    sums = panel.add_float_products(sums, floats, count)
                last = begin + depth >= inputs
                for row, total in zip(rows, sums, strict=True):
                    factor = _routing_weight(k, weights, last.where(weighted, 0), row)
                    out[row][first] = total * factor


class _Panel:
    """A block of decoded weights on the stack, transposed so that each SIMD lane is an output.

    It covers `depth` inputs of two registers' worth of outputs. It has one plane of 32-bit words
    for a float format, or one each for an integer format's codes, steps and offsets.
    """

    def __init__(self, k: Writer, format: Format, chunk: int, depth: int) -> None:
        self._k, self._format, self._chunk = k, format, chunk
        self._width = 2 * k.simd_width
        # The sizes of what a decoder returns come from tracing it into a function that is dropped.
        probe = Writer(k.target)
        self._chunk_words = [part.length for part in self._decode(probe, probe.words.view(u8))]
        self._staged = [k.scratch(i32, k.simd_width * words) for words in self._chunk_words]
        self._planes = [
            k.scratch(i32, depth // chunk * words * self._width) for words in self._chunk_words
        ]

    def fill(self, work: _Item, first: Value, begin: Value, count: Value, inputs: Value) -> None:
        """Decodes `count` inputs from `begin` on, for the outputs from `first` on."""
        k, chunk, chunk_bytes = self._k, self._chunk, self._format.nbytes((self._chunk,))
        for half in k.range(0, self._width, k.simd_width):
            for index in k.range(0, count // chunk):
                for simd_lane in k.range(0, k.simd_width):
                    output = (first + half + simd_lane).at_most(work.stop - 1)
                    packed = (
                        work.weights + ((output * inputs + begin) // chunk + index) * chunk_bytes
                    )
                    for line in range(0, chunk_bytes, 64):
                        k.prefetch(packed + (512 + line))
                    for staged, part in zip(self._staged, self._decode(k, packed), strict=True):
                        staged[simd_lane * part.length] = part
                for staged, plane, words in zip(
                    self._staged, self._planes, self._chunk_words, strict=True
                ):
                    self._transpose(staged, words, plane + (index * words * self._width + half))

    def add_float_products(
        self, sums: Sequence[Value], rows: Sequence[Pointer], count: Value
    ) -> list[Value]:
        """Adds to each row's sums its products with the panel's float weights."""
        return add_outer_products(
            self._k, sums, count, lambda at: self._floats(0, at), lambda at: [x[at] for x in rows]
        )

    def add_integer_products(
        self, sums: Sequence[Value], rows: Sequence[Quantized], begin: Value, count: Value
    ) -> list[Value]:
        """Adds to each row's sums its products with the panel's integer weights."""
        k, probe = self._k, Writer(self._k.target)
        # Only the layout is used: the size of a group, and the kind and range of the codes.
        layout = INTEGER_DECODERS[self._format](probe, probe.words.view(u8), self._chunk)
        words, totals = layout.group // 4, [k.variable(each) for each in sums]
        depth, halves = min(words, dot_depth(layout.largest)), (0, k.simd_width)
        for group in k.range(0, count // layout.group):
            at = begin + group * layout.group
            dots = [[k.variable(k.zeros(k.simd_width, i32)) for _ in halves] for _ in rows]
            first = group * words
            starts = [first] if depth == words else k.range(first, first + words, depth)
            for word in starts:
                columns = self._planes[0] + word * self._width
                weights = [
                    [columns[n * self._width + half, k.simd_width] for n in range(depth)]
                    for half in halves
                ]
                for x, pair in zip(rows, dots, strict=True):
                    fours = [(x.codes + begin).view(i32)[word + n] for n in range(depth)]
                    spread = [four.spread(k.simd_width).view(i8) for four in fours]
                    for dot, half in zip(pair, weights, strict=True):
                        codes = [each.view(layout.codes.kind) for each in half]
                        dot.value = dot_bytes(k, dot.value, list(zip(codes, spread, strict=True)))
            for total, x, pair in zip(totals, rows, dots, strict=True):
                values = concatenate([dot.value for dot in pair]).to(f32) * self._floats(1, group)
                if layout.has_offsets:
                    excess = x.sums(layout.group, group % (UNIT // layout.group))[at // UNIT]
                    values = k.fma(self._floats(2, group), excess, values)
                total.value = k.fma(values, x.scales[at // UNIT], total.value)
        return [total.value for total in totals]

    def _decode(self, k: Writer, packed: Pointer) -> list[Value]:
        """One output's chunk of weights, as a vector of i32 words for each plane."""
        if self._format in FLOAT_DECODERS:
            return [FLOAT_DECODERS[self._format](k, packed, self._chunk).view(i32)]
        weights = INTEGER_DECODERS[self._format](k, packed, self._chunk)
        return [part.view(i32) for part in (weights.codes, *weights.steps_and_offsets())]

    def _transpose(self, staged: Pointer, words: int, out: Pointer) -> None:
        k, size = self._k, min(words, self._k.simd_width)
        for at in k.range(0, words, size):
            columns = transpose(
                [staged[at + simd_lane * words, size] for simd_lane in range(k.simd_width)]
            )
            for offset, column in enumerate(columns):
                out[(at + offset) * self._width] = column

    def _floats(self, plane: int, index: Index) -> Value:
        return self._planes[plane].view(f32)[index * self._width, self._width]
