"""The CPU's part of an MoE layer, as a `Service`: it computes the jobs that a GPU hands over.

A job is one token's use of one expert. The arithmetic is `gemm.gemv`'s, so with integer weights a
job has the bits that the GPU's int8 kernels would give it.
"""

import math

import torch
from torch import Tensor

from finback.ops import doorbell
from finback.ops.cpu import activations, gemm
from finback.ops.cpu.activations import quantized_bytes
from finback.ops.cpu.arguments import ByteRows, Count, FloatRows, Floats, Integers, Longs, Number
from finback.ops.cpu.blocks import INTEGER_DECODERS
from finback.ops.cpu.gemm import STRIP, chunk_for
from finback.ops.cpu.launcher import Launcher
from finback.ops.cpu.responders import Service
from finback.ops.cpu.values import Value, i32, i64
from finback.ops.cpu.writer import Writer
from finback.ops.operands import Experts, Matrix, Routing
from finback.weights.formats import Format

# An item takes about 15 µs of a core, so that all threads end a phase at nearly the same time.
DOWN_STRIP = 2 * STRIP


class _Input:
    """A buffer of f32 activations that GEMVs read, with room for its int8 form."""

    def __init__(self, floats: Tensor) -> None:
        rows, width = floats.shape
        self.floats = floats
        self.codes = floats.new_zeros(rows, quantized_bytes(width), dtype=torch.uint8)

    def bytes_for(self, matrix: Matrix) -> Tensor:
        return self.codes if matrix.format in INTEGER_DECODERS else self.floats.view(torch.uint8)


class ExpertService(Service):
    """Computes routed experts from fixed input and routing buffers, for a request's tokens.

    The routing names members of a layer's matrices. It writes `outputs`, f32 [T, used, D], and
    skips each job whose member is -1. A request must have some job.
    """

    def __init__(
        self,
        launcher: Launcher,
        bell: Tensor,
        x: Tensor,
        routing: Routing,
        outputs: Tensor,
        expert_size: int,
    ) -> None:
        super().__init__(bell)
        max_jobs = routing.experts.numel()
        self._launcher = launcher
        self._routing = routing
        self._x = _Input(x)
        self._hidden = _Input(x.new_zeros(max_jobs, expert_size))
        self._ups = x.new_zeros(max_jobs, expert_size)
        self._outputs = outputs.view(max_jobs, -1)
        self._cohorts = routing.experts.new_zeros(4 * max_jobs)  # as `matrices.Cohorts` has them

    def add_layer(self, experts: Experts) -> int:
        """Adds a layer whose matrices are in the file's layout, and returns its number."""
        x, hidden, cohorts, kernel = self._x, self._hidden, self._cohorts, self._launcher.kernel
        chosen, weights = self._routing.experts, self._routing.weights
        gate, up, down = experts.gate, experts.up, experts.down
        (members, size, width), used, lists = gate.shape, chosen.shape[1], 3 * chosen.numel()
        strips = math.ceil(size / STRIP), math.ceil(width / DOWN_STRIP)
        cursors = chosen.new_zeros(members)
        listing = (self.bell, chosen, used, members, cursors, cohorts, lists, *strips, self.items)
        both = kernel(
            gate_and_up,
            formats=(gate.format, up.format),
            chunks=(chunk_for(gate.format, width), chunk_for(up.format, width)),
        )
        inputs = (gate.data, up.data, x.bytes_for(gate), x.bytes_for(up), cohorts, used)
        activating = (cohorts[lists:], hidden.floats, self._ups, hidden.codes, size, experts.limit)
        project = kernel(gemm.gemv, format=down.format, chunk=chunk_for(down.format, size))
        weighted = (1, weights, True, self._outputs, width, size, DOWN_STRIP)
        return self.add(
            [
                kernel(list_cohorts).bind(*listing),
                kernel(activations.quantize).bind(x.floats, x.codes, width),
                both.bind(*inputs, hidden.floats, self._ups, size, width),
                kernel(activate).bind(*activating),
                project.bind(down.data, cohorts, hidden.bytes_for(down), *weighted),
            ]
        )


def list_cohorts(
    k: Writer,
    _: Value,
    bell: Longs,
    chosen: Integers,
    used: Count,
    members: Count,
    cursors: Integers,
    cohorts: Integers,
    lists: Count,
    gate_strips: Count,
    down_strips: Count,
    items: Longs,
) -> None:
    """Sorts a request's jobs into `cohorts`, from `lists` on, and sizes the other phases."""
    tokens = bell[doorbell.COUNT]
    for member in k.range(0, members):
        cursors[member] = k.constant(0, i32)
    for row in k.range(0, tokens * used):
        with k.when(chosen[row] >= 0):
            cursors[chosen[row]] += 1
    count, listed = k.variable(k.index(0)), k.variable(lists)
    for member in k.range(0, members):
        rows = cursors[member]
        with k.when(rows > 0):
            for field, value in enumerate((member, listed.value, rows.to(i64))):
                cohorts[3 * count.value + field] = value.to(i32)
            cursors[member] = listed.value.to(i32)
            count.value += 1
            listed.value += rows
    for row in k.range(0, tokens * used):
        with k.when(chosen[row] >= 0):
            cohorts[cursors[chosen[row]]] = row.to(i32)
            cursors[chosen[row]] += 1
    sizes = tokens, count.value * gate_strips, listed.value - lists, count.value * down_strips
    for phase, size in enumerate(sizes, 1):
        items[phase] = size


def gate_and_up(
    k: Writer,
    item: Value,
    gate: ByteRows,
    up: ByteRows,
    gate_x: ByteRows,
    up_x: ByteRows,
    cohorts: Integers,
    used: Count,
    gates: FloatRows,
    ups: FloatRows,
    outputs: Count,
    inputs: Count,
    *,
    formats: tuple[Format, Format],
    chunks: tuple[int, int],
) -> None:
    """Multiplies by the same strip of both matrices, so that they take one phase."""
    sizes = outputs, inputs, k.index(STRIP)
    parts = zip((gate, up), (gate_x, up_x), (gates, ups), formats, chunks, strict=True)
    for data, x, out, format, chunk in parts:
        unweighted = out.first, k.index(0)
        gemm.gemv(
            k, item, data, cohorts, x, used, *unweighted, out, *sizes, format=format, chunk=chunk
        )


def activate(
    k: Writer,
    item: Value,
    rows: Integers,
    gates: Floats,
    ups: Floats,
    codes: ByteRows,
    width: Count,
    limit: Number,
) -> None:
    """Computes one listed row's SwiGLU in place of `gates`, and quantises it."""
    row = rows[item].to(i64)
    activations.swiglu(k, row, gates, ups, width, limit)
    activations.quantize(k, row, gates, codes, width)
