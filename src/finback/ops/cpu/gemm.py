"""GEMV and GEMM with quantised matrices, read straight from the file's bytes.

A `Matrix` stacks *members*: one, or one for each group or expert. A launch has *jobs*, each a
member and the output rows that use it, so one kernel serves plain, grouped and MoE layers. A format
with integer codes multiplies int8 activations from `quantize`; a float format multiplies f32.

`gemv` vectorises along the inputs, and is batch invariant: a row's bits do not depend on the other
rows. `gemm` decodes a panel of weights once for many rows, and vectorises along the outputs.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from finback.ops.cpu.arguments import ByteRows, Count, FloatRows, Floats, Number, Words
from finback.ops.cpu.blocks import FLOAT_DECODERS, INTEGER_DECODERS
from finback.ops.cpu.instructions import MAX_ACTIVATION, dot_bytes, dot_depth
from finback.ops.cpu.values import Index, Pointer, Value, concatenate, f32, i8, i32, i64, u8
from finback.ops.cpu.vectors import add_outer_products, max_abs, nearest, sigmoid, transpose
from finback.ops.cpu.writer import Writer
from finback.weights.formats import Format

BLOCK = 32  # activations that share a scale
STRIP = 32  # outputs in an item of work
TILE = 4  # rows that share decoded weights in registers
PANEL_WORDS = 1024  # 32-bit words of each output's weights in a panel
PREFETCH_BYTES = 4096


def chunk_for(format: Format, inputs: int) -> int:
    """How many weights of a matrix's row are decoded at a time."""
    return max(format.block_values, math.gcd(inputs, 256 if format in INTEGER_DECODERS else 64))


def quantized_bytes(inputs: int) -> int:
    """The size of a row of `_Quantized` activations."""
    return inputs * 3 // 2


