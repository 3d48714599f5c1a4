"""Kernels of expert offload: they plan which experts move to which expert slots, and move them.

A hot expert has a *hot slot*, which it keeps between steps. A cold one borrows a *staging slot* for
one *piece* of a step: as many of its moves as a staging area holds. The kernels run inside CUDA
graphs, so a miss needs no round trip to the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.ops import operands
from finback.ops.operands import Experts, Matrix, Step
from finback.ops.triton import tiles
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.primitives import await_inputs
from finback.ops.triton.tiles import pack_units
from finback.weights.formats import Format

DECAY = 0.98  # of an expert's heat in a step: a use is half forgotten after 34 steps
ACCURACY_DECAY = tl.constexpr(0.97)  # the weight of earlier predictions against the latest
FETCH_PROGRAMS = 64  # enough reads in flight to fill PCIe 5, on few of the GPU's cores
PADDING_END = tl.constexpr(operands.PADDING_END)
NO_ANCHORS = 2**30  # beyond every expert slot


class Staging(NamedTuple):
    """The expert slots that a step's pieces take turns in."""

    even: int  # the first slot of pieces 0, 2, ...
    odd: int
    room: int  # the slots of a piece


@dataclass(frozen=True)
class Residency:
    """The record of where one layer's experts are. It lives on the device and changes there."""

    hot_slot: Tensor  # i32 [experts]: each expert's hot slot, or -1 if it is cold
    heat: Tensor  # f32 [experts]: recent uses
    uses: Tensor  # i64 [experts]: all uses
    lookups: Tensor  # i64 [2]: hits and misses
    slots: Tensor  # i32 [pieces, experts + 1]: each piece's `Experts.slots`; the first has the hits
    moves: Tensor  # i32 [1 + 2 * experts]: a count, then that many pairs of expert and expert slot
    prefetch: Tensor  # i32 [4]: like `moves`, with 0 or 1; then the hot slot it won, or -1
    accuracy: Tensor  # f32 [1]: the share of recent predictions that were right, fetched or not
    vacant: Tensor  # i32 [experts]: the hot slots that hold no expert and are not lent, among -1s
    anchors: int = NO_ANCHORS  # the experts in hot slots from this one on are never evicted


@triton.jit
def _first_best(candidates, values, expert):
    """The highest value among the candidates, and the first expert that has it."""
    best = tl.max(tl.where(candidates, values, float("-inf")))
    return best, tl.min(tl.where(candidates & (values == best), expert, expert.shape[0]))


