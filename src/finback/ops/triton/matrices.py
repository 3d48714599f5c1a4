"""Packs matrices, and chooses the kernel and tiles for each product with one."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from triton import cdiv

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.config import Config
from finback.core.units import MIB
from finback.ops.operands import Experts, Matrix, Routing
from finback.ops.triton import gemm, routing, tiles, tuning
from finback.ops.triton.launcher import Launcher
from finback.weights.formats import F16, F32

FEW_JOBS = 8  # in a block of the kernel for few rows: the columns of a tensor-core product

# The most jobs a member that each size of block is used for.
DENSE_EDGES = (BATCH_INVARIANT_TOKENS, 32, 128)
ROUTED_EDGES = (FEW_JOBS, 64)

MAX_UNPACKED_BYTES = 256 * MIB  # any layer's matrix, but not the head's, which no plan allows for


@dataclass(frozen=True)
class Jobs:
    """Which member of a matrix each job uses, in blocks of `size`; see `products`."""

    tokens: int
    count: int
    size: int
    blocks: int
    members: Tensor | None = None  # i32 [blocks]; none if every token takes every member
    lists: Tensor | None = None  # i32 [blocks, size]; none if each block is one job


class Matrices:
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self._codebook = tiles.codebook(launch.device)

    @staticmethod
    def row_edges(config: Config) -> list[int]:
        """The row counts after which some product changes its kernel."""
        routed = [edge * config.experts // config.experts_used for edge in ROUTED_EDGES]
        return [1, *DENSE_EDGES, *routed]

    def pack(self, matrix: Matrix) -> Matrix:
        if matrix.format == F32:  # tensor cores would round it to this on every use
            halves = matrix.data.view(torch.float32).half()
            halves.masked_fill_(halves.isinf(), torch.nan)  # which no clamp can hide
            matrix = Matrix(F16, matrix.shape, halves.view(torch.uint8))
        count, outputs, inputs = matrix.shape
        source, rows = matrix.data, cdiv(outputs, tiles.TILE_ROWS) * tiles.TILE_ROWS
        if rows > outputs:
            padding = (rows - outputs) * source.shape[1] // outputs
            source = torch.nn.functional.pad(source, (0, padding))
        packed, units = torch.empty_like(source), 512
        self._launch(
            tiles.pack_kernel,
            (cdiv(rows * inputs // 32, units), count),
            source.view(torch.uint16),
            packed.view(torch.uint32),
            rows * inputs // 128 // 16,
            inputs // 128,
            CODEC=tiles.codec(matrix.format),
            UNITS=units,
            num_warps=8,
        )
        return Matrix(matrix.format, matrix.shape, packed)

    def unpack(self, matrix: Matrix, out: Tensor) -> None:
        """Into f16 of the matrix's shape, whose rows must fill whole tiles."""
        count, outputs, inputs = matrix.shape
        across, warps = inputs // tiles.TILE_COLUMNS, 4
        total = outputs // tiles.TILE_ROWS * across
        self._launch(
            tiles.unpack_kernel,
            (cdiv(total, warps), count),
            matrix.data.view(torch.uint32),
            self._codebook,
            out,
            total,
            across,
            CODEC=tiles.codec(matrix.format),
            WARPS=warps,
            PTX=self._launch.target.ptx,
            num_warps=warps,
        )

    def linear(self, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        if self._suits_cublas(x, matrix):
            return self._cublas(x, self._unpacked(matrix)[0], dtype).view(len(x), -1)
        jobs = self._every_token(len(x), matrix.shape[0])
        return self._multiply(x, matrix, jobs, dtype).view(len(x), -1)

    def moe(self, x: Tensor, experts: Experts, chosen: Routing | None) -> Tensor:
        if chosen is None and self._suits_cublas(x, experts.gate):
            return self._shared_by_cublas(x, experts)
        if chosen is None:
            jobs, weights = self._every_token(len(x), 1), None
        else:
            jobs, weights = self._routed(chosen.experts, experts), chosen.weights
        aside = chosen is None  # the shared expert runs beside the routed ones
        hidden = self._multiply(
            x, experts.gate, jobs, torch.float16, up=experts.up, limit=experts.limit, aside=aside
        )
        outputs = self._multiply(
            hidden, experts.down, jobs, torch.float32, weights=weights, aside=aside
        )
        return outputs.view(len(x), -1, x.shape[1])

    def _every_token(self, tokens: int, members: int) -> Jobs:
        size = FEW_JOBS if tokens <= DENSE_EDGES[0] else 32 if tokens <= DENSE_EDGES[1] else 64
        return Jobs(tokens, tokens * members, size, cdiv(tokens, size) * members)

    def _routed(self, chosen: Tensor, experts: Experts) -> Jobs:
        tokens, count = len(chosen), chosen.numel()
        if tokens == 1:
            jobs = Jobs(tokens, count, FEW_JOBS, count, chosen)
        elif tokens <= BATCH_INVARIANT_TOKENS:
            gathered = routing.gather_by_expert(self._launch, chosen, FEW_JOBS)
            jobs = Jobs(tokens, count, FEW_JOBS, count, *gathered)
        else:
            members = experts.gate.shape[0] if experts.slots is None else len(experts.slots) - 1
            size = self._routed_size(count / members)
            block_members, lists = routing.group_by_expert(self._launch, chosen, members, size)
            jobs = Jobs(tokens, count, size, len(lists), block_members, lists)
        # Only the addresses differ in a cache, so the results are the same bits.
        return jobs if experts.slots is None else replace(jobs, members=experts.slots[jobs.members])

    def _routed_size(self, jobs_each: float) -> int:
        if jobs_each <= ROUTED_EDGES[0]:
            return FEW_JOBS
        return 64 if jobs_each <= ROUTED_EDGES[1] or not self._launch.target.roomy else 128

    def _multiply(
        self,
        x: Tensor,
        matrix: Matrix,
        jobs: Jobs,
        dtype: torch.dtype,
        *,
        up: Matrix | None = None,
        limit: float = 0.0,
        weights: Tensor | None = None,
        aside: bool = False,
    ) -> Tensor:
        """With `up`, the first half of a SwiGLU. `weights` scale routed jobs."""
        launch, (members, outputs, inputs) = self._launch, matrix.shape
        pair, bands = [matrix, up] if up else [matrix], cdiv(outputs, tiles.TILE_ROWS)
        routed = jobs.members is not None
        grid: tuple[int, ...]
        if jobs.size == FEW_JOBS:
            kernel, grid = gemm.gemv_kernel, (jobs.blocks, bands)
            options = tuning.few_rows(launch, pair, jobs.tokens, routed=routed, aside=aside)
        else:
            kernel, x = gemm.gemm_kernel, self._in_operand_order(x)
            split = not routed and jobs.tokens <= DENSE_EDGES[-1]
            options = tuning.many_rows(launch.target, pair, split=split)
            grid = (jobs.blocks * cdiv(bands, options["num_warps"]), options["SPLITS"])
        if (splits := options.get("SPLITS", 1)) > 1:
            out = launch.empty(jobs.count, splits, len(pair), outputs)
        else:
            out = launch.empty(jobs.count, outputs, dtype=dtype)
        groups = 1 if routed else members
        launch(
            kernel,
            grid,
            x,
            matrix.data.view(torch.uint32),
            up and up.data.view(torch.uint32),
            self._codebook,
            out,
            jobs.members,
            jobs.lists,
            weights,
            jobs.count // groups,
            limit,
            outputs,
            INPUTS=inputs,
            GROUPS=groups,
            JOBS_PER_INPUT=jobs.count * inputs // x.numel(),
            STRIDE=None if matrix.data.is_contiguous() else matrix.data.stride(0) // 4,
            CODEC=tiles.codec(matrix.format),
            UP_CODEC=up and tiles.codec(up.format),
            JOBS=jobs.size,
            WARPS=options["num_warps"],
            PTX=launch.target.ptx,
            **options,
        )
        return self._finish(out, limit, dtype) if splits > 1 else out

    def _finish(self, shares: Tensor, limit: float, dtype: torch.dtype) -> Tensor:
        jobs, splits, matrices, outputs = shares.shape
        out, grid = self._launch.empty(jobs, outputs, dtype=dtype), (jobs, cdiv(outputs, 512))
        self._launch(
            gemm.sum_kernel, grid, shares, out, limit, outputs, SPLITS=splits, MATRICES=matrices
        )
        return out

    def _suits_cublas(self, x: Tensor, matrix: Matrix) -> bool:
        """For many tokens, it gains far more than unpacking a matrix to scratch costs."""
        whole_tiles = matrix.shape[1] % tiles.TILE_ROWS == 0
        fits = 2 * math.prod(matrix.shape) <= MAX_UNPACKED_BYTES
        return self._launch.target.ptx and len(x) > DENSE_EDGES[-1] and whole_tiles and fits

    def _shared_by_cublas(self, x: Tensor, expert: Experts) -> Tensor:
        """Gate and up are multiplied as one matrix."""
        tokens, width = x.shape
        sums = self._cublas(x, self._unpacked(expert.gate, expert.up).view(1, -1, width))
        hidden = self._finish(sums.view(tokens, 1, 2, -1), expert.limit, torch.float16)
        del sums  # or the step's scratch would grow
        return self._cublas(hidden, self._unpacked(expert.down)[0])

    def _unpacked(self, *alike: Matrix) -> Tensor:
        plain = self._launch.empty(len(alike), *alike[0].shape, dtype=torch.float16)
        for matrix, place in zip(alike, plain, strict=True):
            self.unpack(matrix, place)
        return plain

    def _cublas(self, x: Tensor, plain: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """[T, groups * in] times f16 [groups, out, in] -> [T, groups, out]."""
        groups, outputs, inputs = plain.shape
        out = self._launch.empty(len(x), groups, outputs, dtype=dtype)
        if not self._launch.compile_only:
            left = x.view(len(x), groups, inputs)
            widen = {} if dtype == torch.float16 else {"out_dtype": dtype}
            for group in range(groups):
                torch.mm(left[:, group], plain[group].T, **widen, out=out[:, group])
        return out

    def _in_operand_order(self, x: Tensor) -> Tensor:
        out, runs = torch.empty_like(x), x.numel() // tiles.TILE_COLUMNS
        self._launch(gemm.operand_order_kernel, (cdiv(runs, 32),), x, out, runs, RUNS=32)
        return out