class _Quantized:
    """A row of int8 activations, much like ggml's Q8_1 but in planes.

    It holds the codes, an f32 scale for each block, and the scaled sums of each 32 and each 16
    codes, which a format's offsets multiply.
    """

    def __init__(self, row: Pointer, inputs: Value) -> None:
        self.codes, self.scales = row.view(i8), (row + inputs).view(f32)
        self.sums = {32: self.scales + inputs // 32, 16: self.scales + inputs // 16}


def quantize(k: Writer, row: Value, x: Floats, out: ByteRows, inputs: Count) -> None:
    """Quantises one row of f32 activations into the layout of `_Quantized`."""
    quantized = _Quantized(out[row], inputs)
    for block in k.range(0, inputs // BLOCK):
        values = x[row * inputs + block * BLOCK, BLOCK]
        scale = max_abs(values).at_least(1e-30) / MAX_ACTIVATION
        codes = nearest(values * (1 / scale))
        low, high = (half.sum() for half in codes.split(16))
        quantized.codes[block * BLOCK] = codes.to(i8)
        quantized.scales[block] = scale
        quantized.sums[16][2 * block] = concatenate([low, high]).to(f32) * scale
        quantized.sums[32][block] = (low + high).to(f32) * scale


def swiglu(
    k: Writer, row: Value, gates: Floats, ups: Floats, weights: Floats, width: Count, limit: Number
) -> None:
    """Computes one row of the clamped SwiGLU, in place of `gates`.

    The expert's routing weight is applied here, where its row is narrowest.
    """
    for at, simd_width in k.sweep(row * width, (row + 1) * width):
        gate, up = (
            gates[at, simd_width].at_most(limit),
            ups[at, simd_width].at_most(limit).at_least(-limit),
        )
        gates[at] = gate * sigmoid(k, gate) * up * weights[row]


@dataclass(frozen=True)
class _Item:
    """One thread's unit of work: outputs `first` to `stop`, for all the rows of one job."""

    weights: Pointer  # of the job's member
    first: Value
    stop: Value
    rows: Pointer  # i32: the job's output rows
    count: Value

    @classmethod
    def of(cls, item: Value, data: ByteRows, jobs: Pointer, outputs: Value) -> "_Item":
        """Looks up an item by its number, in a table that `matrices.Jobs` describes."""
        strips = (outputs + (STRIP - 1)) // STRIP
        member, listed, count = (jobs[item // strips * 3 + field].to(i64) for field in range(3))
        first = item % strips * STRIP
        return cls(data[member], first, (first + STRIP).at_most(outputs), jobs + listed, count)

    def tile(self, start: Value, size: int) -> list[Value]:
        """The job's `size` output rows from its `start`th on. Past the end, the last repeats."""
        return [self.rows[(start + row).at_most(self.count - 1)].to(i64) for row in range(size)]


def gemv(
    k: Writer,
    item: Value,
    data: ByteRows,
    jobs: Words,
    x: ByteRows,
    fan_out: Count,
    out: FloatRows,
    outputs: Count,
    inputs: Count,
    *,
    format: Format,
    chunk: int,
) -> None:
    """Multiplies a few rows by a strip of weights, which it decodes in registers.

    Output row r reads input row r // fan_out, so that a token's experts all read one input.
    """
    work, chunk_bytes = _Item.of(item, data, jobs, outputs), format.nbytes((chunk,))
    chunks = inputs // chunk
    tiled = (work.count + 1) // TILE * TILE  # a tile is worth it for three rows
    for size, first, stop in ((TILE, k.index(0), tiled), (1, tiled, work.count)):
        for start in k.range(first, stop, size):
            rows = work.tile(start, size)
            sources = [x[row // fan_out] for row in rows]
            # The offset is a running sum: recomputing it spills registers for the IQ formats.
            offset = k.variable(work.first * chunks * chunk_bytes)
            for output in k.range(work.first, work.stop):
                sums = [k.variable(k.zeros(_sum_width(k, format, chunk))) for _ in rows]
                for index in k.range(0, chunks):
                    packed = work.weights + offset.value
                    offset.value += chunk_bytes
                    for line in range(0, chunk_bytes, 64):
                        k.prefetch(packed + (PREFETCH_BYTES + line))
                    terms = _chunk_terms(k, format, chunk, packed, sources, index, inputs)
                    for total, term in zip(sums, terms, strict=True):
                        total.value += term
                for row, total in zip(rows, sums, strict=True):
                    out[row][output] = total.value.sum()


def _sum_width(k: Writer, format: Format, chunk: int) -> int:
    return min(k.simd_width, chunk // 4 if format in INTEGER_DECODERS else chunk)


def _chunk_terms(
    k: Writer,
    format: Format,
    chunk: int,
    packed: Pointer,
    sources: Sequence[Pointer],
    index: Value,
    inputs: Value,
) -> Iterator[Value]:
    """For each input row, a vector that sums to its dot product with one chunk of weights."""
    simd_width = _sum_width(k, format, chunk)
    if format in FLOAT_DECODERS:
        parts = FLOAT_DECODERS[format](k, packed, chunk).split(simd_width)
        for source in sources:
            yield _sum_of_products(
                k, parts, source.view(f32)[index * chunk, chunk].split(simd_width)
            )
        return
    weights = INTEGER_DECODERS[format](k, packed, chunk)
    parts, groups, blocks = (
        weights.codes.split(4 * simd_width),
        weights.steps.length,
        chunk // BLOCK,
    )
    for source in sources:
        x = _Quantized(source, inputs)
        pairs = zip(parts, x.codes[index * chunk, chunk].split(4 * simd_width), strict=True)
        dots = [dot_bytes(k, k.zeros(simd_width, i32), [pair]).to(f32) for pair in pairs]
        steps = weights.steps * x.scales[index * blocks, blocks].repeat(groups // blocks)
        term = _sum_of_products(k, dots, steps.repeat(weights.group // 4).split(simd_width))
        if weights.offsets is not None:
            excess = weights.offsets * x.sums[weights.group][index * groups, groups]
            padding = [k.zeros(groups)] * (simd_width // groups - 1)
            for part in concatenate([excess, *padding]).split(simd_width):
                term -= part
        yield term


def _sum_of_products(k: Writer, left: Sequence[Value], right: Sequence[Value]) -> Value:
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        total = k.fma(a, b, total)
    return total


def gemm(
    k: Writer,
    item: Value,
    data: ByteRows,
    jobs: Words,
    x: ByteRows,
    fan_out: Count,
    out: FloatRows,
    outputs: Count,
    inputs: Count,
    *,
    format: Format,
    chunk: int,
) -> None:
    """Multiplies many rows by a strip of weights, which it decodes once into a `_Panel`.

    Its operands are those of `gemv`, but it writes whole strips: the rows of `out` must be padded
    to a multiple of `STRIP`.
    """
    work, width = _Item.of(item, data, jobs, outputs), 2 * k.simd_width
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
                    quantized = [_Quantized(source, inputs) for source in sources]
                    sums = panel.add_integer_products(sums, quantized, begin, count)
                else:
                    floats = [source.view(f32) + begin for source in sources]
                    sums = panel.add_float_products(sums, floats, count)
                for row, total in zip(rows, sums, strict=True):
                    out[row][first] = total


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
        self, sums: Sequence[Value], rows: Sequence[_Quantized], begin: Value, count: Value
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
                steps = self._floats(1, group) * x.scales[at // BLOCK]
                exact = concatenate([dot.value for dot in pair]).to(f32)
                total.value = k.fma(exact, steps, total.value)
                if layout.offsets is not None:
                    excess = x.sums[layout.group][at // layout.group]
                    total.value = k.fma(self._floats(2, group), excess, total.value)
        return [total.value for total in totals]

    def _decode(self, k: Writer, packed: Pointer) -> list[Value]:
        """One output's chunk of weights, as a vector of i32 words for each plane."""
        if self._format in FLOAT_DECODERS:
            return [FLOAT_DECODERS[self._format](k, packed, self._chunk).view(i32)]
        weights = INTEGER_DECODERS[self._format](k, packed, self._chunk)
        parts = [weights.codes, weights.steps]
        if weights.offsets is not None:
            parts.append(-weights.offsets)
        return [part.view(i32) for part in parts]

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