@triton.jit(do_not_specialize=["staging"])
def prefetch_plan_kernel(
    likely,
    places,
    hot_slot,
    accuracy,
    prefetch,
    staging,
    min_accuracy,
    USED: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    first_cold = tl.full((), -1, tl.int32)
    for rank in tl.static_range(USED):
        expert = tl.load(likely + rank)
        is_first = (first_cold < 0) & (tl.load(hot_slot + expert) < 0)
        first_cold = tl.where(is_first, expert, first_cold)
    first_cold = tl.where(tl.load(places + 3) == PADDING_END, -1, first_cold)
    tl.store(prefetch, ((first_cold >= 0) & (tl.load(accuracy) >= min_accuracy)).to(tl.int32))
    tl.store(prefetch + 1, first_cold)
    tl.store(prefetch + 2, staging)


@triton.jit(
    do_not_specialize=["jobs", "even", "odd", "room", "pieces", "anchors", "adapts", "predicted"]
)
def plan_kernel(
    chosen,
    places,
    hot_slot,
    heat,
    uses,
    lookups,
    slots,
    moves,
    prefetch,
    accuracy,
    vacant,
    jobs,
    even,
    odd,
    room,
    pieces,
    anchors,
    adapts,
    predicted,
    decay,
    EXPERTS: tl.constexpr,
    SLOTS_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    USED: tl.constexpr,
    PDL: tl.constexpr,
):
    """Plan a step's moves. With no jobs, every expert is wanted. Padding tokens want none.

    A prefetch changes no hot slot, heat or count: only how its expert arrives.
    """
    await_inputs(PDL)
    prediction = tl.where(predicted != 0, tl.load(prefetch + 1), -1)
    early = tl.where(tl.load(prefetch) != 0, prediction, -1)  # on its way to the prefetch slot
    early_slot = tl.load(prefetch + 2)
    expert = tl.arange(0, BLOCK)
    real, live = expert < EXPERTS, tl.load(places + 3) != PADDING_END
    wanted = tl.zeros((BLOCK,), tl.int32) + (real & live & (jobs == 0)).to(tl.int32)
    for job in range(jobs):
        padding = tl.load(places + 4 * (job // USED) + 3) == PADDING_END
        wanted += ((expert == tl.load(chosen + job)) & ~padding).to(tl.int32)
    hot_slots = tl.load(hot_slot + expert, mask=real, other=-1)
    heats = tl.load(heat + expert, mask=real, other=0.0) * decay + wanted
    missing = (wanted > 0) & (hot_slots < 0)
    misses, adapting = tl.sum(missing.to(tl.int32)), live & (adapts != 0)

    current, count, won = hot_slots, tl.full((), 0, tl.int32), tl.full((), -1, tl.int32)
    vacancies = tl.load(vacant + expert, mask=real, other=-1)
    piece_of = tl.zeros((BLOCK,), tl.int32)
    for _ in range(misses):
        hottest, incoming = _first_best(missing, heats, expert)
        evictable = (hot_slots >= 0) & (hot_slots < anchors) & (wanted == 0)
        coolest, outgoing = _first_best(evictable, -heats, expert)
        free = tl.max(vacancies)  # the last one is the least often lent
        slot = tl.where(count // room % 2 == 0, even, odd) + count % room
        admitted = adapting & ((free >= 0) | (-coolest < hottest))
        if admitted:
            outgoing = tl.where(free >= 0, -1, outgoing)
            slot = tl.maximum(free, tl.max(tl.where(expert == outgoing, hot_slots, -1)))
            vacancies = tl.where(vacancies == slot, -1, vacancies)
            hot_slots = tl.where(
                expert == incoming, slot, tl.where(expert == outgoing, -1, hot_slots)
            )
            current = tl.where(expert == outgoing, -1, current)
        late = incoming != early
        won = tl.where(admitted & (incoming == early), slot, won)
        current = tl.where(expert == incoming, tl.where(late, slot, early_slot), current)
        piece_of = tl.where((expert == incoming) & late, count // room, piece_of)
        missing &= expert != incoming
        tl.store(moves + 1 + 2 * count, incoming, mask=late)
        tl.store(moves + 2 + 2 * count, slot, mask=late)
        count += late.to(tl.int32)
    tl.store(moves, count)
    tl.store(prefetch + 3, won)
    for piece in range(pieces):
        row = slots + piece * SLOTS_STRIDE
        tl.store(row + expert, tl.where(piece_of == piece, current, -1), mask=real)
    if adapting:
        used, hits, missed = tl.load(uses + expert, real), tl.load(lookups), tl.load(lookups + 1)
        right = tl.sum(((expert == prediction) & (wanted > 0)).to(tl.float32))
        new_accuracy = ACCURACY_DECAY * (tl.load(accuracy) - right) + right
        tl.debug_barrier()
        tl.store(accuracy, new_accuracy, mask=prediction >= 0)
        tl.store(hot_slot + expert, hot_slots, mask=real)
        tl.store(vacant + expert, vacancies, mask=real)
        tl.store(heat + expert, heats, mask=real)
        tl.store(uses + expert, used + wanted, mask=real)
        tl.store(lookups, hits + tl.sum((wanted > 0).to(tl.int32)) - misses)
        tl.store(lookups + 1, missed + misses)


@triton.jit
def _fetch_matrix(
    source,
    pool,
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
        if member >= 0:
            for start in range(0, WORDS, 8192):
                word = start + tl.arange(0, 8192)
                words = tl.load(source + (member * BANDS + band) * WORDS + word, mask=word < WORDS)
                tl.store(scratch + word, words, mask=word < WORDS)
            tl.debug_barrier()
            as_if_whole = scratch.to(tl.pointer_type(tl.uint16)) - 2 * band * WORDS
            out = pool + tl.load(move + 1).to(tl.int64) * STRIDE
            for start in range(0, 64 * ACROSS, 512):
                unit = tl.minimum(start + tl.arange(0, 512), 64 * ACROSS - 1)
                number = 64 * ACROSS * band + unit
                pack_units(as_if_whole, out, number, BANDS * ACROSS, ACROSS, CODEC)
            tl.debug_barrier()


@triton.jit(do_not_specialize=["first", "stop"])
def fetch_kernel(
    sources,
    pools,
    scratch,
    moves,
    members,
    first,
    stop,
    SCRATCH_WORDS: tl.constexpr,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    STRIDE: tl.constexpr,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    DOWN: tl.constexpr,
    PDL: tl.constexpr,
):
    await_inputs(PDL)
    scratch += tl.program_id(0) * SCRATCH_WORDS
    task = (scratch, moves, members, first, tl.minimum(stop, tl.load(moves)))
    _fetch_matrix(sources[0], pools[0], *task, HIDDEN, WIDTH, STRIDE, GATE)
    _fetch_matrix(sources[1], pools[1], *task, HIDDEN, WIDTH, STRIDE, UP)
    _fetch_matrix(sources[2], pools[2], *task, WIDTH, HIDDEN, STRIDE, DOWN)


@triton.jit
def promote_kernel(records, prefetch, STRIDE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    staged, won = tl.load(prefetch + 2).to(tl.int64), tl.load(prefetch + 3).to(tl.int64)
    if won >= 0:
        word = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        words = tl.load(records + staged * STRIDE + word, mask=word < STRIDE)
        tl.store(records + won * STRIDE + word, words, mask=word < STRIDE)


@triton.jit
def keep_piece_kernel(
    slots, chosen, computed, outputs, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    await_inputs(PDL)
    job, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if tl.load(slots + tl.load(chosen + job)) >= 0:
        values = tl.load(computed + job * WIDTH + column, mask=column < WIDTH)
        tl.store(outputs + job * WIDTH + column, values, mask=column < WIDTH)


def plan_prefetch(
    launch: Launcher,
    residency: Residency,
    likely: Tensor,
    step: Step,
    staging: int,
    min_accuracy: float,
) -> None:
    """Plan to prefetch the first cold expert of `likely` [1, used] into expert slot `staging`.

    Below `min_accuracy` the prediction is only scored, and nothing is fetched.
    """
    launch(
        prefetch_plan_kernel,
        (1,),
        likely,
        step.places,
        residency.hot_slot,
        residency.accuracy,
        residency.prefetch,
        staging,
        min_accuracy,
        USED=likely.shape[1],
        num_warps=1,
    )


def plan_moves(
    launch: Launcher,
    residency: Residency,
    chosen: Tensor | None,
    step: Step,
    staging: Staging,
    pieces: int,
    *,
    adapts: bool,
    predicted: bool = False,
) -> None:
    """Give an expert slot to each cold expert in `chosen` [T, used], or to all if it is None.

    When the step adapts, a miss takes a vacant hot slot, or that of a cooler expert that the step
    does not use. Any other miss borrows a staging slot. The `pieces` must hold every miss. If
    `plan_prefetch` ran for this step, the expert that it moves is used where it lands, in the first
    piece, and `promote` must follow.
    """
    assert 0 < pieces <= len(residency.slots)
    experts = len(residency.hot_slot)
    launch(
        plan_kernel,
        (1,),
        residency.hot_slot if chosen is None else chosen,
        step.places,
        residency.hot_slot,
        residency.heat,
        residency.uses,
        residency.lookups,
        residency.slots,
        residency.moves,
        residency.prefetch,
        residency.accuracy,
        residency.vacant,
        0 if chosen is None else chosen.numel(),
        *staging,
        pieces,
        residency.anchors,
        int(adapts),
        int(predicted),
        DECAY,
        EXPERTS=experts,
        SLOTS_STRIDE=residency.slots.stride(0),
        BLOCK=triton.next_power_of_2(experts),
        USED=1 if chosen is None else chosen.shape[1],
        num_warps=1,
    )


def fetch(
    launch: Launcher,
    sources: Sequence[Tensor],
    members: Tensor,
    pool: Experts,
    moves: Tensor,
    only: range,
) -> None:
    """Carry out those of the moves that are in `only`, into a pool from `pool_over`.

    The sources are gate, up and down in the file's order, in pinned host memory. `members`, i32
    [experts], has each expert's place in them. The move of one with -1 is left out.
    """
    matrices = (pool.gate, pool.up, pool.down)
    band_words = max(4 * matrix.data.shape[1] // matrix.shape[1] for matrix in matrices)
    gate, up, down = (tiles.codec(matrix.format) for matrix in matrices)
    launch(
        fetch_kernel,
        (FETCH_PROGRAMS,),
        tuple(source.view(torch.uint32) for source in sources),
        tuple(matrix.data.view(torch.uint32) for matrix in matrices),
        # This may run on a side lane, and borrowed scratch is for the main CUDA stream alone.
        torch.empty(FETCH_PROGRAMS, band_words, dtype=torch.uint32, device=launch.device),
        moves,
        members,
        only.start,
        only.stop,
        SCRATCH_WORDS=band_words,
        WIDTH=pool.gate.shape[2],
        HIDDEN=pool.gate.shape[1],
        STRIDE=pool.gate.data.stride(0) // 4,
        GATE=gate,
        UP=up,
        DOWN=down,
        num_warps=8,
        num_stages=1,
    )


def keep_piece(
    launch: Launcher, slots: Tensor, chosen: Tensor, computed: Tensor, outputs: Tensor
) -> None:
    """Copy the jobs whose experts have `slots` from `computed` to `outputs`, [T, used, D]."""
    width = outputs.shape[2]
    options = {"WIDTH": width, "BLOCK": triton.next_power_of_2(width)}
    launch(keep_piece_kernel, (chosen.numel(),), slots, chosen, computed, outputs, **options)


def promote(launch: Launcher, pool: Experts, prefetch: Tensor) -> None:
    """Copy a prefetched expert from its staging slot to the hot slot that it won, if any."""
    gates, block = pool.gate.data.view(torch.uint32), 16384
    stride = gates.stride(0)
    records = gates.as_strided((len(gates), stride), (stride, 1))  # the gate comes first
    grid = (triton.cdiv(stride, block),)
    launch(promote_kernel, grid, records, prefetch, STRIDE=stride, BLOCK=block, num_warps=8)


def pool_over(records: Tensor, formats: Sequence[Format], hidden: int, width: int) -> Experts:
    """A pool whose gate, up and down are views of u8 [expert slots, an expert's bytes]."""
    shapes = list(zip(formats, [(hidden, width), (hidden, width), (width, hidden)], strict=True))
    parts = records.split_with_sizes([format.nbytes(shape) for format, shape in shapes], dim=1)
    gate, up, down = (
        Matrix(format, (len(records), *shape), part)
        for (format, shape), part in zip(shapes, parts, strict=True)
    )
    return Experts(gate, up, down, limit=0.0)
