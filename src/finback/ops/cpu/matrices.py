"""Turns projections and experts into launches of the kernels in `products`."""

import math
from array import array
from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.ops.cpu import gemm
from finback.ops.cpu.blocks import INTEGER_DECODERS
from finback.ops.cpu.gemm import STRIP, TILE, chunk_for, quantized_bytes
from finback.ops.cpu.launcher import Kernel, Launcher
from finback.ops.operands import Experts, Matrix, Routing


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


class Jobs:
    """Which output rows use each member of a matrix, in the form that the kernels read."""

    def __init__(self, rows_of: Mapping[int, Sequence[int]]) -> None:
        self.count, self.rows = len(rows_of), sum(map(len, rows_of.values()))
        self.words, listed = array("i"), 3 * self.count
        for member, rows in rows_of.items():
            self.words.extend((member, listed, len(rows)))
            listed += len(rows)
        for rows in rows_of.values():
            self.words.extend(rows)


def _divide(rows_of: Mapping[int, Sequence[int]], step_rows: int) -> tuple[Jobs, Jobs]:
    """The jobs for `matvec`, and those for `matmul`."""
    most = TILE if step_rows > BATCH_INVARIANT_TOKENS else math.inf
    few = {member: rows for member, rows in rows_of.items() if len(rows) <= most}
    return Jobs(few), Jobs({m: rows for m, rows in rows_of.items() if m not in few})


def _by_group(rows: int, groups: int) -> tuple[Jobs, Jobs]:
    return _divide({group: range(group, rows * groups, groups) for group in range(groups)}, rows)


class Matrices:
    """The matrices may be views of a mapped file."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._quantize = launcher.kernel(gemm.quantize)
        self._swiglu = launcher.kernel(gemm.swiglu)
        self._jobs_by_group = lru_cache(maxsize=32)(_by_group)

    def kernels(self, matrix: Matrix) -> tuple[Kernel, Kernel]:
        """Asking for them at load is what gets them compiled before the first step."""
        format, chunk = matrix.format, chunk_for(matrix.format, matrix.shape[2])
        return (
            self._launcher.kernel(gemm.matvec, format=format, chunk=chunk),
            self._launcher.kernel(gemm.matmul, format=format, chunk=chunk),
        )

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        rows, groups = x.shape[0], matrix.shape[0]
        jobs = self._jobs_by_group(rows, groups)
        if groups == 1:
            return self._multiply(x, [matrix], jobs, share=1)[0]
        (out,) = self._multiply(x.reshape(rows * groups, -1), [matrix], jobs, share=1)
        return out.view(rows, -1)

    def moe(self, x: Tensor, experts: Experts, routing: Routing | None) -> Tensor:
        rows, used = x.shape[0], routing.experts.shape[1] if routing else 1
        rows_of: dict[int, list[int]] = {}
        if routing is None:
            members, weights = [0] * rows, empty(rows).fill_(1)
        else:
            members, weights = routing.experts.flatten().tolist(), routing.weights
        for row, member in enumerate(members):
            rows_of.setdefault(member, []).append(row)
        if not all(0 <= member < experts.gate.shape[0] for member in rows_of):
            raise ValueError("a routing names an expert that the matrices do not hold")

        jobs, width = _divide(rows_of, rows), experts.gate.shape[1]
        gates, ups = self._multiply(x, [experts.gate, experts.up], jobs, share=used)
        self._swiglu(rows * used, 20 * width, gates, ups, weights, width, experts.limit)
        (out,) = self._multiply(gates, [experts.down], jobs, share=1)
        return out.view(rows, used, -1)

    def _multiply(
        self, x: Tensor, matrices: Sequence[Matrix], jobs: tuple[Jobs, Jobs], *, share: int
    ) -> list[Tensor]:
        """Output row r of each matrix multiplies row r // share of x."""
        x, quantized, results = x.contiguous(), None, []
        rows, inputs = x.shape
        for matrix in matrices:
            _, outputs, expected = matrix.shape
            if inputs != expected:
                raise ValueError(f"a matrix of {expected} inputs was given {inputs}")
            if matrix.format not in INTEGER_DECODERS:
                source = x.view(torch.uint8)
            elif quantized is None:
                source = quantized = empty(rows, quantized_bytes(inputs), dtype=torch.uint8)
                self._quantize(rows, 20 * inputs, x, quantized, inputs)
            else:
                source = quantized
            strips = -(-outputs // STRIP)
            out = empty(rows * share, strips * STRIP)
            for kernel, some in zip(self.kernels(matrix), jobs, strict=True):
                if some.count:
                    work = STRIP * inputs * some.rows // some.count
                    operands = (matrix.data, some.words, source, share, out, outputs, inputs)
                    kernel(some.count * strips, work, *operands)
            results.append(out[:, :outputs].contiguous() if outputs % STRIP else out)
        return results
