"""Kernels of expert offload that carry out the plans of `residency.py`.

They fetch experts over the bus, copy them between expert slots, and join the outputs of tranches.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from finback.ops.operands import Experts, Matrix
from finback.ops.triton import tiles
from finback.ops.triton.doorbell import FIRST_SPARE
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.tiles import pack_units
from finback.weights.formats import Format

FETCH_PROGRAMS = 64  # enough reads in flight to fill PCIe 5, on few of the GPU's cores


@triton.jit
def _fetch_matrix(
    source,
    spares,
    target,
    scratch,
    moves,
    members,
    first,
    stop,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    CODEC: tl.constexpr,
):
    """Fetch one matrix of each move, 16 rows at a time.

    Whole cache lines cross the bus into scratch, and are packed from there.
    """
    ACROSS: tl.constexpr = INPUTS // 128
    BANDS: tl.constexpr = OUTPUTS // 16
    WORDS: tl.constexpr = ACROSS * CODEC.words  # of a band
    for task in range(first * BANDS + tl.program_id(0), stop * BANDS, tl.num_programs(0)):
        move, band = moves + 1 + 2 * (task // BANDS), task % BANDS
        member = tl.load(members + tl.load(move)).to(tl.int64)
        slot = tl.load(move + 1).to(tl.int64)
        if (member != -1) & (slot >= 0):
            stored = source + member * BANDS * WORDS
            if is_hip():  # its compiler fails on a choice between pointers, but not integers
                spare = (spares + (FIRST_SPARE - member) * BANDS * WORDS).to(tl.int64)
                stored = tl.where(member < 0, spare, stored.to(tl.int64)).to(source.dtype)
            elif member < 0:
                stored = spares + (FIRST_SPARE - member) * BANDS * WORDS
            stored += band * WORDS
            # A warp that straddled cache lines would ask the bus for parts of each twice.
            skew = (stored.to(tl.int64) >> 4 & 7).to(tl.int32) * 4
            for start in range(0, WORDS + 28, 8192):
                word = start - skew + tl.arange(0, 8192)
                within = (word >= 0) & (word < WORDS)
                tl.store(scratch + word, tl.load(stored + word, mask=within), mask=within)
            tl.debug_barrier()
            as_if_whole = scratch.to(tl.pointer_type(tl.uint16)) - 2 * band * WORDS
            out = target + slot * STRIDE
            for start in range(0, 64 * ACROSS, 512):
                unit = tl.minimum(start + tl.arange(0, 512), 64 * ACROSS - 1)
                number = 64 * ACROSS * band + unit
                pack_units(as_if_whole, out, number, BANDS * ACROSS, ACROSS, CODEC)
            tl.debug_barrier()


@triton.jit(do_not_specialize=["first", "stop"])
def fetch_kernel(
    sources,
    spares,
    targets,
    scratch,
    moves,
    members,
    first,
    stop,
    SCRATCH_WORDS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    EXPERT_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    DOWN: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    scratch += tl.program_id(0) * SCRATCH_WORDS
    task = (scratch, moves, members, first, tl.minimum(stop, tl.load(moves)))
    _fetch_matrix(sources[0], spares[0], targets[0], *task, EXPERT_SIZE, HIDDEN_SIZE, STRIDE, GATE)
    _fetch_matrix(sources[1], spares[1], targets[1], *task, EXPERT_SIZE, HIDDEN_SIZE, STRIDE, UP)
    _fetch_matrix(sources[2], spares[2], targets[2], *task, HIDDEN_SIZE, EXPERT_SIZE, STRIDE, DOWN)


@triton.jit
def promote_kernel(records, prefetch, STRIDE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    staged, won = tl.load(prefetch + 2).to(tl.int64), tl.load(prefetch + 3).to(tl.int64)
    if won >= 0:
        word = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        words = tl.load(records + staged * STRIDE + word, mask=word < STRIDE)
        tl.store(records + won * STRIDE + word, words, mask=word < STRIDE)


@triton.jit
def keep_tranche_kernel(
    slots, chosen, computed, outputs, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    await_inputs(PDL)
    job, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if tl.load(slots + tl.load(chosen + job)) >= 0:
        values = tl.load(computed + job * WIDTH + column, mask=column < WIDTH)
        tl.store(outputs + job * WIDTH + column, values, mask=column < WIDTH)


def fetch(
    launch: Launcher,
    sources: Sequence[Tensor],
    spares: Sequence[Tensor],
    members: Tensor,
    in_slots: Experts,
    moves: Tensor,
    only: range,
) -> None:
    """Carry out those of the moves that are in `only`, into `in_slots`, from `experts_over`.

    `sources` and `spares` are gate, up and down in the file's order, in pinned host memory.
    `members`, i32 [experts], has each expert's host slot. A move from or to -1 is left out.
    """
    matrices = (in_slots.gate, in_slots.up, in_slots.down)
    band_words = max(4 * matrix.data.shape[1] // matrix.shape[1] for matrix in matrices)
    gate, up, down = (tiles.codec(matrix.format) for matrix in matrices)
    launch(
        fetch_kernel,
        (FETCH_PROGRAMS,),
        tuple(source.view(torch.uint32) for source in sources),
        tuple(spare.view(torch.uint32) for spare in spares),
        tuple(matrix.data.view(torch.uint32) for matrix in matrices),
        # This may run on a side lane, and borrowed scratch is for the main CUDA stream alone.
        torch.empty(FETCH_PROGRAMS, band_words, dtype=torch.uint32, device=launch.device),
        moves,
        members,
        only.start,
        only.stop,
        SCRATCH_WORDS=band_words,
        HIDDEN_SIZE=in_slots.gate.shape[2],
        EXPERT_SIZE=in_slots.gate.shape[1],
        STRIDE=in_slots.gate.data.stride(0) // 4,
        GATE=gate,
        UP=up,
        DOWN=down,
        num_warps=8,
        num_stages=1,
    )


def keep_tranche(
    launch: Launcher, slots: Tensor, chosen: Tensor, computed: Tensor, outputs: Tensor
) -> None:
    """Copy the jobs whose experts have `slots` from `computed` to `outputs`, [T, used, D]."""
    width = outputs.shape[2]
    options = {"WIDTH": width, "BLOCK": triton.next_power_of_2(width)}
    launch(keep_tranche_kernel, (chosen.numel(),), slots, chosen, computed, outputs, **options)


def promote(launch: Launcher, in_slots: Experts, prefetch: Tensor) -> None:
    """Copy a prefetched expert from its staging slot to the hot slot that it won, if any."""
    gates, block = in_slots.gate.data.view(torch.uint32), 16384
    stride = gates.stride(0)
    records = gates.as_strided((len(gates), stride), (stride, 1))  # the gate comes first
    grid = (triton.cdiv(stride, block),)
    launch(promote_kernel, grid, records, prefetch, STRIDE=stride, BLOCK=block, num_warps=8)


def experts_over(
    records: Tensor, formats: Sequence[Format], expert_size: int, hidden_size: int
) -> Experts:
    """Experts whose gate, up and down are views of u8 [expert slots, an expert's bytes]."""
    inward = (expert_size, hidden_size)
    shapes = list(zip(formats, [inward, inward, inward[::-1]], strict=True))
    parts = records.split_with_sizes([format.nbytes(shape) for format, shape in shapes], dim=1)
    gate, up, down = (
        Matrix(format, (len(records), *shape), part)
        for (format, shape), part in zip(shapes, parts, strict=True)
    )
    return Experts(gate, up, down, limit=0.0)
