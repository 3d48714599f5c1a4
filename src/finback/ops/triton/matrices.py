"""The host side of `gemm*.py` and `gemv*.py`: packs weights, and chooses GEMV, GEMM or cuBLAS."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from triton import cdiv

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.config import Config
from finback.core.units import MIB
from finback.ops.operands import Experts, Matrix, Routing
from finback.ops.triton import gemm, gemm_amd, gemv, gemv_amd, routing, tiles, tuning
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.tunables import Settings
from finback.ops.triton.tuning import GEMV_JOBS
from finback.weights.formats import F16, F32

MAX_SPLIT_K_TOKENS = 256  # more repay the unpacking that cuBLAS needs
MAX_SPLIT_K_SHARED_TOKENS = 128  # the same for the shared expert, whose gate and up it joins

# The kernel or its block size changes when the jobs for each member exceed one of these.
DENSE_THRESHOLDS = (
    GEMV_JOBS,
    16,
    32,
    BATCH_INVARIANT_TOKENS,
    MAX_SPLIT_K_SHARED_TOKENS,
    MAX_SPLIT_K_TOKENS,
)
ROUTED_THRESHOLDS = (GEMV_JOBS, 64)

# The f16 copy for cuBLAS. Any layer's matrix fits; the head's does not, as no plan has room for it.
MAX_UNPACKED_BYTES = 256 * MIB


@dataclass(frozen=True)
class Jobs:
    """The work of one GEMM or GEMV launch, in blocks of jobs. `gemm.py` defines the terms."""

    tokens: int
    count: int  # jobs in all
    size: int  # jobs in a full block
    blocks: int
    members: Tensor | None = None  # i32 [blocks]; None if every token uses every member
    job_lists: Tensor | None = None  # i32 [blocks, size]; None if each block is one job
    tuned: Settings = field(default_factory=dict)  # for `gemm_kernel`, which chose their size


class Matrices:
    """The linear and MoE ops on packed weights, for one device."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self.codebook = tiles.codebook(launch.device)

    @staticmethod
    def token_thresholds(config: Config) -> list[int]:
        """Returns the token counts above which some linear or MoE op changes its kernel."""
        routed = [
            threshold * experts // config.experts_used
            for experts in sorted(set(config.expert_counts()))
            for threshold in ROUTED_THRESHOLDS
        ]
        return [1, *DENSE_THRESHOLDS, *routed]

    def pack(self, matrix: Matrix) -> Matrix:
        """Repacks a matrix from the file's order into tiles, padding its rows to whole tiles."""
        if matrix.format == F32:  # tensor cores would round it to f16 on every use
            halves = matrix.data.view(torch.float32).half()
            halves.masked_fill_(halves.isinf(), torch.nan)  # a clamp would hide infinity
            matrix = Matrix(F16, matrix.shape, halves.view(torch.uint8))
        count, outputs, inputs = matrix.shape
        source = matrix.data
        rows = cdiv(outputs, tiles.TILE_ROWS) * tiles.TILE_ROWS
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
        """Dequantises a packed matrix into f16 [count, out, in]. Its rows must fill whole tiles."""
        count, outputs, inputs = matrix.shape
        k_tiles, warps = inputs // tiles.TILE_COLUMNS, 4
        total = outputs // tiles.TILE_ROWS * k_tiles
        self._launch(
            tiles.unpack_kernel,
            (cdiv(total, warps), count),
            matrix.data.view(torch.uint32),
            self.codebook,
            out,
            total,
            k_tiles,
            CODEC=tiles.codec(matrix.format),
            WARPS=warps,
            PTX=self._launch.target.ptx,
            num_warps=warps,
        )

    def linear(self, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        """Multiplies group by group: f16 [T, groups * in] -> `dtype` [T, groups * out]."""
        if self._suits_cublas(x, matrix, MAX_SPLIT_K_TOKENS):
            return self._cublas(x, self._unpacked(matrix)[0], dtype).view(len(x), -1)
        jobs = self._dense_jobs(len(x), matrix)
        return self._multiply(x, matrix, jobs, dtype).view(len(x), -1)

    def moe(self, x: Tensor, experts: Experts, chosen: Routing | None) -> Tensor:
        """Runs SwiGLU experts: f16 [T, D] -> f32 [T, used, D], scaled by the routing weights.

        If `chosen` is None, `experts` is the shared expert, and `used` is 1.
        """
        if chosen is None and self._suits_cublas(x, experts.gate, MAX_SPLIT_K_SHARED_TOKENS):
            return self._shared_expert_by_cublas(x, experts)
        if chosen is None:
            jobs, weights = self._dense_jobs(len(x), experts.gate, experts.up), None
        else:
            jobs, weights = self._routed_jobs(chosen.experts, experts), chosen.weights
        activated = self._multiply(
            x, experts.gate, jobs, torch.float16, up=experts.up, limit=experts.limit
        )
        outputs = self._multiply(activated, experts.down, jobs, torch.float32, weights=weights)
        return outputs.view(len(x), -1, x.shape[1])

    def _dense_jobs(self, tokens: int, *matrices: Matrix) -> Jobs:
        members, large = matrices[0].shape[0], tokens > MAX_SPLIT_K_TOKENS
        tuned = tuning.tuned_gemm(self._launch, matrices, "a prompt") if large else {}
        size = tuned.get("block", tuning.dense_block_size(self._launch, matrices, tokens))
        return Jobs(tokens, tokens * members, size, cdiv(tokens, size) * members, tuned=tuned)

    def _routed_jobs(self, chosen: Tensor, experts: Experts) -> Jobs:
        """Groups the jobs of i32 [T, used] expert ids into blocks that each use one expert."""
        tokens, count = len(chosen), chosen.numel()
        if tokens == 1:
            jobs = Jobs(tokens, count, GEMV_JOBS, count, chosen)
        else:
            members, invariant = experts.count, tokens <= BATCH_INVARIANT_TOKENS
            size, tuned = self._routed_blocks(experts, 0 if invariant else count / members)
            block_members, job_lists = routing.group_by_expert(self._launch, chosen, members, size)
            jobs = Jobs(tokens, count, size, len(job_lists), block_members, job_lists, tuned)
        if experts.slots is None:
            return jobs
        # In an expert cache only the addresses differ, so the results are the same bits.
        return replace(jobs, members=experts.slots[jobs.members])

    def _routed_blocks(self, experts: Experts, jobs_per_expert: float) -> tuple[int, Settings]:
        """Returns the jobs in a block, and any tuned settings that go with that size."""
        if jobs_per_expert <= ROUTED_THRESHOLDS[0]:
            return GEMV_JOBS, {}
        crowded = jobs_per_expert > ROUTED_THRESHOLDS[1]
        jobs = "many tokens an expert" if crowded else "few tokens an expert"
        tuned = tuning.tuned_gemm(self._launch, (experts.gate, experts.up, experts.down), jobs)
        return tuned.get(
            "block", 128 if crowded and self._launch.target.hopper_tiles else 64
        ), tuned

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
    ) -> Tensor:
        """Launches one GEMV or GEMM -> `dtype` [jobs, out].

        With `up`, `matrix` is the gate projection and the SwiGLU is fused in, clamped at `limit`.
        `weights` are the jobs' routing weights.
        """
        launch = self._launch
        members, outputs, inputs = matrix.shape
        matrices = [matrix, up] if up else [matrix]
        bands = cdiv(outputs, tiles.TILE_ROWS)
        routed = jobs.members is not None
        may_split = not routed and jobs.tokens <= MAX_SPLIT_K_TOKENS
        grid: tuple[int, ...]
        splits = 1  # of K between programs
        if jobs.size == GEMV_JOBS and launch.target.amd:
            jobs = replace(jobs, size=1) if jobs.tokens == 1 else jobs
            options = tuning.gemv_amd_settings(launch.target, matrices, routed=routed)
            kernel, grid = gemv_amd.gemv_amd_kernel, (jobs.blocks, bands)
        elif launch.target.amd:
            if may_split:
                splits = tuning.gemm_splits(launch.target, matrices, jobs.size, jobs.tokens)
            options = tuning.gemm_amd_settings(launch.target, matrices, jobs.tuned, splits)
            kernel = gemm_amd.gemm_amd_kernel
            grid = (jobs.blocks * cdiv(bands, options["num_warps"]), splits)
        elif jobs.size == GEMV_JOBS:
            options = tuning.gemv_settings(launch, matrices, routed=routed)
            kernel, grid = gemv.gemv_kernel, (jobs.blocks, bands)
        elif may_split:
            options = tuning.split_k_settings(launch, matrices, jobs.size, jobs.tokens)
            kernel, splits = gemv.split_k_kernel, options["SPLIT_K"]
            grid = (splits * jobs.blocks, cdiv(bands, options["num_warps"]))
        else:
            kernel, x = gemm.gemm_kernel, self.in_operand_order(x)
            options = tuning.gemm_settings(launch.target, matrices, jobs.tuned)
            grid = (jobs.blocks * cdiv(bands, options["num_warps"]),)
        if splits > 1:
            out = launch.empty(jobs.count, splits, len(matrices), outputs)
        else:
            out = launch.empty(jobs.count, outputs, dtype=dtype)
        groups = 1 if routed else members
        launch(
            kernel,
            grid,
            x,
            matrix.data.view(torch.uint32),
            up.data.view(torch.uint32) if up else None,
            self.codebook,
            out,
            jobs.members,
            jobs.job_lists,
            weights,
            jobs.count // groups,
            limit,
            outputs,
            INPUTS=inputs,
            GROUPS=groups,
            JOBS_PER_INPUT=jobs.count * inputs // x.numel(),
            STRIDE=None if matrix.data.is_contiguous() else matrix.data.stride(0) // 4,
            CODEC=tiles.codec(matrix.format),
            UP_CODEC=tiles.codec(up.format) if up else None,
            JOBS=jobs.size,
            WARPS=options["num_warps"],
            PTX=launch.target.ptx,
            **options,
        )
        return self._reduce(out, limit, dtype) if splits > 1 else out

    def _reduce(self, partials: Tensor, limit: float, dtype: torch.dtype) -> Tensor:
        """Adds f32 [jobs, splits, matrices, out] -> [jobs, out]; two matrices make a SwiGLU."""
        jobs, splits, matrices, outputs = partials.shape
        out = self._launch.empty(jobs, outputs, dtype=dtype)
        grid = (jobs, cdiv(outputs, 512))
        self._launch(
            gemv.split_k_reduce_kernel,
            grid,
            partials,
            out,
            limit,
            outputs,
            SPLIT_K=splits,
            MATRICES=matrices,
        )
        return out

    def _suits_cublas(self, x: Tensor, matrix: Matrix, above: int) -> bool:
        """Whether to unpack the matrix to scratch for cuBLAS, which pays for many tokens."""
        whole_tiles = matrix.shape[1] % tiles.TILE_ROWS == 0
        fits = 2 * math.prod(matrix.shape) <= MAX_UNPACKED_BYTES
        return self._launch.target.ptx and len(x) > above and whole_tiles and fits

    def _shared_expert_by_cublas(self, x: Tensor, expert: Experts) -> Tensor:
        """Runs the shared expert in two cuBLAS GEMMs, with gate and up as one matrix."""
        tokens, hidden_size = x.shape
        sums = self._cublas(x, self._unpacked(expert.gate, expert.up).view(1, -1, hidden_size))
        activated = self._reduce(sums.view(tokens, 1, 2, -1), expert.limit, torch.float16)
        del sums  # freed before the next matrix is unpacked, to keep the step's scratch small
        return self._cublas(activated, self._unpacked(expert.down)[0])

    def _unpacked(self, *matrices: Matrix) -> Tensor:
        """Dequantises matrices of one shape into scratch, f16 [matrices, count, out, in]."""
        unpacked = self._launch.empty(len(matrices), *matrices[0].shape, dtype=torch.float16)
        for matrix, place in zip(matrices, unpacked, strict=True):
            self.unpack(matrix, place)
        return unpacked

    def _cublas(self, x: Tensor, unpacked: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Runs one cuBLAS GEMM for all groups: [T, groups * in] -> [T, groups, out].

        `unpacked` is f16 [groups, out, in].
        """
        groups, outputs, inputs = unpacked.shape
        out = self._launch.empty(len(x), groups, outputs, dtype=dtype)
        if not self._launch.compile_only:
            left = x.view(len(x), groups, inputs).transpose(0, 1)
            widen = {} if dtype == torch.float16 else {"out_dtype": dtype}
            if groups == 1:
                torch.mm(left[0], unpacked[0].T, **widen, out=out[:, 0])
            else:
                torch.bmm(left, unpacked.mT, **widen, out=out.transpose(0, 1))
        return out

    def in_operand_order(self, x: Tensor) -> Tensor:
        out, runs = self._launch.empty(*x.shape, dtype=x.dtype), x.numel() // tiles.TILE_COLUMNS
        self._launch(gemm.operand_order_kernel, (cdiv(runs, 32),), x, out, runs, RUNS=32)
        return out
