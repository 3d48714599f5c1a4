"""Turns linear layers and MoE experts into launches of the GEMV and GEMM kernels in `gemm`."""

import math
from array import array
from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.ops.cpu import activations, gemm
from finback.ops.cpu.activations import quantized_bytes
from finback.ops.cpu.blocks import INTEGER_DECODERS
from finback.ops.cpu.gemm import STRIP, TILE, chunk_for, strip_for
from finback.ops.cpu.launcher import Kernel, Launcher
from finback.ops.operands import Experts, Matrix, Routing


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


class Cohorts:
    """The table that tells a GEMV or GEMM launch which output rows use each member of a matrix.

    `words` holds (member, where its rows are listed, how many) for each cohort, and then the lists.
    """

    def __init__(self, rows_of: Mapping[int, Sequence[int]]) -> None:
        self.count, self.rows = len(rows_of), sum(map(len, rows_of.values()))
        self.words, listed = array("i"), 3 * self.count
        for member, rows in rows_of.items():
            self.words.extend((member, listed, len(rows)))
            listed += len(rows)
        for rows in rows_of.values():
            self.words.extend(rows)


def _split_cohorts(
    rows_of: Mapping[int, Sequence[int]], num_tokens: int
) -> tuple[Cohorts, Cohorts]:
    """Splits cohorts between `gemv` and `gemm`. For batch invariance, small steps use `gemv`."""
    max_rows = TILE if num_tokens > BATCH_INVARIANT_TOKENS else math.inf
    few = {member: rows for member, rows in rows_of.items() if len(rows) <= max_rows}
    return Cohorts(few), Cohorts({m: rows for m, rows in rows_of.items() if m not in few})


def _by_group(num_tokens: int, groups: int) -> tuple[Cohorts, Cohorts]:
    rows_of = {group: range(group, num_tokens * groups, groups) for group in range(groups)}
    return _split_cohorts(rows_of, num_tokens)


class Matrices:
    """The ops that multiply by weights, which may be views of a mapped file."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._quantize = launcher.kernel(activations.quantize)
        self._swiglu = launcher.kernel(activations.swiglu)
        self._cohorts_by_group = lru_cache(maxsize=32)(_by_group)

    def kernels(self, matrix: Matrix) -> tuple[Kernel, Kernel]:
        """A matrix's GEMV and GEMM kernels. Asking at load gets them compiled before any step."""
        format, chunk = matrix.format, chunk_for(matrix.format, matrix.shape[2])
        return (
            self._launcher.kernel(gemm.gemv, format=format, chunk=chunk),
            self._launcher.kernel(gemm.gemm, format=format, chunk=chunk),
        )

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        num_tokens, groups = x.shape[0], matrix.shape[0]
        cohorts = self._cohorts_by_group(num_tokens, groups)
        if groups == 1:
            return self._multiply(x, [matrix], cohorts, fan_out=1)[0]
        (out,) = self._multiply(x.reshape(num_tokens * groups, -1), [matrix], cohorts, fan_out=1)
        return out.view(num_tokens, -1)

    def moe(self, x: Tensor, experts: Experts, routing: Routing | None) -> Tensor:
        num_tokens, used = x.shape[0], routing.experts.shape[1] if routing else 1
        rows_of: dict[int, list[int]] = {}
        members = routing.experts.flatten().tolist() if routing else [0] * num_tokens
        for row, member in enumerate(members):
            rows_of.setdefault(member, []).append(row)
        if not all(0 <= member < experts.count for member in rows_of):
            raise ValueError("a routing names an expert that the matrices do not hold")
        if experts.slots is not None:
            slots = experts.slots.tolist()
            rows_of = {slots[each]: rows for each, rows in rows_of.items() if slots[each] >= 0}

        cohorts, width = _split_cohorts(rows_of, num_tokens), experts.gate.shape[1]
        gates, ups = self._multiply(x, [experts.gate, experts.up], cohorts, fan_out=used)
        self._swiglu(num_tokens * used, 20 * width, gates, ups, width, experts.limit)
        weights = routing.weights if routing else None
        (out,) = self._multiply(gates, [experts.down], cohorts, fan_out=1, weights=weights)
        return out.view(num_tokens, used, -1)

    def _multiply(
        self,
        x: Tensor,
        matrices: Sequence[Matrix],
        cohorts: tuple[Cohorts, Cohorts],
        *,
        fan_out: int,
        weights: Tensor | None = None,
    ) -> list[Tensor]:
        """Multiplies x by each matrix, quantising it once. Output row r reads row r // fan_out.

        `weights` has a factor for each output row.
        """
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
            strips = math.ceil(outputs / STRIP)
            out = empty(rows * fan_out, strips * STRIP)
            operands = (source, fan_out, weights, weights is not None, out, outputs, inputs)
            (gemv, gemm_kernel), (few, many) = self.kernels(matrix), cohorts
            if few.count:
                strip = strip_for(matrix, few.count, self._launcher.threads())
                items, work = (
                    few.count * math.ceil(outputs / strip),
                    strip * inputs * few.rows // few.count,
                )
                gemv(items, work, matrix.data, few.words, *operands, strip)
            if many.count:
                work = STRIP * inputs * many.rows // many.count
                gemm_kernel(many.count * strips, work, matrix.data, many.words, *operands)
            results.append(out[:, :outputs].contiguous() if outputs % STRIP else out)
        return results
