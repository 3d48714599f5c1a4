"""The host side of routed experts with integer weights: chooses their kernels, and launches them.

Small steps and short prompts multiply int8 inputs in `expert_gemv.py`, whose bits the CPU shares.
On Hopper, `expert_gemm_hopper.py` multiplies f16 inputs for longer prompts, and for a short one's
busier experts. All other cases are left to the general kernels of `matrices.py`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.config import Config
from finback.ops.operands import Experts, Matrix, Routing
from finback.ops.triton import int8, routing, tiles, tuning
from finback.ops.triton.dispatch import dispatch
from finback.ops.triton.expert_gemm_hopper import GemmShape, expert_gemm_kernel
from finback.ops.triton.expert_gemv import GemvShape, expert_gemv_kernel
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.matrices import Matrices
from finback.ops.triton.tunables import table

# These bound the mean number of jobs for each expert.
MAX_INT8_JOBS = 8  # beyond it, the general GEMM is quicker
MAX_NARROW_JOBS = 24  # up to it, Hopper's GEMM takes narrow blocks, and two programs share an SM

PROMPT_BLOCK_JOBS = 4  # of a short prompt's int8 block; an expert with more is quicker in that GEMM

# A format's tile size decides how many registers its loads take.
SMALL_TILE_WORDS = 168  # the 2-bit formats
MEDIUM_TILE_WORDS = 288  # up to 4 bits

GEMV_ALTERNATIVES = table(
    ("leaves", "unroll", "registers"), (1, 1, 80), (1, 2, 128), (2, 1, 128), (2, 1, 255)
)


def token_thresholds(config: Config) -> list[int]:
    """Returns the token counts above which the routed experts change their kernel."""
    crowded = [
        jobs * experts // config.experts_used
        for experts in sorted(set(config.expert_counts()))
        for jobs in (MAX_INT8_JOBS, MAX_NARROW_JOBS)
    ]
    return [1, BATCH_INVARIANT_TOKENS, *crowded]


def most_int8_tokens(config: Config) -> int:
    """Returns the largest step in which any routed expert multiplies int8 inputs."""
    crowded = MAX_INT8_JOBS * max(config.expert_counts()) // config.experts_used
    return max(BATCH_INVARIANT_TOKENS, crowded)


def _are_integers(experts: Experts) -> bool:
    return all(tiles.codec(m.format).integer for m in (experts.gate, experts.up, experts.down))


@dataclass(frozen=True)
class _Projection:
    """What one launch multiplies by: gate and up together, or down."""

    matrix: Matrix
    up: Matrix | None = None

    @property
    def bands(self) -> int:
        return self.matrix.shape[1] // tiles.TILE_ROWS

    @property
    def k_tiles(self) -> int:
        return self.matrix.shape[2] // tiles.TILE_COLUMNS

    @property
    def tile_words(self) -> int:
        return max(tiles.codec(each.format).words for each in (self.matrix, self.up or self.matrix))

    def words(self) -> tuple[Tensor, Tensor | None]:
        up = self.up.data.view(torch.uint32) if self.up else None
        return self.matrix.data.view(torch.uint32), up

    def constants(self) -> dict[str, object]:
        other = self.up or self.matrix
        return {
            "STRIDE": (self.matrix.data.stride(0) // 4, other.data.stride(0) // 4),
            "CODEC": tiles.codec(self.matrix.format),
            "OTHER": tiles.codec(other.format),
        }


@dataclass(frozen=True)
class RoutedMoe:
    """The MoE op for routed experts, on one device."""

    launch: Launcher
    general: Matrices

    def moe(self, x: Tensor, experts: Experts, chosen: Routing) -> Tensor:
        """Implements `Ops.moe`: f16 [T, D] -> [T, used, D], f32 or from Hopper's GEMM bf16."""
        jobs, shape = chosen.experts.numel(), (*chosen.experts.shape, x.shape[1])
        int8_jobs = self.most_int8_jobs(experts, *chosen.experts.shape)
        if int8_jobs == jobs:
            size = 2 if len(x) <= BATCH_INVARIANT_TOKENS else PROMPT_BLOCK_JOBS
            return self._gemv(x, experts, chosen, size, self.launch.empty(*shape))
        if not self._has_gemm(experts):
            return self.general.moe(x, experts, chosen)
        outputs = self.launch.empty(*shape, dtype=torch.bfloat16)
        if int8_jobs:
            rare, experts = routing.divide_by_jobs(self.launch, experts, chosen, int8_jobs)
            self._gemv(x, rare, chosen, PROMPT_BLOCK_JOBS, outputs)
        size = 32 if jobs <= MAX_NARROW_JOBS * experts.count else 128
        return self._gemm(x, experts, chosen, size, outputs)

    def most_int8_jobs(self, experts: Experts, tokens: int, used: int) -> int:
        """Returns the most jobs that an expert can have in a step and multiply int8 inputs."""
        if not _are_integers(experts):
            return 0
        if tokens <= BATCH_INVARIANT_TOKENS:
            return tokens * used
        if tokens * used > MAX_INT8_JOBS * experts.count:
            return 0
        return PROMPT_BLOCK_JOBS if self._has_gemm(experts) else tokens * used

    def _has_gemm(self, experts: Experts) -> bool:
        fits = _are_integers(experts) and math.gcd(*experts.gate.shape[1:]) % 256 == 0
        return fits and self.launch.target.hopper_kernels

    def _gemv(
        self, x: Tensor, experts: Experts, chosen: Routing, size: int, outputs: Tensor
    ) -> Tensor:
        launch, (tokens, used) = self.launch, chosen.experts.shape
        jobs = dispatch(launch, x, chosen.experts, experts.count, size)
        blocks = "one token" if tokens == 1 else f"blocks of {size}"

        def multiply(rows: Tensor, by: _Projection, out: Tensor) -> None:
            compact = tokens == 1 and by.tile_words <= SMALL_TILE_WORDS and launch.target.ptx
            registers = 80 if compact else 128 if by.tile_words <= MEDIUM_TILE_WORDS else 255
            matrices = tuning.describe([by.matrix, by.up] if by.up else [by.matrix])
            tuned = launch.tunables(f"expert gemv {matrices}, for {blocks}", GEMV_ALTERNATIVES)
            # One token's few programs fill the GPU only if each leaf has a warp of its own.
            leaves = tuned.get("leaves", 1 if tokens == 1 else 2)
            # V4.1's ten iterations would spill as eight and a remainder.
            whole = min(max(by.k_tiles // 4, 8), 10)
            unroll = tuned.get("unroll", whole if compact else 1)
            launch(
                expert_gemv_kernel,
                (len(jobs.experts), by.bands // ((2 if by.up else 4) * leaves)),
                rows,
                *by.words(),
                self.general.codebook,
                out,
                jobs.experts,
                experts.slots,
                jobs.job_lists,
                None if by.up else chosen.weights,
                experts.limit,
                SHAPE=GemvShape(by.bands * by.k_tiles, by.k_tiles, leaves, unroll),
                JOBS_PER_INPUT=used if by.up else 1,
                JOBS=size,
                **by.constants(),
                PTX=launch.target.ptx,
                num_warps=8,
                num_stages=1,
                **launch.registers(tuned.get("registers", registers)),
            )

        width = int8.row_words(experts.down.shape[2])
        activated = launch.empty(tokens * used, width, dtype=torch.uint32)
        multiply(jobs.inputs, _Projection(experts.gate, experts.up), activated)
        multiply(activated, _Projection(experts.down), outputs)
        return outputs

    def _gemm(
        self, x: Tensor, experts: Experts, chosen: Routing, size: int, outputs: Tensor
    ) -> Tensor:
        launch, (tokens, used) = self.launch, chosen.experts.shape
        blocks, job_lists = routing.group_by_expert(launch, chosen.experts, experts.count, size)

        def multiply(rows: Tensor, by: _Projection, out: Tensor) -> None:
            round_bands = 8 if by.up else 16
            shape = GemmShape(
                bands=by.bands,
                k_tiles=by.k_tiles,
                round_bands=round_bands,
                rounds=math.gcd(by.bands // round_bands, 2),
                jobs=size,
                jobs_per_input=used if by.up else 1,
                # Only past 48 KiB does Triton ask for the shared memory that the tables need too.
                buffers=max(4, 256 // size),
                fetched=2 if size == 32 else 1,
            )
            compact = size == 32 and by.tile_words <= SMALL_TILE_WORDS
            launch(
                expert_gemm_kernel,
                (len(blocks) * by.bands // (round_bands * shape.rounds),),
                rows,
                *by.words(),
                self.general.codebook,
                out,
                blocks,
                experts.slots,
                job_lists,
                chosen.weights if by.up else None,
                experts.limit,
                SHAPE=shape,
                **by.constants(),
                num_warps=8,
                **launch.registers(128 if compact else 255),
            )

        activated = launch.empty(tokens * used, experts.down.shape[2], dtype=torch.float16)
        multiply(self.general.in_operand_order(x), _Projection(experts.gate, experts.up), activated)
        multiply(activated, _Projection(experts.down), outputs)
        return outputs
